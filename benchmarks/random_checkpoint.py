"""Write a checkpoint of random weights with a real model's shapes.

python benchmarks/random_checkpoint.py llama-2-7b FOLDER --set num_hidden_layers=8
"""

import argparse
import json
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
from shapes import SHAPES

from shardwright.checkpoints import safetensors
from shardwright.formats.floats import from_float32
from shardwright.models.config import Corrections, read_model
from shardwright.models.families import meta
from shardwright.models.families.registry import family_of

POOL = 1 << 24
BLOCK = 1 << 20


def stored_shapes(config, spec):
    """For each part of the model, its tensors' names and shapes as the family stores them."""
    family, parts = family_of(config), {}
    for tensor in spec.tensors():
        origin = family.origin_of(tensor, config, spec)
        shape = (origin.rows.total, *tensor.shape[1:]) if origin.rows else tensor.shape
        if not (spec.tied and tensor.role == "head"):
            name = origin.name(tensor.kind)
            parts.setdefault(tensor.part, {})[name] = shape[::-1] if origin.transposed else shape
    return list(parts.values())


@cache
def pool(dtype, mean):
    return from_float32(np.random.default_rng(0).normal(mean, 0.02, POOL).astype(np.float32), dtype)


def blocks(name, shape, dtype):
    """Normal values, as runs from random places in one pool: drawing each would take minutes."""
    random, size = np.random.default_rng(zlib.crc32(name.encode())), math.prod(shape)
    values = pool(dtype, float(len(shape) == 1 and name.endswith("weight")))
    for start in range(0, size, BLOCK):
        yield values[random.integers(POOL - BLOCK) :][: min(BLOCK, size - start)]


def full_name(name, spec):
    prefix = family_of({"model_type": spec.family}).exported_prefix
    return name if name.startswith("lm_head") else prefix + name


def write_safetensors(path, shapes, spec, sparse):
    streams = [
        safetensors.Stream(name, spec.dtype, shape, blocks(name, shape, spec.dtype))
        for name, shape in shapes.items()
    ]
    if not sparse:
        return safetensors.write(path, streams)
    with path.open("wb") as file:
        file.truncate(
            file.write(safetensors.header_bytes(streams)) + sum(s.nbytes for s in streams)
        )


def write_pickle(path, shapes, spec, sparse):
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode

    dtype = getattr(torch, spec.dtype)
    if sparse:
        with FakeTensorMode():
            state = {name: torch.empty(shape, dtype=dtype) for name, shape in shapes.items()}
        with torch.serialization.skip_data(materialize_fake_tensors=True):
            return torch.save(state, path)
    state = {
        name: np.concatenate(list(blocks(f"{path.name}{name}", shape, spec.dtype)))
        for name, shape in shapes.items()
    }
    torch.save(
        {
            name: torch.from_numpy(state[name]).view(dtype).view(shape)
            for name, shape in shapes.items()
        },
        path,
    )


def write_hugging_face(folder, config, spec, kind, sparse):
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    stem, write = (
        ("model", write_safetensors) if kind == "safetensors" else ("pytorch_model", write_pickle)
    )
    parts = stored_shapes(config, spec)
    files = {
        f"{stem}-{number:05}-of-{len(parts):05}.{kind}": {
            full_name(name, spec): shape for name, shape in part.items()
        }
        for number, part in enumerate(parts, start=1)
    }
    with ThreadPoolExecutor(4 if kind == "safetensors" else 1) as threads:
        list(threads.map(lambda file: write(folder / file, files[file], spec, sparse), files))
    weight_map = {name: file for file, shapes in files.items() for name in shapes}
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
    shapes = {}
    for part in stored_shapes(params | {"model_type": meta.MODEL_TYPE}, spec):
        for name, shape in part.items():
            axis = int(name.endswith(("wo.weight", "w2.weight", "tok_embeddings.weight")))
            shapes[name] = [
                size // count if n == axis and len(shape) == 2 else size
                for n, size in enumerate(shape)
            ]
    for number in range(count):
        write_pickle(folder / f"consolidated.{number:02}.pth", shapes, spec, sparse)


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
