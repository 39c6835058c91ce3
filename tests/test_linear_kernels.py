"""Each Triton kernel against its plain definition: on the GPU, or else in Triton's interpreter."""

import os
import subprocess
import sys
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from kernel_checks import DEVICE, HALF, ROUNDING, TOLERANCE, error

from shardwright.formats.weights import WeightFormat
from shardwright.kernels import linear, linear_cpu, linear_gpu, sampling
from shardwright.kernels.operands import Linear, Norm
from shardwright.kernels.suite import triton_kernels

FORMS = {
    "bare": {},
    "gated": {"norm": "rms", "activation": "silu", "gated": True, "bias": True},
    "layer-norm": {"norm": "layer", "activation": "gelu_tanh", "bias": True},
    "gelu": {"activation": "gelu"},
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_layer(kind, group, dtype, device, norm=None, bias=False, rows=96, columns=384, **form):
    def normal(*shape, std=1.0, mean=0.0):
        return (torch.randn(shape) * std + mean).to(device, dtype)

    kind, *extras = kind.split()
    weight, reach = {
        "float": lambda: (normal(rows, columns, std=0.05), None),
        "int8": lambda: (torch.randint(-128, 128, (rows, columns), dtype=torch.int8), 128),
        "int4": lambda: (torch.randint(256, (rows, columns // 2), dtype=torch.uint8), 8),
        "fp8": lambda: (
            (torch.randn(rows, columns) * 90).clamp(-448, 448).to(torch.float8_e4m3fn),
            200,
        ),
    }[kind]()
    scale = reach and normal(
        rows, columns // (group or columns), std=0.02 / reach, mean=0.1 / reach
    )
    if norm:
        norm = Norm(
            normal(columns, std=0.2, mean=1), normal(columns) if norm == "layer" else None, 1e-5
        )
    if "zeros" in extras:
        form["zero"] = torch.randint(-8, 8, scale.shape).to(scale)
    name = str(dtype).removeprefix("torch.")
    activations = kind if kind == "fp8" or "rounds" in extras else None
    stored = (
        WeightFormat(name)
        if kind == "float"
        else WeightFormat(kind, group or None, name, "zeros" in extras, activations)
    )
    return Linear(weight.to(device), stored, scale, normal(rows) if bias else None, norm, **form)


def check_linear(bind, layer, tokens, dtype, device, tolerance, uses=1):
    x = torch.randn(tokens, 384).to(device, dtype)
    residual = (
        None if layer.activation else torch.randn(tokens, len(layer.weight)).to(device, dtype)
    )
    bound, wanted = bind(layer), linear.linear(x, residual, layer)
    for _ in range(uses):
        assert error(bound(x, residual), wanted) < tolerance


FORMATS = [
    ("float", 0),
    ("int8", 0),
    ("int8", 64),
    ("int4", 128),
    ("int4", 64),
    ("int4", 32),
    ("int4", 8),
    ("fp8", 0),
    ("int8 rounds", 0),
    ("int8 zeros", 0),
    ("int4 zeros", 128),
    ("int4 zeros", 0),
]


@pytest.mark.parametrize("tokens", [1, 5, 260])
@pytest.mark.parametrize(("kind", "group"), FORMATS)
@pytest.mark.parametrize(
    ("form", "dtype"),
    [("bare", HALF), ("gated", HALF), ("layer-norm", torch.float16), ("gelu", torch.float32)],
)
def test_linear_on_triton(kind, group, form, dtype, tokens):
    if tokens == 260 and DEVICE.type == "cpu" and form != "bare":
        pytest.skip("slow in the interpreter, and the same kernels run at 5 tokens")
    layer = random_layer(kind, group, dtype, DEVICE, **FORMS[form])
    tolerance = ROUNDING.get(kind, TOLERANCE[dtype])
    check_linear(triton_kernels().bind, layer, tokens, dtype, DEVICE, tolerance)


@pytest.mark.parametrize("size", [1, 16, 128])
@pytest.mark.parametrize(("kind", "group"), [("float", 0), ("int4", 64), ("fp8", 0)])
def test_every_way_that_tuning_may_choose(kind, group, size):
    layer = random_layer(kind, group, HALF, DEVICE, **FORMS["gated"])
    arranged, tolerance = linear_gpu.arranged(layer), ROUNDING.get(kind, TOLERANCE[HALF])
    for way in linear_gpu.ways(arranged, size):
        bind = partial(linear_gpu.bind, tuning={linear_gpu.form(arranged, size): way})
        check_linear(bind, layer, size // 2 + 1, HALF, DEVICE, tolerance)


def test_offsets_past_2_to_the_31():
    """Three rows so far apart that the last is where a huge batch's would be."""
    stride, vocab = 2**30 + 2**12, 1000
    logits = torch.empty(2 * stride + vocab, dtype=torch.float16, device=DEVICE)
    logits = logits.as_strided((3, vocab), (stride, 1)).copy_(torch.randn(3, vocab))
    rows = torch.arange(3, dtype=torch.int32, device=DEVICE)
    state = sampling.SamplerState(
        torch.tensor([[0.0, 1, 0, 1, 0, 0]] * 3, device=DEVICE),
        rows.long(),
        rows.new_zeros(3, vocab),
        rows.clone(),
    )
    chosen = triton_kernels().sample(logits, rows, rows, state)
    assert chosen[:, 0].tolist() == logits.argmax(1).tolist()


@pytest.mark.parametrize(("kind", "group"), FORMATS)
@pytest.mark.parametrize("tokens", [1, 5, 40])
@pytest.mark.parametrize("dtype", list(TOLERANCE))
def test_linear_on_the_cpu_kernels(kind, group, tokens, dtype):
    for rows, form in ((1104, "gated"), (2880, "bare"), (7, "layer-norm")):
        layer = random_layer(kind, group, dtype, "cpu", rows=rows, **FORMS[form])
        check_linear(linear_cpu.bind, layer, tokens, dtype, "cpu", TOLERANCE[dtype], uses=3)


def test_a_weight_that_is_laid_out_anew_is_not_held_twice():
    layer = random_layer("int8", 0, torch.bfloat16, "cpu")
    bound, stored = linear_cpu.bind(layer), weakref.ref(layer.weight)
    del layer
    for _ in range(2):
        bound(torch.ones(1, 384, dtype=torch.bfloat16), None)
    assert stored() is None


@pytest.mark.parametrize("dtype", list(TOLERANCE))
def test_the_norm_of_one_token(dtype):
    x, norm = (torch.randn(2, 384) * 300).to(dtype), Norm(torch.randn(384).to(dtype), None, 1e-5)
    assert error(linear.normalize(x[:1], norm), linear.normalize(x, norm)[:1]) < TOLERANCE[dtype]


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the other tests compile them")
def test_every_kernel_compiles_for_a_gpu(tmp_path):
    script = Path(__file__).with_name("compile_for_hopper.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    names = "_attend _choose _epilogue _expand _matmul _matvec _norm _rotate_and_store _scan\n"
    assert done.stdout == names, done.stderr
