"""Real plans are built here. Their graphs run in ONNX Runtime, and on a supported GPU they run."""

import sys
import types
from importlib import metadata

import pytest
import tiny
import torch
from harness import logprobs

from shardwright import ShardwrightError, hardware
from shardwright.backends.tensorrt import library
from shardwright.engines import Target

tensorrt_rtx = pytest.importorskip("tensorrt_rtx")

TOKENS = list(range(5, 45))
SCHEMES = ["quantize=int8", "quantize=int8 quantize.group_size=32", "quantize=int4", "quantize=fp8"]


def compare_backends(shop, *words):
    results = []
    for backend in ("torch", "tensorrt"):
        with shop.engine(f"backend={backend}", *words) as engine:
            results.append(logprobs(engine, TOKENS))
    torch.testing.assert_close(*results, atol=5e-2 if "quantize=fp8" in words else 1e-3, rtol=0)
    plans = list(shop.folder.glob("engine/rank-*/plans/*.plan"))
    assert all(plan.stat().st_size > 1000 for plan in plans)
    return plans


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_family(shop, family):
    tiny.save(family, shop.folder / "model", num_hidden_layers=3)
    assert len(compare_backends(shop, "parallel.tp=2")) == 2 * 4


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_scheme(shop, family, scheme):
    tiny.save(family, shop.folder / "model")
    assert len(compare_backends(shop, *scheme.split(), "parallel.pp=2")) == 3 + 4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("scheme", ["quantize=none", *SCHEMES])
def test_validate_says_what_ran(shop, llama, dtype, scheme):
    stages = shop.build(
        "backend=tensorrt", *scheme.split(), f"model.dtype={dtype}", "gpu=rtx4090", "until=null"
    ).stages
    runs = [gpu.capability for gpu in hardware.local_gpus()[:1]] == [(8, 9)]
    assert stages["validate"].metrics["plans_executed"] == runs
    assert runs or "were not executed" in stages["validate"].metrics["note"]
    assert stages["benchmark"].status == ("ran" if runs else "skipped")


@pytest.mark.skipif(
    library.why_plans_cannot_run(
        Target("tensorrt", "auto", "tensorrt_rtx", metadata.version("tensorrt_rtx")),
        hardware.settle_device("auto"),
    )
    is not None,
    reason="needs a GPU that TensorRT-RTX supports",
)
def test_the_plans_themselves(shop, llama):
    assert shop.build("backend=tensorrt", "until=null").stages["validate"].metrics["plans_executed"]


def test_a_gpu_that_cannot_be_built_for(shop, llama):
    assert "does not support h100-80gb" in shop.refusal(
        "backend=tensorrt", "gpu=h100-80gb", "device=cpu"
    )
    assert "a6000 has no fp8" in shop.refusal("backend=tensorrt", "gpu=a6000", "quantize=fp8")
    assert not (shop.folder / "store/download").exists()


def test_a_library_that_is_missing_old_or_incomplete(shop, llama, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(library.metadata, "distributions", lambda name: [])
        assert "needs tensorrt_rtx, which is not installed" in shop.refusal("backend=tensorrt")
        patch.setattr(
            library.metadata, "distributions", lambda name: [types.SimpleNamespace(version="1.2.0")]
        )
        assert "1.2.0 is too old" in shop.refusal("backend=tensorrt")
    incomplete = types.ModuleType("tensorrt_rtx")
    vars(incomplete).update({k: v for k, v in vars(tensorrt_rtx).items() if k != "OnnxParser"})
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", incomplete)
    assert "lacks OnnxParser.parse" in shop.refusal("backend=tensorrt")
    assert not (shop.folder / "store/download").exists()


def test_plans_from_another_release_are_named(monkeypatch):
    monkeypatch.setattr(hardware, "local_gpus", lambda: [hardware.Gpu("card", 1, (8, 6), 1)])
    with pytest.raises(ShardwrightError, match=r"come from tensorrt_rtx 1\.7\.0, and"):
        library.why_plans_cannot_run(
            Target("tensorrt", "auto", "tensorrt_rtx", "1.7.0", (8, 6)), "cuda"
        )
