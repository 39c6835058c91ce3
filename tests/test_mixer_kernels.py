"""The kernels of Gated DeltaNet and latent attention, against their plain definitions."""

from dataclasses import replace

import pytest
import torch
from kernel_checks import DEVICE, HALF, ROUNDING, TOLERANCE, error
from test_attention_kernels import random_step

from shardwright.kernels import delta_rule, latent_attention, latent_attention_triton, linear
from shardwright.kernels.attention import LayerCache
from shardwright.kernels.delta_rule import DeltaRule
from shardwright.kernels.latent_attention import LatentAttention
from shardwright.kernels.operands import PAGE, Norm
from shardwright.kernels.suite import triton_kernels
from shardwright.models.caches import StateSpec
from shardwright.runtime.kv_cache import new_states

SPANS = [(1, 0), (1, 2), (1, 300), (2, 1), (70, 0), (33, 130)]
"""(length, position): decodes and prefills, new and continued, shorter than a convolution too."""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_norm(size, dtype):
    return Norm((torch.rand(size) + 0.5).to(DEVICE, dtype), None, 1e-6)


def delta_rule_case(spans, dtype, key_heads, heads, key_dim, value_dim, taps=4):
    """The arguments of the kernel. A new sequence's slot holds NaN, which it must not read."""
    channels, tokens = 2 * key_heads * key_dim + heads * value_dim, sum(n for n, _ in spans)
    slots = torch.randperm(len(spans), device=DEVICE).int()
    metadata = replace(random_step(spans, 0), state_slots=slots)
    spec = StateSpec((heads, key_dim, value_dim), (taps, channels))
    memory, states = new_states({0: spec, 1: spec}, len(spans), DEVICE)
    memory.normal_()
    for slot, (_, position) in zip(slots.tolist(), spans, strict=True):
        if position < taps:
            states[1].conv_inputs[slot, position:] = 0
        if position == 0:
            memory[slot] = torch.nan
    layer = DeltaRule(
        key_heads=key_heads,
        conv=(torch.randn(channels, taps) / 2).to(DEVICE, dtype),
        a_log=torch.linspace(-6, 3, heads, device=DEVICE),
        dt_bias=torch.randn(heads, device=DEVICE),
        out_norm=random_norm(value_dim, dtype),
    )
    qkvz = torch.randn(tokens, channels + heads * value_dim, device=DEVICE).to(dtype)
    ba = (torch.randn(tokens, 2 * heads, device=DEVICE) * 3).to(dtype)
    return qkvz, ba, metadata, layer, states[1]


def check_delta_rule(qkvz, ba, metadata, layer, state):
    plain = type(state)(*(part.clone() for part in state))
    wanted = delta_rule.mix(qkvz, ba, metadata, layer, plain)
    result = triton_kernels().delta_rule(qkvz, ba, metadata, layer, state)
    tolerance, decodes = 3 * TOLERANCE[qkvz.dtype], metadata.num_decodes
    errors = {"state": error(state.matrices, plain.matrices)}
    for name, rows in {"decodes": slice(decodes), "prefills": slice(decodes, None)}.items():
        if len(wanted[rows]):
            errors[name] = error(result[rows], wanted[rows])
    assert all(value < tolerance for value in errors.values()), errors
    assert torch.equal(state.conv_inputs.nan_to_num(), plain.conv_inputs)


@pytest.mark.parametrize(
    ("dtype", "sizes"), [(torch.float32, (2, 4, 24, 40, 3)), (HALF, (1, 2, 128, 128, 4))]
)
def test_delta_rule(dtype, sizes):
    check_delta_rule(*delta_rule_case(SPANS, dtype, *sizes))


def test_delta_rule_on_one_token_repeated():
    """Equal keys, full updates and no decay make a chunk's system as hard to invert as can be."""
    qkvz, ba, metadata, layer, state = delta_rule_case([(96, 0)], torch.float32, 1, 1, 16, 16)
    qkvz[:], ba[:, 0], ba[:, 1] = qkvz[0].clone(), 12, -12
    check_delta_rule(qkvz, ba, metadata, layer, state)


def latent_case(spans, dtype, heads, nope_dim, rope_dim, kv_rank, extras="", pages=12):
    tokens, blocks = sum(n for n, _ in spans), len(spans) * pages
    metadata = random_step(spans, rope_dim // 2, blocks=torch.randperm(blocks))
    kv, scales = torch.randn(1, 1, blocks, PAGE, kv_rank + rope_dim, device=DEVICE).to(dtype), None
    if stored := {"int8": torch.int8, "fp8": torch.float8_e4m3fn}.get(extras.partition(" ")[0]):
        parts = [linear.round_rows(part, stored) for part in kv.tensor_split([kv_rank], dim=-1)]
        kv = torch.cat([values.to(stored) for values, _ in parts], dim=-1)
        scales = torch.cat([part_scales[..., 0] for _, part_scales in parts])
    up = (torch.randn(heads, 2 * nope_dim, kv_rank) * kv_rank**-0.5).to(DEVICE, dtype)
    layer = LatentAttention(
        scale=(nope_dim + rope_dim) ** -0.5,
        rope=1,
        interleaved_rope="halves" not in extras,
        kv_norm=random_norm(kv_rank, dtype),
        up=up,
        nope_dim=nope_dim,
    )
    q = torch.randn(tokens, heads * (nope_dim + rope_dim), device=DEVICE).to(dtype)
    latents = torch.randn(tokens, kv_rank + rope_dim, device=DEVICE).to(dtype)
    return q, latents, metadata, layer, LayerCache(kv, scales)


def check_latent_attention(q, kv, metadata, layer, cache):
    plain = LayerCache(*(None if part is None else part.clone() for part in cache[:2]))
    wanted = latent_attention.attend(q, kv, metadata, layer, plain)
    result = triton_kernels().attend_latent(q, kv, metadata, layer, cache)
    decodes, rounding = metadata.num_decodes, {torch.int8: "int8 rounds"}.get(cache.kv.dtype, "fp8")
    tolerance = TOLERANCE[q.dtype] if cache.scales is None else ROUNDING[rounding]
    errors = {"cache": error(cache.kv, plain.kv)}
    for name, rows in {"decodes": slice(decodes), "prefills": slice(decodes, None)}.items():
        if len(wanted[rows]):
            errors[name] = error(result[rows], wanted[rows])
    assert all(value < tolerance for value in errors.values()), errors


@pytest.mark.parametrize(
    ("dtype", "sizes", "extras"),
    [
        (torch.float32, (18, 24, 8, 40), "halves"),
        (HALF, (2, 128, 64, 512), ""),
        (HALF, (3, 16, 16, 32), "int8"),
        (HALF, (3, 16, 16, 32), "fp8"),
    ],
)
def test_latent_attention(dtype, sizes, extras, monkeypatch):
    """Two spans count as long, and one of them has a context of several segments."""
    monkeypatch.setattr(latent_attention_triton, "_MIN_EXPANDED", 32)
    spans = [(1, 0), (1, 300), (20, 0), (40, 100), (9, 130), (33, 0)]
    check_latent_attention(*latent_case(spans, dtype, *sizes, extras))
