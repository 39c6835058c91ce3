"""An engine's folder: where its files are, and opening it after checking them."""

from pathlib import Path

from shardwright.engines.manifest import Manifest
from shardwright.models.config import MAX_HEAD_DIM
from shardwright.system import files
from shardwright.system.errors import ShardwrightError

MANIFEST = "engine.json"
TOKENIZER = "tokenizer"


def rank_folder(engine: Path, rank: int) -> Path:
    return engine / f"rank-{rank}"


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        raise ShardwrightError(
            f"{folder} is not an engine: it has no {MANIFEST}. Build one with `output={folder}`."
        )
    try:
        return files.read_manifest(folder / MANIFEST, Manifest)
    except ShardwrightError as error:
        raise ShardwrightError(f"{error} Delete the engine's folder and build it again.") from None


def open_manifest(folder: Path) -> Manifest:
    """The manifest of an engine whose files are all as they were built."""
    manifest = read_manifest(folder)
    if name := files.outside(manifest.files):
        raise ShardwrightError(f"{folder / MANIFEST} points outside its folder ({name}).")
    if part := _senseless(manifest):
        raise ShardwrightError(
            f"{folder / MANIFEST} is damaged in `{part}`. Build the engine again."
        )
    if name := files.damaged(folder, manifest.files):
        raise ShardwrightError(f"{folder / name} is missing or damaged. Build the engine again.")
    return manifest


def _senseless(manifest: Manifest) -> str | None:
    """What cannot be right in a manifest. One that has a checksum never gets this far wrong."""
    spec, parallel, limits = manifest.spec, manifest.parallel, manifest.limits
    sizes = (limits.max_batch_size, limits.max_seq_len, limits.max_batch_tokens)
    folders = {name.partition("/")[0] for name in manifest.files if name.startswith("rank-")}
    sound = {
        "parallel": all(0 < size <= 1024 for size in (parallel.tp, parallel.pp, parallel.dp)),
        "files": len(folders) == parallel.ranks,
        "limits": all(0 < size <= 1 << 24 for size in sizes) and 0 < manifest.gpu_fraction <= 1,
        "spec": spec.heads % spec.kv_heads == 0
        and {len(spec.windows), len(spec.score_scales)} <= {0, spec.layers},
        "rope": spec.rope is None
        or (
            0 <= spec.rope.dim <= spec.head_dim <= MAX_HEAD_DIM
            and spec.rope.rope_theta > 1
            and 0 < spec.rope.original_max_position_embeddings <= 1 << 24
        ),
    }
    return next((part for part, holds in sound.items() if not holds), None)
