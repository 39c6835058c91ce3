"""Compiling a rank's blocks to plans. The builder sees no weight, and no layer twice."""

from functools import cache
from pathlib import Path
from typing import Any

from shardwright.backends.tensorrt import graph, library, signature
from shardwright.engines import Manifest, Target
from shardwright.models.blocks import Block, head_block, layer_blocks
from shardwright.models.layout import rank_layouts
from shardwright.models.shards import Shard, rank_parts
from shardwright.models.tensors import EMBEDDING, HEAD, layer_part
from shardwright.pipelines.system.errors import ShardwrightError
from shardwright.pipelines.system.progress import Progress


def build_plans(
    manifest: Manifest,
    rank: int,
    folder: Path,
    progress: Progress,
) -> int:
    """Write each distinct block's graph and plan. Returns how many there are."""
    layout = rank_layouts(manifest.spec, manifest.parallel)[rank]
    parts = rank_parts(layout, manifest.scheme)
    blocks: list[Block[Shard]] = []
    named = {part: {shard.name: shard for shard in shards} for part, shards in parts.items()}
    for layer in layout.layers:
        blocks += layer_blocks(layout, manifest.scheme, named[layer_part(layer)])
    if layout.last:
        blocks.append(
            head_block(manifest.spec, manifest.scheme, named[HEAD], named.get(EMBEDDING, {}))
        )
    distinct = {signature.stem(folder, block): block for block in blocks}
    limits, advance = manifest.limits, progress(len(distinct))
    (folder / signature.PLANS).mkdir(exist_ok=True)
    for stem, block in distinct.items():
        onnx = graph.export(block, manifest.spec.dtype).SerializeToString()
        stem.with_suffix(".onnx").write_bytes(onnx)
        plan = _compile(onnx, manifest.target, limits.max_batch_size, limits.max_batch_tokens)
        stem.with_suffix(".plan").write_bytes(plan)
        advance(1)
    return len(distinct)


@cache
def _compile(onnx: bytes, target: Target, decode_tokens: int, prefill_tokens: int) -> bytes:
    trt = library.load(target)
    logger = _logger(trt)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
    if not parser.parse(onnx):
        raise ShardwrightError(f"TensorRT refused a block: {parser.get_error(0).desc()}")
    if target.library == "tensorrt_rtx" and target.capability:
        config.num_compute_capabilities = 1
        config.set_compute_capability(
            getattr(trt.ComputeCapability, "SM{}{}".format(*target.capability)), 0
        )
    for usual, most in ((1, decode_tokens), (prefill_tokens, prefill_tokens)):
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            if tensor.shape[0] == -1:
                profile.set_shape(
                    tensor.name, *((tokens, tensor.shape[1]) for tokens in (1, usual, most))
                )
        config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise ShardwrightError("TensorRT could not build a block. Its messages are in the log.")
    return bytes(plan)


@cache
def _logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, so there is only one."""
    return trt.Logger(trt.Logger.INFO)
