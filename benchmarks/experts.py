"""Microseconds for one layer of routed experts, from its norm to its residual, in CUDA graphs.

python benchmarks/experts.py qwen3-30b-a3b --formats bf16 fp8-block --tokens 1 16 2048

A random router spreads the tokens evenly. The peer is PyTorch's grouped GEMM in bfloat16, which is
given its tokens already sorted, and does no routing, activation or sum.
"""

import argparse
from dataclasses import replace
from functools import partial

import torch
from matmul import FORMATS, print_header, random_linear

from shardwright.formats.weights import WeightFormat
from shardwright.kernels import experts, experts_gpu, tuning
from shardwright.kernels.operands import Linear, RoutedExperts, Routing

# The hidden size, an expert's width, the experts, and those of one token.
LAYERS = {
    "qwen3-30b-a3b": (2048, 768, 128, 8),
    "gpt-oss-20b": (2880, 2880, 32, 4),
    "gpt-oss-120b": (2880, 2880, 128, 4),
    "qwen3.5-35b-a3b": (2048, 512, 256, 8),
    "deepseek-v3-tp8": (7168, 256, 256, 8),
    "mixtral-8x7b": (4096, 14336, 8, 2),
}


def random_experts(stored, hidden, width, count, top_k):
    up = random_linear(stored, 2 * count * width, hidden, normed=True, gated=True)
    published = (torch.randn(count, hidden) / hidden**0.5).to(up.norm.weight.dtype)
    router = Linear(published.float(), WeightFormat("float32"))
    return RoutedExperts(
        routing=Routing(top_k=top_k),
        count=count,
        own=range(count),
        router=replace(router, norm=up.norm),
        up=up,
        down=random_linear(stored, count * hidden, width),
    )


def steps(op, tokens):
    """Inputs that differ, so that no step finds its experts in the L2 cache."""
    gemm = op.up.gemm
    count = 16 if tokens < 1024 else 2
    return list(torch.randn(count, tokens, gemm.columns, dtype=getattr(torch, gemm.dtype)))


def pairs_by_expert(op, x):
    chosen = experts.route(experts.router_logits(x, op), op)[0]
    return torch.bincount(chosen.flatten(), minlength=op.count)


def time_ours(op, bound, tokens):
    inputs = steps(op, tokens)
    bound(inputs[0], None, inputs[0])  # compiles
    return tuning.time_in_graph([partial(bound, x, None, x) for x in inputs])


def time_peer(op, tokens):
    up, down = (layer.weight.unflatten(0, (op.count, -1)).mT for layer in (op.up, op.down))

    def multiply(gathered, inner, ends):
        torch._grouped_mm(gathered, up, offs=ends)
        torch._grouped_mm(inner, down, offs=ends)

    calls = []
    for x in steps(op, tokens):
        gathered = x.repeat(op.routing.top_k, 1)
        inner = torch.randn(len(gathered), op.down.gemm.columns, dtype=x.dtype)
        calls.append(partial(multiply, gathered, inner, pairs_by_expert(op, x).cumsum(0).int()))
    return tuning.time_in_graph(calls)


def print_row(name, values):
    print(f"| {name} | {' | '.join(f'{value:.1f}' for value in values)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=LAYERS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["bf16", "int4", "mxfp4"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 64, 256, 2048, 8192])
    options = parser.parse_args()
    torch.set_default_device("cuda")
    print_header(options.tokens)
    for name in options.formats:
        op = random_experts(FORMATS[name], *LAYERS[options.model])
        bound = experts_gpu.bind(op)
        print_row(name, [1e6 * time_ours(op, bound, tokens) for tokens in options.tokens])
    op = random_experts(FORMATS["bf16"], *LAYERS[options.model])
    print_row("torch._grouped_mm", [1e6 * time_peer(op, tokens) for tokens in options.tokens])
    used = [[pairs_by_expert(op, x).count_nonzero() for x in steps(op, n)] for n in options.tokens]
    print_row("Distinct experts", [sum(counts) / len(counts) for counts in used])


if __name__ == "__main__":
    main()
