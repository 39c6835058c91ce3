"""Each Triton kernel against its plain definition: on the GPU, or else in Triton's interpreter."""

import os
import subprocess
import sys
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from shardwright.kernels import attention, attention_cpu, linear, linear_cpu, linear_gpu, sampling
from shardwright.kernels.attention import Attention, AttentionMetadata, Span
from shardwright.kernels.operands import PAGE, Linear, Norm
from shardwright.kernels.suite import triton_kernels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter has no bfloat16 arithmetic.
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 1.5e-2}
ROUNDING = {"fp8": 0.08, "int8 rounds": 0.03}  # whether inputs are rounded depends on the kernel

FORMS = {
    "bare": {},
    "gated": {"norm": "rms", "activation": "silu", "gated": True, "bias": True},
    "layer-norm": {"norm": "layer", "activation": "gelu_tanh", "bias": True},
    "gelu": {"activation": "gelu"},
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(ours, theirs):
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())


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
    form["quantize_activations"] = kind == "fp8" or "rounds" in extras
    return Linear(weight.to(device), scale, normal(rows) if bias else None, norm, **form)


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


@pytest.mark.parametrize("dtype", list(TOLERANCE))
@pytest.mark.parametrize(
    ("position", "window", "pairs"), [(0, 0, 8), (200, 0, 4), (200, 70, 8), (64, 99, 0)]
)
def test_attention_of_one_token_on_the_cpu(dtype, position, window, pairs):
    batch = random_batch([(1, position)], pairs, "cpu", pages=torch.arange(3, 15))
    assert batch.lone_history == range(3 * PAGE, 3 * PAGE + position + 1)
    caches = torch.randn(2, 2, 15 * PAGE, 16).to(dtype).repeat(2, 1, 1, 1, 1)
    twin, layer = (Attention(6, cache, None, 0.25, window) for cache in caches)
    qkv = torch.randn(1, 10 * 16).to(dtype)
    wanted = attention.attend(qkv, batch, twin)
    assert error(attention_cpu.attend(qkv, batch, layer), wanted) < TOLERANCE[dtype]
    assert error(*caches[:, :, :, int(batch.cells)]) < TOLERANCE[dtype]
    assert random_batch([(1, 200)], pairs, "cpu").lone_history is None


def random_batch(spans, pairs, device=DEVICE, pages=None):
    pages = torch.randperm(len(spans) * 12) if pages is None else pages
    table = pages.view(len(spans), 12).int().to(device)
    rows = torch.tensor([0, *(length for length, _ in spans)]).cumsum(0).tolist()
    spans = [Span(rows[n], length, n, position) for n, (length, position) in enumerate(spans)]
    positions = (
        torch.cat([torch.arange(s.position, s.position + s.length) for s in spans]).int().to(device)
    )
    slots = torch.cat([torch.full([s.length], s.slot) for s in spans]).int().to(device)
    cells = table[slots, positions // PAGE] * PAGE + positions % PAGE
    angles = torch.rand(len(slots), pairs, device=device) * 6
    rotation = torch.stack([angles.cos(), angles.sin()], 1) if pairs else None
    return AttentionMetadata(
        positions, slots, cells, table, sum(s.length == 1 for s in spans), spans, rotation
    )


@pytest.mark.parametrize(
    "spans", [[(1, 700)], [(1, 0), (1, 64), (70, 0), (33, 130)]], ids=["long", "mixed"]
)
@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "size", "extras"),
    [
        (HALF, 8, 2, 128, ""),
        (torch.float32, 3, 1, 48, "window norms logn partial"),
        (torch.float32, 2, 2, 16, "alibi"),
        (HALF, 71, 1, 64, ""),
        (HALF, 4, 2, 64, "int8"),
        (HALF, 4, 2, 64, "fp8 window"),
    ],
)
def test_attention(spans, dtype, heads, kv_heads, size, extras):
    batch = random_batch(
        spans, 0 if "alibi" in extras else size // (4 if "partial" in extras else 2)
    )
    if "logn" in extras:
        batch.query_scales = 1 + torch.rand(len(batch.slots), device=DEVICE)
    cache, scales = torch.randn(2, kv_heads, batch.table.numel() * PAGE, size, device=DEVICE), None
    if stored := {"int8": torch.int8, "fp8": torch.float8_e4m3fn}.get(extras.partition(" ")[0]):
        cache, scales = linear.round_rows(cache, stored)
    norms = [
        Norm(torch.rand(size, device=DEVICE) + 0.5, None, 1e-6)
        for _ in range(2 * ("norms" in extras))
    ]
    alibi = (
        torch.rand(heads, 1, device=DEVICE) / 50 * torch.arange(12 * PAGE, device=DEVICE)
        if "alibi" in extras
        else None
    )
    layer = Attention(
        heads,
        cache.to(stored or dtype),
        stored and scales[..., 0],
        size**-0.5,
        100 * ("window" in extras),
        alibi,
        *norms,
    )
    twin = replace(
        layer, cache=layer.cache.clone(), cache_scales=stored and layer.cache_scales.clone()
    )
    qkv = torch.randn(len(batch.slots), (heads + 2 * kv_heads) * size).to(DEVICE, dtype)
    tolerance = ROUNDING["fp8"] if "fp8" in extras else TOLERANCE[dtype]
    assert (
        error(triton_kernels().attend(qkv, batch, layer), attention.attend(qkv, batch, twin))
        < tolerance
    )
    assert error(layer.cache, twin.cache) < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sampling_draws_the_same_tokens(dtype):
    settings = [
        [0, 1, 0, 1, 0, 0],
        [0, 1, 0, 3, 0.5, 0.5],
        [1, 1, 0, 1, 0, 0],
        [0.7, 0.6, 0, 1, 0, 0],
        [1.5, 1, 7, 1, 0, 0],
        [1.2, 0.8, 40, 1.3, 0.2, 0.1],
        [1, 1e-9, 0, 1, 0, 0],
        [1, 1, 10**6, 1, 0, 0],
    ]
    rows, vocab = len(settings), 5003
    state = sampling.SamplerState(
        torch.tensor(settings, device=DEVICE),
        torch.randint(2**62, (rows,), device=DEVICE),
        torch.randint(6, (rows, vocab), dtype=torch.int32, device=DEVICE),
        torch.zeros(rows, dtype=torch.int32, device=DEVICE),
    )
    twin = replace(state, counts=state.counts.clone(), last_tokens=state.last_tokens.clone())
    slots = torch.randperm(rows, dtype=torch.int32, device=DEVICE)
    for position in range(3):
        logits = (torch.randn(rows, vocab + 5) * 3).to(DEVICE, dtype)[:, :vocab]
        positions = torch.full_like(slots, position)
        ours = triton_kernels().sample(logits, slots, positions, state)
        torch.testing.assert_close(
            ours.cpu(), sampling.sample(logits, slots, positions, twin), atol=1e-4, rtol=0
        )
    assert torch.equal(state.counts, twin.counts)
    assert torch.equal(state.last_tokens, twin.last_tokens)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the other tests compile them")
def test_every_kernel_compiles_for_a_gpu(tmp_path):
    script = Path(__file__).with_name("compile_for_hopper.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    names = "_attend _choose _expand _finish _matmul _matvec _prepare _rotate_and_store _scan\n"
    assert done.stdout == names, done.stderr
