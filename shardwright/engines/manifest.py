"""The manifest of an engine: what `engine.json` says about it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from shardwright.kernels.operands import PAGE
from shardwright.models.layout import RankLayout, rank_layouts
from shardwright.models.parallel import Parallel
from shardwright.models.scheme import Scheme
from shardwright.models.spec import ModelSpec
from shardwright.system.errors import ShardwrightError
from shardwright.system.files import FileRecord
from shardwright.tokenization.spec import TokenizerSpec

Device = Literal["auto", "cpu", "cuda"]

_DEFAULT_LENGTH = 8192


@dataclass(frozen=True)
class Limits:
    """The defaults that an engine is loaded with."""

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
    device: Device = "auto"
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
    target: Target

    @property
    def layouts(self) -> list[RankLayout]:
        """Of one replica's ranks."""
        return rank_layouts(self.spec, self.parallel)


@dataclass(frozen=True)
class Manifest(Blueprint):
    format: Literal[2]
    source: str
    revision: str
    tokenizer: TokenizerSpec
    adapter: str | None = None
    """NAME@REVISION of the adapter that is merged into the weights."""
    validation: dict[str, Any] | None = None
    """The metrics of the validate stage. None if the engine was published without it."""
    files: dict[str, FileRecord] = field(default_factory=dict)
