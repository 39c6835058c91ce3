"""Attention and sampling kernels against their plain definitions."""

from dataclasses import replace

import pytest
import torch
from kernel_checks import DEVICE, HALF, ROUNDING, TOLERANCE, error

from shardwright.kernels import attention, attention_cpu, linear, sampling
from shardwright.kernels.attention import Attention, AttentionMetadata, Span
from shardwright.kernels.operands import PAGE, Norm
from shardwright.kernels.suite import triton_kernels


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
    assert error(*caches[:, :, :, int(batch.slot_mapping)]) < TOLERANCE[dtype]
    assert random_batch([(1, 200)], pairs, "cpu").lone_history is None


def random_batch(spans, pairs, device=DEVICE, pages=None):
    pages = torch.randperm(len(spans) * 12) if pages is None else pages
    table = pages.view(len(spans), 12).int().to(device)
    rows = torch.tensor([0, *(length for length, _ in spans)]).cumsum(0).tolist()
    spans = [Span(rows[n], length, n, position) for n, (length, position) in enumerate(spans)]
    positions = (
        torch.cat([torch.arange(s.position, s.position + s.length) for s in spans]).int().to(device)
    )
    slots = torch.cat([torch.full([s.length], s.req_index) for s in spans]).int().to(device)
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
        batch.query_scales = 1 + torch.rand(len(batch.req_indices), device=DEVICE)
    cache, scales = (
        torch.randn(2, kv_heads, batch.block_table.numel() * PAGE, size, device=DEVICE),
        None,
    )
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
    qkv = torch.randn(len(batch.req_indices), (heads + 2 * kv_heads) * size).to(DEVICE, dtype)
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
