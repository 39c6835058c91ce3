"""The linear kernels against a float64 product. Without a GPU, Triton's run in its interpreter."""

import os
import subprocess
import sys
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from kernel_checks import DEVICE, HALF, ROUNDING, TOLERANCE, error
from random_layers import exact_linear, exact_norm, random_layer, random_norm

from shardwright.backends.pytorch import TUNING
from shardwright.formats.weights import WeightFormat
from shardwright.kernels import (
    launch,
    linear,
    linear_cpu,
    linear_gpu,
    registry,
    rowwise_triton,
    sampling,
)
from shardwright.kernels.operands import Gemm, Norm
from shardwright.kernels.suite import triton_kernels
from shardwright.system import files
from shardwright.system.errors import ShardwrightError

FORMS = {
    "bare": {},
    "gated": {"norm": "rms", "activation": "silu", "gated": True, "bias": True},
    "layer-norm": {"norm": "layer", "activation": "gelu_tanh", "bias": True},
    "gelu": {"activation": "gelu"},
    "unit-offset": {"norm": "unit-offset"},
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check_linear(bind, layer, tokens, dtype, device, tolerance, uses=1):
    x = torch.randn(tokens, layer.gemm.columns).to(device, dtype)
    residual = (
        None if layer.activation else torch.randn(tokens, len(layer.weight)).to(device, dtype)
    )
    bound, wanted = bind(layer), exact_linear(x, residual, layer)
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
    ("fp8-block", 128),
    ("mxfp4", 32),
    ("nvfp4", 16),
    ("mxfp4", 4),
]


@pytest.mark.parametrize("tokens", [1, 5, 260])
@pytest.mark.parametrize(("kind", "group"), FORMATS)
@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        ("bare", HALF),
        ("gated", HALF),
        ("layer-norm", torch.float16),
        ("gelu", torch.float32),
        ("unit-offset", HALF),
    ],
)
def test_linear_on_triton(kind, group, form, dtype, tokens):
    if tokens == 260 and DEVICE.type == "cpu" and form != "bare":
        pytest.skip("slow in the interpreter, and the same kernels run at 5 tokens")
    layer = random_layer(kind, group, dtype, DEVICE, **FORMS[form])
    tolerance = ROUNDING.get(kind, TOLERANCE[dtype])
    check_linear(triton_kernels().bind, layer, tokens, dtype, DEVICE, tolerance)


@pytest.mark.parametrize("size", [1, 16, 128])
@pytest.mark.parametrize(("kind", "group"), [("float", 0), ("int4", 64), ("fp8", 0)])
def test_every_config_that_tuning_may_choose(kind, group, size):
    layer = random_layer(kind, group, HALF, DEVICE, **FORMS["gated"])
    tolerance = ROUNDING.get(kind, TOLERANCE[HALF])
    for config in linear_gpu.configs(layer.gemm, size):
        bind = partial(linear_gpu.bind, tuning={linear_gpu.tuning_key(layer, size): config})
        check_linear(bind, layer, size // 2 + 1, HALF, DEVICE, tolerance)


@pytest.mark.skipif(launch.capability() != (9, 0), reason="Gluon has no interpreter")
@pytest.mark.parametrize(("kind", "group"), [*FORMATS, ("int8 zeros", 128), ("int4 zeros", 32)])
@pytest.mark.parametrize(
    ("form", "dtype"),
    [("gated", torch.bfloat16), ("bare", torch.float16), ("bare", torch.bfloat16)],
)
def test_every_config_on_hopper_with_partial_tiles(kind, group, form, dtype):
    """Neither the rows, the 11 blocks of columns nor the tokens divide evenly."""
    columns = 1376 if kind.endswith("fp4") else 1408
    layer = random_layer(kind, group, dtype, DEVICE, rows=400, columns=columns, **FORMS[form])
    for bucket in linear_gpu.buckets(layer.gemm):
        for config in linear_gpu.configs(layer.gemm, bucket):
            bind = partial(linear_gpu.bind, tuning={linear_gpu.tuning_key(layer, bucket): config})
            exact = config.kernel in ("mma", "wgmma")
            tolerance = TOLERANCE[dtype] if exact else ROUNDING.get(kind, TOLERANCE[dtype])
            check_linear(bind, layer, max(bucket - 3, 1), dtype, DEVICE, tolerance, uses=2)


def test_tuning_of_another_version_is_ignored(tmp_path):
    layer = random_layer("int4", 128, HALF, DEVICE)
    stale = {
        "int16 96x384/128 16": ["vendor", []],
        linear_gpu.tuning_key(layer, 16): ["matmul", [16, 64, 2, 4]],
    }
    files.write_json(tmp_path / TUNING, stale)
    tuning = files.read_json(tmp_path / TUNING, dict[str, linear_gpu.KernelConfig])
    check_linear(partial(linear_gpu.bind, tuning=tuning), layer, 5, HALF, DEVICE, TOLERANCE[HALF])


@pytest.mark.parametrize("tokens", [1, 5, 260])
def test_fp8_is_weight_only_on_a_card_without_it(tokens, monkeypatch):
    monkeypatch.setattr(launch, "capability", lambda: (8, 0))
    layer = random_layer("fp8", 0, HALF, DEVICE)
    check_linear(linear_gpu.bind, layer, tokens, HALF, DEVICE, TOLERANCE[HALF])


@pytest.mark.parametrize("kind", [None, "rms", "layer", "unit-offset"])
@pytest.mark.parametrize("dtype", [HALF, torch.float32])
@pytest.mark.parametrize("add_norm", [linear.add_norm, rowwise_triton.add_norm])
def test_add_norm(add_norm, dtype, kind):
    x, residual = torch.randn(3, 200).to(DEVICE, dtype), torch.randn(3, 200).to(DEVICE, HALF)
    norm = kind and random_norm(kind, 200, HALF, DEVICE)
    total = add_norm(x, norm, residual)
    assert total.dtype == HALF
    assert error(total, residual + exact_norm(x, norm)) < TOLERANCE[HALF]


def test_a_unit_offset_is_added_in_float32():
    """In float16, 1 + 2**-11 is 1."""
    x = torch.ones(1, 64, device=DEVICE)
    norm = Norm(torch.full_like(x[0], 2**-11, dtype=torch.float16), None, 0.0, unit_offset=True)
    for add_norm in (linear.add_norm, rowwise_triton.add_norm):
        assert error(add_norm(x, norm, torch.zeros_like(x)), x + 2**-11) < 1e-6


@pytest.mark.parametrize("capability", [None, (7, 5), (8, 0), (8, 9), (9, 0), (10, 0), (12, 0)])
def test_every_format_has_kernels(capability):
    for kind, group in FORMATS:
        for dtype in TOLERANCE:
            gemm = random_layer(kind, group, dtype, "cpu", rows=16).gemm
            for tokens in (*linear_gpu.TOKEN_BUCKETS, 4096):
                for kernel in registry.linear_kernels(gemm, capability, tokens):
                    assert callable(registry.load(kernel.bind))
                    assert kernel.step_bytes(gemm, tokens) >= tokens * 16 * dtype.itemsize


def test_what_cannot_run_is_refused_with_what_would():
    gemm = Gemm(WeightFormat("int4", 128, "float16"), "float16", rows=64, columns=256)
    with pytest.raises(ShardwrightError, match=r"capability 6\.1.*capability 7\.0 or more"):
        registry.check_linear(gemm, (6, 1))
    with pytest.raises(ShardwrightError, match="They run with dtype=float16"):
        registry.check_linear(replace(gemm, dtype="bfloat16"), (9, 0))
    with pytest.raises(ShardwrightError, match=r"capability 8\.9.*kv_dtype=int8"):
        registry.check_kv_dtype("fp8", (8, 6))
    registry.check_kv_dtype("fp8", (8, 9))
    registry.check_kv_dtype("int8", (7, 5))


def test_offsets_past_2_to_the_31():
    """Three rows so far apart that the last is where a huge batch's would be."""
    stride, vocab = 2**30 + 2**12, 1000
    logits = torch.empty(2 * stride + vocab, dtype=torch.float16, device=DEVICE)
    logits = logits.as_strided((3, vocab), (stride, 1)).copy_(torch.randn(3, vocab))
    rows = torch.arange(3, dtype=torch.int32, device=DEVICE)
    state = sampling.SamplerState(
        torch.tensor([[0.0, 1, 0, 1, 0, 0, 0]] * 3, device=DEVICE),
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
    for rows, form in ((1104, "gated"), (2880, "bare"), (7, "layer-norm"), (16, "unit-offset")):
        layer = random_layer(kind, group, dtype, "cpu", rows=rows, **FORMS[form])
        tolerance = ROUNDING.get(kind, TOLERANCE[dtype])
        check_linear(linear_cpu.bind, layer, tokens, dtype, "cpu", tolerance, uses=3)


def test_a_repacked_weight_is_not_held_twice():
    layer = random_layer("int8", 0, torch.bfloat16, "cpu")
    bound, stored = linear_cpu.bind(layer), weakref.ref(layer.weight)
    del layer
    for _ in range(2):
        bound(torch.ones(1, 384, dtype=torch.bfloat16), None)
    assert stored() is None


@pytest.mark.parametrize("dtype", list(TOLERANCE))
def test_the_norm_of_one_token(dtype):
    x, norm = (torch.randn(1, 384) * 300).to(dtype), Norm(torch.randn(384).to(dtype), None, 1e-5)
    assert error(linear.normalize(x, norm), exact_norm(x, norm)) < TOLERANCE[dtype]


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the other tests compile them")
def test_every_kernel_compiles_and_fits_its_gpu(tmp_path):
    script = Path(__file__).with_name("compile_for_gpus.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    linear_names = "_epilogue _expand _matmul _matvec _mma _norm _wgmma _route _combine"
    names = f"{linear_names} _attend _choose _rotate_and_store _scan"
    names += " _decode _convolve_chunks _solve_chunks _scan_chunks _finish_chunks"
    names += " _rotate_and_store_latent _attend_segment"
    assert set(done.stdout.split()) == set(names.split()), done.stderr
