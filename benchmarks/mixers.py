"""Microseconds for one layer's mixer on a GPU, without its linear layers, at published shapes.

python benchmarks/mixers.py

Decodes replay in a CUDA graph, over several layers' caches in turn. Their rate counts the cache or
state that they must read and write. Prefills are launched eagerly, as in an engine.
"""

import argparse
from functools import partial

import torch
import triton

from shardwright.kernels import tuning
from shardwright.kernels.attention import Attention, AttentionMetadata, LayerCache, Rotary, Span
from shardwright.kernels.delta_rule import DeltaRule
from shardwright.kernels.latent_attention import LatentAttention
from shardwright.kernels.operands import PAGE, Norm
from shardwright.kernels.suite import triton_kernels
from shardwright.models.caches import StateSpec
from shardwright.runtime.kv_cache import new_states

LAYERS = 8
randn = partial(torch.randn, dtype=torch.bfloat16)


def step(sequences, length, position, rotary_dim):
    """Each sequence runs `length` tokens from `position`. Returns its blocks' number too."""
    blocks = triton.cdiv(position + length, PAGE)
    requests = torch.arange(sequences, dtype=torch.int32)
    table = torch.randperm(sequences * blocks).int().view(sequences, blocks)
    positions = torch.arange(position, position + length, dtype=torch.int32).repeat(sequences)
    req_indices = requests.repeat_interleave(length)
    metadata = AttentionMetadata(
        positions=positions,
        req_indices=req_indices,
        slot_mapping=[table[req_indices, positions // PAGE] * PAGE + positions % PAGE],
        block_table=[table],
        num_decodes=sequences if length == 1 else 0,
        spans=[Span(n * length, length, n, position) for n in range(sequences)],
        rotaries=[Rotary(torch.rand(len(positions), 2, rotary_dim // 2))],
        state_slots=requests,
    )
    return metadata, sequences * blocks


def norm(size):
    return Norm(randn(size), None, 1e-6)


def delta_rule(sequences, length, position, key_heads, heads, dim):
    """Like the two below, it returns a call and the bytes that a decode moves."""
    metadata, _ = step(sequences, length, position, 0)
    channels = (2 * key_heads + heads) * dim
    spec = StateSpec((heads, dim, dim), (4, channels))
    memory, states = new_states({0: spec}, sequences, metadata.positions.device)
    layer = DeltaRule(
        key_heads=key_heads,
        conv=randn(channels, 4),
        a_log=torch.randn(heads),
        dt_bias=torch.randn(heads),
        out_norm=norm(dim),
    )
    inputs = (randn(sequences * length, n) for n in (channels + heads * dim, 2 * heads))
    call = partial(triton_kernels().delta_rule, *inputs, metadata, layer, states[0])
    return call, 2 * memory.zero_().nbytes


def attention(sequences, length, position, heads, kv_heads, dim, **features):
    metadata, blocks = step(sequences, length, position, dim // 4)
    layer = Attention(
        heads=heads, scale=dim**-0.5, rope=0, q_norm=norm(dim), k_norm=norm(dim), **features
    )
    width = heads * (2 if layer.output_gate else 1) + kv_heads * (1 if layer.v_from_k else 2)
    qkv, kv = randn(sequences * length, width * dim), randn(2, kv_heads, blocks, PAGE, dim)
    seen = min(layer.window / (position + length), 1) if layer.window else 1
    return partial(triton_kernels().attend, qkv, metadata, layer, LayerCache(kv)), kv.nbytes * seen


def latent_attention(sequences, length, position, heads):
    metadata, blocks = step(sequences, length, position, 64)
    layer = LatentAttention(
        scale=192**-0.5,
        rope=0,
        interleaved_rope=True,
        kv_norm=norm(512),
        up=randn(heads, 256, 512) / 23,
        nope_dim=128,
    )
    inputs = (randn(sequences * length, width) for width in (heads * 192, 576))
    kv = randn(1, 1, blocks, PAGE, 576)
    call = partial(triton_kernels().attend_latent, *inputs, metadata, layer, LayerCache(kv))
    return call, kv.nbytes


MIXERS = {
    "Qwen3.5-27B, Gated DeltaNet": partial(delta_rule, key_heads=16, heads=48, dim=128),
    "Qwen3.5-27B, attention": partial(attention, heads=24, kv_heads=4, dim=256, output_gate=True),
    "DeepSeek V3 at tp=8": partial(latent_attention, heads=16),
    "Gemma 4 31B, sliding": partial(attention, heads=32, kv_heads=16, dim=256, window=1024),
    "Gemma 4 31B, full": partial(attention, heads=32, kv_heads=4, dim=512, v_from_k=True),
}


def decode(mixer, batch, context):
    calls, sizes = zip(*(mixer(batch, 1, context - 1) for _ in range(LAYERS)), strict=True)
    calls[0]()  # compiles
    seconds = tuning.time_in_graph(calls)
    return f"{seconds * 1e6:.0f} ({sizes[0] / seconds / 1e12:.2f} TB/s)"


def prefill(mixer, length, position):
    call, _ = mixer(1, length, position)
    return f"{triton.testing.do_bench(call, warmup=1, rep=20, return_mode='median') * 1e3:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16, 64])
    parser.add_argument("--context", type=int, default=4096, help="the tokens of each sequence")
    options = parser.parse_args()
    torch.set_default_device("cuda")
    context = options.context
    columns = [f"{batch} decodes" for batch in options.batches]
    columns += [f"Prefill of {context}", f"{context} more after {3 * context}"]
    print(f"| {torch.cuda.get_device_name()} | {' | '.join(columns)} |")
    print("|---|" + "--:|" * len(columns))
    for name, mixer in MIXERS.items():
        cells = [decode(mixer, batch, context) for batch in options.batches]
        cells += [prefill(mixer, context, position) for position in (0, 3 * context)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
