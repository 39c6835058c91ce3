"""Write a Hugging Face checkpoint, in compressed-tensors format if it is quantized."""

from functools import partial
from typing import Any

from shardwright.engines import artifacts
from shardwright.exporting import layout, limits
from shardwright.exporting.writing import write_part
from shardwright.models.families.registry import CONFIG
from shardwright.pipelines.context import Context
from shardwright.planning import host
from shardwright.system.files import write_json
from shardwright.tokenization import exported


def run(context: Context) -> dict[str, Any]:
    source = artifacts.quantized(context.inputs)
    limits.check(source.checkpoint.spec, source.scheme)  # the tensors may differ from the config
    parts = list(layout.entries(source.checkpoint, source.scheme).values())
    size = sum(shard.nbytes for part in parts for entry in part for shard in entry.shards)
    merges, dequantizes = bool(source.checkpoint.adapter), bool(source.checkpoint.scheme)
    pace = host.streaming(source.scheme, 1, context.memory, context.threads, merges, dequantizes)
    advance = context.progress(size)
    write = partial(write_part, source=source, block_values=pace.block_values, advance=advance)
    writers = {
        f"model-{number:05}-of-{len(parts):05}.safetensors": partial(write, entries=part)
        for number, part in enumerate(parts, start=1)
    }
    written = context.write_files(writers, pace.threads)
    weight_map = {name: file for file, names in written.items() for name in names}
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    write_json(context.output / "model.safetensors.index.json", index)
    tokenizer = artifacts.model(context.inputs).tokenizer
    config = exported.model_config(layout.config(source.checkpoint, source.scheme), tokenizer)
    write_json(context.output / CONFIG, config)
    copies = context.inputs["convert"].path / exported.EXPORT_TOKENIZER
    exported.write_files(copies, context.output, config, tokenizer)
    return {"bytes": size, "notes": layout.notes(source.checkpoint, source.scheme)}
