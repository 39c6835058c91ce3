"""Attention and sampling kernels against their plain definitions."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from kernel_checks import DEVICE, HALF, ROUNDING, TOLERANCE, error
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm, eager_attention_forward
from transformers.models.gpt_oss import modeling_gpt_oss

from shardwright.kernels import attention, attention_cpu, linear, sampling
from shardwright.kernels.attention import Attention, AttentionMetadata, LayerCache, Rotary, Span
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
    metadata = random_step([(1, position)], pairs, "cpu", blocks=torch.arange(3, 15))
    assert attention_cpu.consecutive_slots(metadata, 0, 0) == range(
        3 * PAGE, 3 * PAGE + position + 1
    )
    theirs, ours = torch.randn(2, 2, 15, PAGE, 16).to(dtype).repeat(2, 1, 1, 1, 1, 1)
    layer = Attention(heads=6, scale=0.25, window=window, rope=1 if pairs else None)
    qkv = torch.randn(1, 10 * 16).to(dtype)
    wanted = attention.attend(qkv, metadata, layer, LayerCache(theirs))
    assert (
        error(attention_cpu.attend(qkv, metadata, layer, LayerCache(ours)), wanted)
        < TOLERANCE[dtype]
    )
    slot = int(metadata.slot_mapping[0])
    assert (
        error(ours.flatten(2, 3)[:, :, slot], theirs.flatten(2, 3)[:, :, slot]) < TOLERANCE[dtype]
    )
    assert attention_cpu.consecutive_slots(random_step([(1, 200)], pairs, "cpu"), 0, 0) is None


def random_step(spans, pairs, device=DEVICE, blocks=None):
    """Of (length, position) spans. Rope 0 belongs to other layers, and rope 1 has `pairs`."""
    blocks = torch.randperm(len(spans) * 12) if blocks is None else blocks
    table = blocks.view(len(spans), -1).int().to(device)
    rows = torch.tensor([0, *(length for length, _ in spans)]).cumsum(0).tolist()
    spans = [Span(rows[n], length, n, position) for n, (length, position) in enumerate(spans)]
    positions = torch.cat([torch.arange(s.position, s.position + s.length) for s in spans])
    positions = positions.int().to(device)
    req_indices = torch.cat([torch.full([s.length], s.req_index) for s in spans]).int().to(device)
    angles = (torch.rand(len(positions), size, device=device) * 6 for size in (2, pairs))
    return AttentionMetadata(
        positions=positions,
        req_indices=req_indices,
        slot_mapping=[table[req_indices, positions // PAGE] * PAGE + positions % PAGE],
        block_table=[table],
        num_decodes=sum(span.length == 1 for span in spans),
        spans=spans,
        rotaries=[Rotary(torch.stack([one.cos(), one.sin()], 1)) for one in angles],
    )


def random_layer(heads, size, extras, length=12 * PAGE, device=DEVICE):
    q_norm, k_norm = (
        Norm(torch.rand(size, device=device) + 0.5, None, 1e-6, unit_offset="offset" in extras)
        if "norms" in extras
        else None
        for _ in "qk"
    )
    slopes = torch.rand(heads, 1, device=device) / 50
    return Attention(
        heads=heads,
        scale=size**-0.5,
        window=100 if "window" in extras else 0,
        softcap=2.0 if "softcap" in extras else None,
        rope=None if "alibi" in extras else 1,
        alibi=slopes * torch.arange(length, device=device) if "alibi" in extras else None,
        q_norm=q_norm,
        k_norm=k_norm,
        v_norm_eps=1e-6 if "shared-v" in extras else None,
        v_from_k="shared-v" in extras,
        sinks=torch.randn(heads, device=device) * 2 + 4 if "sinks" in extras else None,
        output_gate="gate" in extras,
    )


@pytest.mark.parametrize(
    "spans", [[(1, 700)], [(1, 0), (1, 64), (70, 0), (33, 130)]], ids=["long", "mixed"]
)
@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "size", "extras"),
    [
        (HALF, 8, 2, 128, ""),
        (torch.float32, 3, 1, 48, "window norms logn partial gate"),
        (HALF, 2, 1, 512, "norms offset shared-v"),
        (torch.float32, 2, 2, 16, "alibi softcap block-major sinks"),
        (HALF, 71, 1, 64, ""),
        (HALF, 2, 1, 256, "window softcap norms offset"),
        (HALF, 4, 2, 64, "int8 softcap block-major"),
        (HALF, 4, 2, 64, "fp8 window sinks"),
    ],
)
def test_attention(spans, dtype, heads, kv_heads, size, extras):
    metadata = random_step(spans, size // (4 if "partial" in extras else 2))
    tokens = len(metadata.positions)
    if "logn" in extras:
        metadata.rotaries[1] = Rotary(
            metadata.rotaries[1].cos_sin, 1 + torch.rand(tokens, device=DEVICE)
        )
    kv = torch.randn(2, kv_heads, metadata.block_table[0].numel(), PAGE, size, device=DEVICE)
    if stored := {"int8": torch.int8, "fp8": torch.float8_e4m3fn}.get(extras.partition(" ")[0]):
        kv, scales = linear.round_rows(kv, stored)
    kv = kv.to(stored or dtype)
    if "block-major" in extras:
        kv = kv.movedim(2, 0).contiguous().movedim(0, 2)
    ours, theirs = (LayerCache(kv.clone(), stored and scales[..., 0].clone()) for _ in range(2))
    layer = random_layer(heads, size, extras)
    inputs = heads * (2 if layer.output_gate else 1) + kv_heads * (1 if layer.v_from_k else 2)
    qkv = torch.randn(tokens, inputs * size).to(DEVICE, dtype)
    tolerance = ROUNDING["fp8"] if "fp8" in extras else TOLERANCE[dtype]
    result = triton_kernels().attend(qkv, metadata, layer, ours)
    assert error(result, attention.attend(qkv, metadata, layer, theirs)) < tolerance
    assert error(ours.kv, theirs.kv) < tolerance


def attend_in_chunks(qkv, layer, kv_heads, size, chunks):
    """One sequence with no rope, on the CPU."""
    blocks = torch.randperm(len(qkv) // PAGE + 1)
    cache = LayerCache(torch.full((2, kv_heads, len(blocks), PAGE, size), torch.nan))
    outputs, position, layer = [], 0, replace(layer, rope=None)
    for chunk in qkv.split(chunks):
        metadata = random_step([(len(chunk), position)], 1, "cpu", blocks)
        outputs.append(attention.attend(chunk, metadata, layer, cache))
        position += len(chunk)
    return torch.cat(outputs)


@pytest.mark.parametrize("chunks", [[700], [90, 1, 609]])
@pytest.mark.parametrize(
    "extras", ["", "window", "alibi", "softcap norms offset", "window alibi softcap"]
)
def test_the_plain_attention_is_transformers(extras, chunks):
    layer, qkv = random_layer(4, 16, extras, device="cpu"), torch.randn(700, 8 * 16)
    q, k, v = qkv.view(1, 700, 8, 16).transpose(1, 2).split([4, 2, 2], dim=1)
    if layer.q_norm:
        norms = [Gemma2RMSNorm(16), Gemma2RMSNorm(16)]
        norms[0].weight.data, norms[1].weight.data = layer.q_norm.weight, layer.k_norm.weight
        q, k = norms[0](q), norms[1](k)
    visible = torch.ones(700, 700, dtype=torch.bool).tril().triu(1 - (layer.window or 700))
    mask = torch.where(
        visible, 0 if layer.alibi is None else layer.alibi[:, None, :700], -torch.inf
    )
    module = SimpleNamespace(num_key_value_groups=2, training=False)
    wanted, _ = eager_attention_forward(module, q, k, v, mask, scaling=0.25, softcap=layer.softcap)
    assert error(attend_in_chunks(qkv, layer, 2, 16, chunks), wanted.view(700, -1).detach()) < 1e-5


def test_sinks_are_those_of_gpt_oss():
    layer, qkv = random_layer(4, 16, "window sinks", device="cpu"), torch.randn(300, 8 * 16)
    q, k, v = qkv.view(1, 300, 8, 16).transpose(1, 2).split([4, 2, 2], dim=1)
    mask = torch.where(torch.ones(300, 300).tril().triu(-99).bool(), 0, -torch.inf)[None, None]
    module = SimpleNamespace(num_key_value_groups=2, training=False, sinks=layer.sinks)
    wanted, _ = modeling_gpt_oss.eager_attention_forward(module, q, k, v, mask, scaling=0.25)
    assert error(attend_in_chunks(qkv, layer, 2, 16, [90, 1, 209]), wanted.view(300, -1)) < 1e-5


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if torch.is_tensor(result):
            self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("extras", ["", "window", "alibi", "softcap"])
def test_a_long_prompt_makes_no_dense_mask(extras):
    """A chunk of 1,024 tokens at position 32,000, for which a dense mask is 135 MB a head."""
    blocks = torch.arange(33_024 // PAGE)
    metadata = random_step([(1024, 32_000)], 4, "cpu", blocks)
    cache = LayerCache(torch.zeros(2, 1, len(blocks), PAGE, 8))
    layer = random_layer(2, 8, extras, 33_024, "cpu")
    with LargestTensor() as largest:
        attention_cpu.attend(torch.randn(1024, 4 * 8), metadata, layer, cache)
    assert 0 < largest.nbytes < 20e6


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
        torch.tensor([[*row, 0] for row in settings], device=DEVICE),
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
