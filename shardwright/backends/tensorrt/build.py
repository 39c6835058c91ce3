"""Writing a rank's plans. The builder sees no weight, and no block twice."""

from collections import deque
from pathlib import Path

from shardwright.backends.tensorrt import graph, signature, workspace
from shardwright.backends.tensorrt.compiler import Compiler, Graph
from shardwright.engines.manifest import Manifest
from shardwright.system.progress import Progress


def build_plans(
    manifest: Manifest, rank: int, folder: Path, store: Path, progress: Progress
) -> int:
    """Write each distinct block's graph and plan. Returns how many there are."""
    layout, dtype = manifest.layouts[rank], manifest.spec.dtype
    blocks = deque(signature.distinct_blocks(layout, manifest.scheme).items())
    blocks.rotate(rank)  # ranks that share blocks then do not all wait for the same one
    compiler, advance = Compiler(manifest.target, manifest.limits, store), progress(len(blocks))
    (plans := folder / signature.PLANS).mkdir(exist_ok=True)
    for name, block in blocks:
        onnx = graph.export(block, dtype).SerializeToString()
        room = workspace.block_bytes(block, dtype, manifest.limits.max_batch_tokens)
        (plans / f"{name}.onnx").write_bytes(onnx)
        (plans / f"{name}.plan").write_bytes(compiler.plan(Graph(name, onnx, room), advance))
    return len(blocks)
