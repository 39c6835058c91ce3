"""An engine's folder: its manifest, and how it is put together and checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from shardwright.checkpoints.tokenizer_files import TokenizerSpec
from shardwright.kernels.operands import PAGE
from shardwright.models.config import MAX_HEAD_DIM
from shardwright.models.layout import Parallel
from shardwright.models.spec import ModelSpec
from shardwright.pipelines.system import files
from shardwright.pipelines.system.errors import ShardwrightError
from shardwright.pipelines.system.files import FileRecord
from shardwright.quantization.scheme import Scheme

MANIFEST = "engine.json"
TOKENIZER = "tokenizer"

_DEFAULT_LENGTH = 8192


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_seq_len: int
    max_batch_tokens: int
    kv_dtype: Literal["auto", "int8", "fp8"] = "auto"

    @property
    def sequence_pages(self) -> int:
        return math.ceil(self.max_seq_len / PAGE)

    def cache_dtype(self, spec: ModelSpec) -> str:
        return {"auto": spec.dtype, "int8": "int8", "fp8": "float8_e4m3fn"}[self.kv_dtype]


def settle_limits(spec: ModelSpec, asked: Mapping[str, Any]) -> Limits:
    """The limits of a recipe, with the length chosen if it was left open."""
    length = asked["max_seq_len"] or min(spec.context, _DEFAULT_LENGTH)
    if spec.learned_positions and length > spec.context:
        raise ShardwrightError(
            f"limits.max_seq_len={length} is past the {spec.context} positions that this model has."
        )
    tokens = max(asked["max_batch_tokens"], asked["max_batch_size"])
    return Limits(**{**asked, "max_seq_len": length, "max_batch_tokens": tokens})


@dataclass(frozen=True)
class Target:
    """What the build stage compiled for."""

    backend: Literal["torch", "tensorrt"]
    device: Literal["auto", "cpu", "cuda"] = "auto"
    library: str | None = None
    version: str | None = None
    capability: tuple[int, int] | None = None


@dataclass(frozen=True)
class Blueprint:
    """What decides an engine's shapes and memory. It is known before any weight is read."""

    spec: ModelSpec
    scheme: Scheme
    parallel: Parallel
    limits: Limits
    gpu_fraction: float


@dataclass(frozen=True)
class Manifest(Blueprint):
    format: Literal[1]
    source: str
    revision: str
    target: Target
    tokenizer: TokenizerSpec
    validation: dict[str, Any] | None = None
    """The metrics of the validate stage. None if the engine was published without it."""
    files: dict[str, FileRecord] = field(default_factory=dict)


@dataclass(frozen=True)
class Contents:
    """An engine whose files are still where the stages left them."""

    manifest: Manifest
    origins: dict[str, Path]

    def write(self, folder: Path) -> Path:
        records = {
            name: files.link_or_copy(self.origins[name], folder / name, record)
            for name, record in self.manifest.files.items()
        }
        files.write_manifest(folder / MANIFEST, replace(self.manifest, files=records))
        return folder

    def is_at(self, output: Path) -> bool:
        try:
            return _identity(open_manifest(output)) == _identity(self.manifest)
        except ShardwrightError:
            return False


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


def _identity(manifest: Manifest) -> str:
    digests = {name: record.digest for name, record in manifest.files.items()}
    return files.value_digest([replace(manifest, files={}), digests])
