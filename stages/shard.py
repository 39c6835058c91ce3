"""Each rank reads its slices and writes its files."""

from functools import partial
from typing import Any

from shardwright.engines import artifacts
from shardwright.models.layout import rank_layouts
from shardwright.models.parallel import Parallel
from shardwright.models.shards import part_file, rank_parts
from shardwright.pipelines.context import Context
from shardwright.pipelines.graph import Survey
from shardwright.planning import host


def survey(inputs: artifacts.Inputs, memory: int, tp: int, pp: int) -> Survey:
    model = artifacts.model(inputs)
    need = host.streaming(
        artifacts.scheme(inputs),
        tp * pp,
        memory,
        merges=model.adapter is not None,
        dequantizes=bool(model.scheme),
    )
    return Survey(ranks=tp * pp, rank_bytes=need.process_bytes, most_at_once=need.processes)


def run(context: Context, tp: int, pp: int) -> dict[str, Any]:
    from shardwright.engines.sharding import write_part

    source = artifacts.quantized(context.inputs)
    layout = rank_layouts(source.checkpoint.spec, Parallel(tp, pp))[context.rank]
    parts = rank_parts(layout, source.scheme)
    sizes = {part: sum(shard.nbytes for shard in shards) for part, shards in parts.items()}
    merges, dequantizes = bool(source.checkpoint.adapter), bool(source.checkpoint.scheme)
    pace = host.streaming(source.scheme, 1, context.memory, context.threads, merges, dequantizes)
    advance = context.progress(sum(sizes.values()))
    write = partial(write_part, source=source, block_values=pace.block_values, advance=advance)
    largest_first = sorted(parts, key=sizes.__getitem__, reverse=True)
    writers = {part_file(part): partial(write, shards=parts[part]) for part in largest_first}
    context.write_files(writers, pace.threads)
    return {"bytes": sum(sizes.values()), "layers": len(layout.layers)}
