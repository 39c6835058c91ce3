"""Real plans are built here. Their graphs run in ONNX Runtime, and on a supported GPU they run."""

from dataclasses import replace

import pytest
import tiny
import torch
from harness import CALIBRATION, assert_matches, logprobs
from test_quantized_sources import INT4, PER_TOKEN, compress, replace_matrices, save_gptq

from shardwright import ShardwrightError
from shardwright.formats.weights import WeightFormat
from shardwright.kernels.linear import linear
from shardwright.kernels.operands import Linear
from shardwright.models.ops import DenseBlock
from shardwright.models.shards import Shard
from shardwright.system import hardware

pytest.importorskip("tensorrt_rtx")

from shardwright.backends.tensorrt import graph, signature
from shardwright.backends.tensorrt.stand_in import OnnxRuntime

TOKENS = list(range(5, 45))
FORMATS = ["quantize=int8", "quantize=int8 quantize.group_size=32", "quantize=int4", "quantize=fp8"]
FORMATS += ["quantize=smoothquant"]


@pytest.fixture(autouse=True)
def shared_plans(tmp_path, tmp_path_factory):
    """Many of these models have the same blocks."""
    (shared := tmp_path_factory.getbasetemp() / "shared-plans").mkdir(exist_ok=True)
    (tmp_path / "store").mkdir()
    (tmp_path / "store/shared").symlink_to(shared)


def compare_backends(shop, *words):
    """Returns the engine's scheme, and how many plans its ranks have."""
    results = []
    for backend in ("torch", "tensorrt"):
        with shop.engine(f"backend={backend}", *words) as engine:
            results.append(logprobs(engine, TOKENS))
    scheme = engine.manifest.scheme
    torch.testing.assert_close(
        *results, atol=5e-2 if scheme.quantizes_activations else 1e-3, rtol=0
    )
    plans = list(shop.folder.glob("engine/rank-*/plans/*.plan"))
    assert all(plan.stat().st_size > 1000 for plan in plans)
    return scheme, len(plans)


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_family(shop, family):
    tiny.save(family, shop.folder / "model", num_hidden_layers=3)
    assert compare_backends(shop, "parallel.tp=2")[1] == 2 * 4


@pytest.mark.parametrize(
    ("family", "in_torch"),
    [("qwen3.5-moe", "the delta rule in"), ("deepseek-v3", "the routed experts in 1 of 2 layers")],
)
def test_blocks_that_run_in_torch_are_named(shop, family, in_torch):
    tiny.save(family, shop.folder / "model")
    compare_backends(shop, "quantize=int4")
    (rank,) = shop.build("backend=tensorrt", "quantize=int4").metrics("build")["ranks"]
    assert in_torch in rank["notes"][0]


@pytest.mark.parametrize("scheme", [*FORMATS, "quantize=gptq", "quantize=awq"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_scheme(shop, family, scheme):
    tiny.save(family, shop.folder / "model", tokenizer=True)
    assert compare_backends(shop, *scheme.split(), *CALIBRATION, "parallel.pp=2")[1] == 3 + 4


def test_every_kind_of_parallelism_at_once(shop, llama):
    layout = "parallel.tp=2", "parallel.pp=2", "parallel.dp=2"
    assert compare_backends(shop, "quantize=int4", *layout)[1] == 2 * (3 + 4)


@pytest.mark.parametrize("scheme", ["quantize=int4", "quantize=smoothquant"])
def test_layers_that_differ_and_a_quantized_head(shop, scheme):
    tiny.save("llama-biased-tied", shop.folder / "model", tokenizer=True)
    choice = 'quantize.ignore=["layer-000.down","layer-001.q"]', "quantize.head=true"
    settled, plans = compare_backends(shop, scheme, *CALIBRATION, *choice)
    assert settled.quantizes_head
    assert plans == 2 + 1 + 2 + 1  # qkv, out, mlp and head


def save_awq(family):
    def packed(matrix):
        rows, columns = matrix.shape
        words = {"qweight": columns, "qzeros": columns // 32}
        parts = {n: torch.randint(2**32, (k, rows // 8)).int() for n, k in words.items()}
        return parts | {"scales": (torch.rand(columns // 32, rows) + 1) / 100}

    replace_matrices(family, packed, quant_method="awq", bits=4, group_size=32, version="gemm")


@pytest.mark.parametrize(
    ("save", "zero_points"),
    [
        (lambda: save_gptq("gpt2"), True),
        (lambda: save_gptq("falcon-grouped", bits=8), True),
        (lambda: save_gptq("llama", group_size=-1), True),
        (lambda: save_awq("llama"), True),
        (lambda: compress("llama", INT4, ignore=["re:.*0.mlp.down_proj"]), False),
        (lambda: compress("llama", INT4 | {"num_bits": 8, "symmetric": False}), True),
        (lambda: compress("llama", {"strategy": "channel"}, PER_TOKEN), False),
    ],
    ids=["gptq", "gptq-8-bit", "gptq-rows", "awq", "w4a16", "w8a16-asymmetric", "w8a8"],
)
def test_a_source_that_is_already_quantized(shop, save, zero_points):
    save()
    scheme, _ = compare_backends(shop, "model.dtype=float32", "parallel.tp=2")
    assert scheme.method != "none"
    assert scheme.distinct_formats[0].zero_point == zero_points


@pytest.mark.parametrize("kind", ["int8", "float8_e4m3fn"])
def test_tokens_are_rounded_exactly_as_the_torch_backend_does(tmp_path, kind):
    """A whole model is compared too loosely to tell how its activations were rounded."""
    torch.manual_seed(0)
    x, weight = torch.randn(9, 64), (30 * torch.randn(32, 64)).clamp(-127, 127)
    x[0] = 0
    element = "int8" if kind == "int8" else "fp8"
    stored = WeightFormat(element, scale_dtype="float32", activations=element)
    layer = Linear(weight.to(getattr(torch, kind)), stored, torch.rand(32, 1) / 100)
    shapes = Shard("", kind, (32, 64), (), stored), Shard("", "float32", (32, 1), (), stored)
    block = DenseBlock("out", {"out": Linear(shapes[0], stored, shapes[1])})
    (plans := tmp_path / signature.PLANS).mkdir()
    onnx = graph.export(block, "float32").SerializeToString()
    (plans / f"{signature.name(block)}.onnx").write_bytes(onnx)
    run = OnnxRuntime(tmp_path).bind(DenseBlock("out", {"out": layer}))
    torch.testing.assert_close(run(x, None), linear(x, None, layer), atol=1e-5, rtol=0)


def test_plans_keep_the_names_that_released_engines_have(shop, llama):
    folder = shop.build("backend=tensorrt", "quantize=int4").engine
    assert sorted(plan.stem for plan in folder.glob("rank-0/plans/*.plan")) == [
        "head-968eb1a99faf",
        "mlp-805669ca5197",
        "out-a54d3cb3b315",
        "qkv-e51fe64d1194",
    ]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("scheme", ["quantize=none", *FORMATS, "zero points"])
def test_validate_says_what_ran(shop, dtype, scheme):
    if scheme == "zero points":
        compress("llama", INT4 | {"symmetric": False}, dtype=getattr(torch, dtype))
        words = []
    else:
        tiny.save("llama", shop.folder / "model", tokenizer=True)
        words = [*scheme.split(), *CALIBRATION]
    words += [f"model.dtype={dtype}", "validate.window=128", "validate.windows=2", "until=null"]
    stages = shop.build("backend=tensorrt", "gpu=rtx4090", *words).stages
    runs = [gpu.capability for gpu in hardware.local_gpus()[:1]] == [(8, 9)]
    assert stages["validate"].metrics["plans_executed"] == runs
    assert runs or "were not executed" in stages["validate"].metrics["notes"][0]
    assert stages["benchmark"].status == ("ran" if runs else "skipped")


def test_format_1_has_only_graphs_that_add_the_residual(shop, llama, monkeypatch):
    """There the first of several ranks added the residual before the all-reduce."""
    todays = signature.distinct_blocks

    def as_in_format_1(layout, scheme):
        blocks = [
            replace(block, residual=layout.is_tp_rank0 and block.name in ("out", "mlp"))
            for block in todays(layout, scheme).values()
        ]
        return {signature.name(block): block for block in blocks}

    monkeypatch.setattr(signature, "distinct_blocks", as_in_format_1)
    with shop.engine("backend=tensorrt", "device=cpu", "parallel.tp=2") as engine:
        assert_matches(engine, llama)


def test_plans_refuse_a_larger_batch_at_load(shop, llama):
    with pytest.raises(ShardwrightError, match=r"limits\.max_batch_size=9"):
        shop.engine("backend=tensorrt", "device=cpu", max_batch_size=9)
