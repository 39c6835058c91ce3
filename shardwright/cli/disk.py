"""Whether a plan fits on the file systems of the store, the Hub's cache and the output."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from shardwright.cli.outputs import Output, hub_cache
from shardwright.engines import publishing
from shardwright.pipelines.store import Artifact
from shardwright.system import resources
from shardwright.system.resources import format_size


@dataclass(frozen=True)
class _Need:
    folder: Path
    size: int
    remedy: str


def shortages(
    stage_bytes: Mapping[str, int],
    store: Path,
    output: Output | None,
    done: Mapping[str, Artifact],
    staged_bytes: int,
) -> Iterator[str]:
    """A sentence for each file system that is too small. Earlier attempts wrote `staged_bytes`."""
    download = stage_bytes.get("download", 0)
    in_store = max(0, sum(stage_bytes.values()) - download - staged_bytes)
    needs = [
        _Need(store, in_store, "move the store to a larger disk"),
        _Need(hub_cache(), download, "move the Hub's cache and set HF_HOME"),
    ]
    if output:
        copied = _output_bytes(stage_bytes, store, output, done)
        needs.append(_Need(output.path, copied, "choose another `output`"))
    totals = Counter[int]()
    for need in needs:
        totals[resources.file_system(need.folder)] += need.size
    for need in filter(lambda need: need.size, needs):
        total = totals.pop(resources.file_system(need.folder), 0)
        if total > (free := resources.free_disk(need.folder)):
            yield (
                f"The build needs {format_size(total)} of disk, and {need.folder} has "
                f"{format_size(free)} free. Free some space, or {need.remedy}."
            )


def _output_bytes(
    stage_bytes: Mapping[str, int], store: Path, output: Output, done: Mapping[str, Artifact]
) -> int:
    """The tokenizer is always copied. The weights are, unless they can be linked."""
    size = stage_bytes.get("convert", 0)
    if weights := done.get(output.weights_stage):
        origins = {name: weights.path / name for name in weights.manifest.files}
        size += publishing.bytes_to_copy(weights.manifest.files, origins, output.path)
    elif resources.file_system(output.path) != resources.file_system(store):
        size += stage_bytes.get(output.weights_stage, 0)
    return size
