"""Microseconds for a layer's four linears, in CUDA graphs, on weights that are not in the L2 cache.

python benchmarks/matmul.py llama-3.1-8b --formats bf16 int4 --tokens 1 8 64

Ours include the norm, the activation and the residual, and are tuned as in a build. The peers are
bare matmuls: cuBLAS in bfloat16, and humming-kernels in int4 if it is installed.
"""

import argparse
from dataclasses import replace
from functools import partial
from importlib import util

import torch
import triton
from shapes import SHAPES

from shardwright.formats import weights
from shardwright.formats.weights import WeightFormat
from shardwright.kernels import linear_gpu, tuning
from shardwright.kernels.operands import Linear, Norm
from shardwright.system import resources

LAYERS = 8
FORMATS = {
    "bf16": WeightFormat("bfloat16"),
    "fp8": WeightFormat("fp8", scale_dtype="bfloat16", activations="fp8"),
    "int8": WeightFormat("int8", scale_dtype="bfloat16"),
    "int4": WeightFormat("int4", group_size=128, scale_dtype="bfloat16"),
    "int4-fp16-zeros": WeightFormat("int4", group_size=128, scale_dtype="float16", zero_point=True),
    "fp8-block": weights.fp8("bfloat16", block=(128, 128)),
    "mxfp4": weights.mxfp4("bfloat16"),
    "nvfp4": weights.nvfp4("bfloat16"),
}


def random_linear(stored, rows, columns, normed=False, gated=False):
    dtype = getattr(torch, stored.compute_dtype)
    storage = getattr(torch, stored.storage)
    shape = rows, columns // stored.values_per_item
    if storage.is_floating_point:
        weight = torch.randn(shape).to(storage)
    else:
        weight = torch.randint(256, shape, dtype=torch.uint8).view(storage)
    groups = rows, stored.num_groups(columns)
    return Linear(
        weight,
        stored,
        scale=random_scales(stored, groups, 1 / columns) if stored.is_quantized else None,
        global_scale=torch.rand(rows) / columns if stored.has_global_scale else None,
        zero=torch.randint(-2, 2, groups).to(dtype) if stored.zero_point else None,
        norm=Norm(torch.rand(columns, dtype=dtype), None, 1e-5) if normed else None,
        activation="silu" if gated else None,
        gated=gated,
    )


def random_scales(stored, shape, largest):
    if stored.scale_dtype == "e8m0":
        return torch.randint(112, 116, shape, dtype=torch.uint8)
    largest = 1 if stored.has_global_scale else largest
    return (torch.rand(shape) * largest).to(getattr(torch, stored.scale_storage))


def layer_linears(config, stored):
    """qkv, attention's output, gate and up, and down. Those with no norm add to the residual."""
    hidden, width = config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    qkv = (heads + 2 * config["num_key_value_heads"]) * head_dim
    return [
        random_linear(stored, qkv, hidden, normed=True),
        random_linear(stored, hidden, heads * head_dim),
        random_linear(stored, 2 * width, hidden, normed=True, gated=True),
        random_linear(stored, hidden, width),
    ]


def bind_cublas(layer):
    return lambda x, residual: x @ layer.weight.T


def bind_humming(layer):
    from humming.layer import HummingLayer

    rows, columns = layer.weight.shape
    config = {"dtype": "int4", "group_size": 128}
    peer = HummingLayer(rows, columns, config, torch_dtype=layer.weight.dtype).cuda()
    peer.load_from_unquantized(layer.weight)
    peer.transform()
    return lambda x, residual: peer(x)


def report(name, linears, bind, token_counts):
    """Copies of the whole layer take turns, as an engine's layers do."""
    copies = [replace(linear, weight=linear.weight.clone()) for linear in linears * LAYERS]
    bound = [(bind(linear), linear) for linear in copies]
    times = []
    for tokens in token_counts:
        calls = []
        for run, linear in bound:
            gemm = linear.gemm
            x = torch.randn(tokens, gemm.columns, dtype=getattr(torch, gemm.dtype))
            calls.append(partial(run, x, None if gemm.normed else x.new_zeros(tokens, gemm.rows)))
            calls[-1]()  # compiles
        times.append(tuning.time_in_graph(calls) * len(linears))
    print(f"| {name} | {' | '.join(f'{time * 1e6:.1f}' for time in times)} |", flush=True)


def print_header(token_counts):
    source = torch.randn(1 << 28)
    copy = partial(torch.empty_like(source).copy_, source)
    rate = 2 * source.nbytes / triton.testing.do_bench(copy, return_mode="median") / 1e9
    print(f"{torch.cuda.get_device_name()} copies at {rate:.2f} TB/s\n")
    print(f"| Tokens | {' | '.join(map(str, token_counts))} |")
    print("|---|" + "--:|" * len(token_counts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument(
        "--tokens", nargs="+", type=int, default=[1, 2, 8, 16, 32, 64, 128, 256, 2048]
    )
    parser.add_argument("--untuned", action="store_true", help="take the default configs")
    options = parser.parse_args()
    torch.set_default_device("cuda")
    print_header(options.tokens)
    for name in options.formats:
        linears = layer_linears(SHAPES[options.model], FORMATS[name])
        tuned = {}
        if not options.untuned:
            layers = [(linear, linear.norm is None) for linear in linears]
            tuned = tuning.tune(layers, getattr(torch, linears[0].gemm.dtype), resources.cores())
        report(name, linears, partial(linear_gpu.bind, tuning=tuned), options.tokens)
    floats = layer_linears(SHAPES[options.model], FORMATS["bf16"])
    report("cuBLAS bf16", floats, bind_cublas, options.tokens)
    if util.find_spec("humming"):
        report("Humming int4", floats, bind_humming, options.tokens)


if __name__ == "__main__":
    main()
