"""Write a checkpoint of random weights with a real model's shapes.

python benchmarks/random_checkpoint.py llama-2-7b FOLDER --set num_hidden_layers=8

A config whose `quantization_config` names block FP8 or MXFP4 is written in that format, as
published. `--set quantization_config=null` gives floats.
"""

import argparse
import json
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from shapes import SHAPES

from shardwright.checkpoints import safetensors
from shardwright.formats.floats import from_float32, to_fp8
from shardwright.models.config import Corrections, read_model
from shardwright.models.families import meta
from shardwright.models.families.registry import family_of

POOL = 1 << 24
BLOCK = 1 << 20
DEVIATION = 0.02


class Stored(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    mean: float = 0.0
    deviation: float = DEVIATION


def stored_tensors(config, spec):
    """For each part of the model, its tensors by name, as the family publishes them."""
    family, parts = family_of(config), {}
    method = (config.get("quantization_config") or {}).get("quant_method")
    for tensor in spec.tensors():
        if spec.tied and tensor.role == "head":
            continue
        origin, part = family.origin_of(tensor, config, spec), parts.setdefault(tensor.part, {})
        shape = (origin.rows.total, *tensor.shape[1:]) if origin.rows else tensor.member_shape
        for expert in range(1 if origin.stacked else tensor.experts or 1):
            name = origin.of_expert(expert).name(tensor.kind)
            if method == "fp8" and (tensor.is_layer_matrix or tensor.module == "kv_b"):
                part |= in_block_fp8(name, shape)
            elif method == "mxfp4" and tensor.is_layer_matrix and origin.stacked:
                part |= in_mxfp4(name, (tensor.experts, *shape))
            else:
                part[name] = in_floats(tensor, origin, shape, spec)
    return list(parts.values())


def in_floats(tensor, origin, shape, spec):
    if origin.transposed:
        shape = shape[::-1]
    if origin.stacked:
        shape = (tensor.experts, *shape)
    if origin.depthwise:
        shape = (shape[0], 1, shape[1])
    if tensor.module == "tokens" and any(layer.experts for layer in spec.layers):
        # Random layers push all tokens' states the same way, and so to the same few experts.
        # An embedding that outweighs them keeps the tokens apart.
        return Stored(spec.dtype, shape, deviation=32.0)
    is_factor = tensor.role == "norm" or tensor.module in ("output_scale", "expert_scale")
    return Stored(spec.dtype, shape, mean=1.0 if is_factor and tensor.kind == "weight" else 0.0)


def in_block_fp8(name, shape):
    grid = tuple(math.ceil(size / 128) for size in shape)
    return {
        name: Stored("float8_e4m3fn", shape, deviation=64.0),
        f"{name}_scale_inv": Stored("float32", grid, mean=DEVIATION / 64, deviation=0.0),
    }


def in_mxfp4(name, shape):
    """Uniform codes have a deviation of 2.9, which a scale of 2 ** -7 brings near DEVIATION."""
    groups = (*shape[:-1], shape[-1] // 32)
    return {
        f"{name}_blocks": Stored("uint8", (*groups, 16), deviation=1e4),
        f"{name}_scales": Stored("uint8", groups, mean=127 - 7, deviation=0.0),
    }


@cache
def pool(dtype, mean, deviation):
    values = np.random.default_rng(0).standard_normal(POOL, np.float32) * deviation + mean
    if dtype == "uint8":  # a wide distribution wraps round to a uniform one
        return values.astype(np.int32).astype(np.uint8)
    return (
        to_fp8(values.clip(-448, 448)) if dtype == "float8_e4m3fn" else from_float32(values, dtype)
    )


def blocks(name, stored):
    """Runs from random places in one pool: drawing each value would take minutes."""
    random, size = np.random.default_rng(zlib.crc32(name.encode())), math.prod(stored.shape)
    values = pool(stored.dtype, stored.mean, stored.deviation)
    for start in range(0, size, BLOCK):
        yield values[random.integers(POOL - BLOCK) :][: min(BLOCK, size - start)]


def full_name(name, spec):
    prefix = family_of({"model_type": spec.family}).exported_prefix
    return name if name.startswith("lm_head") else prefix + name


def write_safetensors(path, tensors, spec, sparse):
    streams = [
        safetensors.Stream(name, stored.dtype, stored.shape, blocks(name, stored))
        for name, stored in tensors.items()
    ]
    if not sparse:
        return safetensors.write(path, streams)
    with path.open("wb") as file:
        file.truncate(
            file.write(safetensors.header_bytes(streams)) + sum(s.nbytes for s in streams)
        )


def write_pickle(path, tensors, spec, sparse):
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode

    dtype = getattr(torch, spec.dtype)
    if sparse:
        with FakeTensorMode():
            state = {name: torch.empty(one.shape, dtype=dtype) for name, one in tensors.items()}
        with torch.serialization.skip_data(materialize_fake_tensors=True):
            return torch.save(state, path)
    state = {}
    for name, stored in tensors.items():
        values = np.concatenate(list(blocks(f"{path.name}{name}", stored)))
        state[name] = torch.from_numpy(values).view(dtype).view(stored.shape)
    torch.save(state, path)


def write_hugging_face(folder, config, spec, kind, sparse):
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    stem, write = (
        ("model", write_safetensors) if kind == "safetensors" else ("pytorch_model", write_pickle)
    )
    parts = stored_tensors(config, spec)
    files = {
        f"{stem}-{number:05}-of-{len(parts):05}.{kind}": {
            full_name(name, spec): stored for name, stored in part.items()
        }
        for number, part in enumerate(parts, start=1)
    }
    with ThreadPoolExecutor(4 if kind == "safetensors" else 1) as threads:
        list(threads.map(lambda file: write(folder / file, files[file], spec, sparse), files))
    weight_map = {name: file for file, tensors in files.items() for name in tensors}
    (folder / f"{stem}.{kind}.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )


def write_meta(folder, spec, count, sparse):
    attention, mlp = spec.layers[0].mixer, spec.layers[0].feed_forward
    params = {
        "dim": spec.hidden,
        "n_layers": len(spec.layers),
        "n_heads": attention.heads,
        "n_kv_heads": attention.kv_heads,
    }
    params |= {
        "vocab_size": spec.vocab,
        "norm_eps": spec.final_norm.eps,
        "rope_theta": spec.rope.rope_theta,
    }
    params |= {"multiple_of": 256, "ffn_dim_multiplier": mlp.width / (8 * spec.hidden // 3)}
    (folder / "params.json").write_text(json.dumps(params))
    tensors = {}
    for part in stored_tensors(params | {"model_type": meta.MODEL_TYPE}, spec):
        for name, stored in part.items():
            axis = int(name.endswith(("wo.weight", "w2.weight", "tok_embeddings.weight")))
            shape = list(stored.shape)
            if len(shape) == 2:
                shape[axis] //= count
            tensors[name] = stored._replace(shape=tuple(shape))
    for number in range(count):
        write_pickle(folder / f"consolidated.{number:02}.pth", tensors, spec, sparse)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a config.json, or one of {', '.join(SHAPES)}")
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=JSON", help="change a config key"
    )
    parser.add_argument("--format", choices=("safetensors", "bin", "meta"), default="safetensors")
    parser.add_argument("--files", type=int, default=4, help="how many files Meta's format gets")
    parser.add_argument(
        "--sparse", action="store_true", help="zeros that take no disk, for memory figures only"
    )
    options = parser.parse_args()
    config = SHAPES.get(options.model) or json.loads(Path(options.model).read_text())
    config |= {
        key: json.loads(value) for key, value in (pair.split("=", 1) for pair in options.set)
    }
    model = read_model(config, Corrections())
    spec, config = model.spec, model.config
    options.folder.mkdir(parents=True)
    if options.format == "meta":
        write_meta(options.folder, spec, options.files, options.sparse)
    else:
        write_hugging_face(options.folder, config, spec, options.format, options.sparse)


if __name__ == "__main__":
    main()
