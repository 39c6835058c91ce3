"""Find the scales of every matrix. The values are rounded later, as each rank writes its slice."""

import math
from functools import partial
from itertools import groupby
from typing import Any

from shardwright import artifacts
from shardwright.models.shards import part_file
from shardwright.models.tensors import model_tensors
from shardwright.pipelines.context import Context
from shardwright.pipelines.system.files import write_json
from shardwright.planning import host
from shardwright.quantization.scheme import Method, choose_scheme


def run(context: Context, method: Method, group_size: int | None) -> dict[str, Any]:
    spec = artifacts.model(context.inputs).spec
    scheme = choose_scheme(spec, method, group_size)
    write_json(context.output / artifacts.SCHEME, scheme)
    matrices = list(filter(scheme.applies_to, model_tensors(spec)))
    if not matrices:
        return vars(scheme)
    from shardwright.quantization.scales import write_scales

    advance = context.progress(sum(math.prod(tensor.shape(spec)) for tensor in matrices))
    pace = host.streaming(scheme, 1, context.memory, context.threads)
    write = partial(
        write_scales,
        checkpoint=artifacts.checkpoint(context.inputs),
        scheme=scheme,
        block_values=pace.block_values,
        advance=advance,
    )
    writers = {
        part_file(part): partial(write, matrices=list(members))
        for part, members in groupby(matrices, lambda tensor: tensor.part)
    }
    results = context.write_files(writers, pace.threads)
    errors = {name: error for result in results.values() for name, error in result.items()}
    return {**vars(scheme), "worst_relative_error": max(errors.values()), "relative_errors": errors}
