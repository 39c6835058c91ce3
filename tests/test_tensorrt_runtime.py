"""The code that executes plans, against a simulated TensorRT, and plans in the wrong place."""

import pytest
import tiny
import torch
from harness import logprobs, statuses

from shardwright import Engine, ShardwrightError
from shardwright.backends.registry import BACKENDS
from shardwright.backends.tensorrt import library
from shardwright.engines.folder import read_manifest

tensorrt_rtx = pytest.importorskip("tensorrt_rtx")

from simulated_tensorrt import pretend_gpu, pretend_versions, simulate  # noqa: E402

TOKENS = list(range(5, 45))
BUILD = ("backend=tensorrt", "device=cpu")


@pytest.fixture(autouse=True)
def model(shop):
    tiny.save("llama", shop.folder / "model")


def exercise(engine):
    """A prefill, decoding at a size that a GPU captures, and decoding at one that it does not."""
    answers = engine.generate([[1, 2], [3], [4, 5, 6]], max_tokens=3, temperature=0)
    return logprobs(engine, TOKENS), [answer.token_ids for answer in answers]


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
@pytest.mark.parametrize(
    ("name", "gpu", "capability"),
    [("tensorrt_rtx", "rtx4090", (8, 9)), ("tensorrt", "h100-80gb", (9, 0))],
)
def test_either_library_is_driven_by_its_rules(shop, monkeypatch, name, gpu, capability):
    with shop.engine("device=cpu", "quantize=int4", "parallel.tp=2") as engine:
        expected, tokens = exercise(engine)
    pretend_gpu(monkeypatch, gpu, capability)
    pretend_versions(monkeypatch, tensorrt="11.0.0" if name == "tensorrt" else None)
    folder = shop.build(*BUILD, f"gpu={gpu}", "quantize=int4", "parallel.tp=2").engine
    assert read_manifest(folder).target.library == name
    contexts = simulate(monkeypatch, name, folder)
    with Engine.load(folder) as engine:
        actual, generated = exercise(engine)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert generated == tokens
    assert len({context.workspace for context in contexts}) == 2  # one for each rank
    served = {(context.profile, *sorted(context.tokens)) for context in contexts}
    assert served >= {(0, 1), (1, 36)}
    for profile, *sizes in served:
        assert all(profile == (size > 8) for size in sizes)
        assert len(sizes) == 1 or not {1, 2, 4, 8} & set(sizes)


def test_kernels_are_compiled_once_and_before_capture(shop, monkeypatch):
    folder = shop.build(*BUILD).engine
    pretend_gpu(monkeypatch, "card", (8, 6))
    contexts = simulate(monkeypatch, "tensorrt_rtx", folder)

    def compiled_by_a_load():
        contexts.clear()
        with Engine.load(folder) as engine:
            logprobs(engine, TOKENS)
        return set().union(*(context.config.cache.compiled for context in contexts))

    assert compiled_by_a_load() == {1, 36}
    assert compiled_by_a_load() == set()
    for context in contexts:
        strategy = getattr(context.config, "dynamic_shapes_kernel_specialization_strategy", None)
        assert (strategy and strategy.name) == ("EAGER" if context.tokens == {1} else None)
    for kept in shop.folder.glob("user-cache/shardwright/shared/tensorrt/*.kernels"):
        kept.write_bytes(kept.read_bytes()[:-1])
    assert compiled_by_a_load() == {1, 36}


def test_a_mismatch_is_named_before_loading_and_repeats_only_build(shop, monkeypatch):
    cached = dict.fromkeys(("download", "convert", "quantize", "shard"), "cached")
    with monkeypatch.context() as patch:
        pretend_versions(patch, tensorrt_rtx="1.7.0.1")
        old = read_manifest(shop.build(*BUILD, "gpu=a6000").engine)
    assert (old.target.library, old.target.version) == ("tensorrt_rtx", "1.7.0.1")
    pretend_gpu(monkeypatch, "A6000", (8, 6))
    named = f"come from tensorrt_rtx 1.7.0.1, and {tensorrt_rtx.__version__} is installed"
    with pytest.raises(ShardwrightError, match=named):
        BACKENDS["tensorrt"].open(shop.folder / "nothing-is-read", old, torch.device("cuda"))

    pretend_versions(monkeypatch, tensorrt=None)
    record = shop.build(*BUILD, "gpu=a6000")
    assert statuses(record) == cached | {"build": "ran"}
    target = read_manifest(record.engine).target
    assert library.why_plans_cannot_run(target, "cuda") is None

    pretend_gpu(monkeypatch, "RTX 4090", (8, 9))
    reason = library.why_plans_cannot_run(target, "cuda")
    assert "built for compute capability 8.6, and RTX 4090 has 8.9" in reason
    record = shop.build(*BUILD, "gpu=rtx4090")
    assert statuses(record) == cached | {"build": "ran"}
    assert not library.why_plans_cannot_run(read_manifest(record.engine).target, "cuda")


def test_a_portable_plan_is_checked_against_the_gpu_that_loads_it(shop, monkeypatch):
    manifest = read_manifest(shop.build(*BUILD, "quantize=fp8").engine)
    pretend_gpu(monkeypatch, "H100", (9, 0))
    assert "H100 has 9.0" in library.why_plans_cannot_run(manifest.target, "cuda")
    pretend_gpu(monkeypatch, "A6000", (8, 6))
    with pytest.raises(ShardwrightError, match="A6000 has no fp8"):
        BACKENDS["tensorrt"].open(shop.folder / "nothing-is-read", manifest, torch.device("cuda"))


def test_a_plan_that_does_not_load_gives_tensorrts_reason(shop, monkeypatch):
    folder = shop.build(*BUILD).engine
    manifest, plans = read_manifest(folder), shop.folder / "rank/plans"
    plans.mkdir(parents=True)
    (plans / "mlp.plan").write_bytes(bytes(1000))
    pretend_gpu(monkeypatch, "card", (8, 6))
    with pytest.raises(ShardwrightError, match=r"could not load mlp\.plan \(.*Error.*\)\. Build"):
        BACKENDS["tensorrt"].open(plans.parent, manifest, torch.device("cuda"))
