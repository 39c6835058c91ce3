"""A recipe as typed values. The defaults are in conf/, and the JSON Schema is made from these.

A wrong value is refused with its key's description, so each description completes "It is ...".
"""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import platformdirs
from hydra.utils import instantiate
from msgspec import UNSET, Meta, UnsetType, field

from shardwright.pipelines import graph
from shardwright.pipelines.launchers import Launcher
from shardwright.system import hardware

PATH_KEYS = (
    "model.source",
    "model.adapter",
    "quantize.calibration",
    "validate.text",
    "launcher.hostfile",
    "store",
    "output",
)
"""The keys whose values may be paths."""

_SIZE = r"^\d+(\.\d+)? *([kKmMgGtT]i?)?[bB]?$"


def _about(description: str) -> Meta:
    return Meta(description=description)


def _text(description: str) -> Meta:
    return Meta(min_length=1, description=description)


def _count(least: int, most: int, meaning: str) -> Meta:
    return Meta(ge=least, le=most, description=f"a whole number from {least} to {most}: {meaning}")


def _timeout(until: str) -> Meta:
    description = f"seconds from 1 to 1000000 {until}, or null for no limit"
    return Meta(ge=1, le=1_000_000, description=description)


ImportPath = Annotated[
    str, Meta(pattern=r"^\w+(\.\w+)+$", description="a function or class, as package.module.name")
]
StageName = Annotated[
    str, Meta(pattern=r"^[A-Za-z][\w-]*$", description="a stage name, of letters, digits, _ and -")
]
Tokens = Annotated[int, _count(1, 1 << 24, "a length in tokens")]


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    def as_dict(self) -> dict[str, Any]:
        """The keys and values as a recipe's file would hold them."""
        return msgspec.json.decode(msgspec.json.encode(self), type=dict[str, Any])


class ModelSection(Section, frozen=True):
    """The checkpoint, and corrections to its config."""

    source: Annotated[str, _text("a Hub id or a folder")] | None
    revision: Annotated[str, _text("a branch, a tag or a commit, in quotes if all digits")] | None
    adapter: Annotated[str, _text("a PEFT adapter to merge: a Hub id or a folder")] | None
    dtype: Annotated[
        Literal["auto", "float32", "float16", "bfloat16"], _about("the type of the float weights")
    ]
    rope_theta: Annotated[float, Meta(gt=1, description="a number above 1: RoPE's base")] | None
    rope_scaling: (
        Annotated[dict[str, Any], _about("a mapping such as {rope_type: dynamic, factor: 4}")]
        | None
    )
    vocab_size: Annotated[int, _count(1, 1 << 24, "the tokens in the vocabulary")] | None
    overrides: Annotated[
        dict[str, Any], _about("a mapping of values that replace the config's, or inferred ones")
    ]
    config: Annotated[dict[str, Any], _about("a mapping with the keys of a config.json")] | None


class QuantizeSection(Section, frozen=True):
    """How the weights are quantized."""

    method: Annotated[
        Literal[
            "none",
            "int8",
            "int4",
            "fp8",
            "gptq",
            "awq",
            "smoothquant",
            "fp8-block",
            "nvfp4",
            "mxfp4",
        ],
        _about("the quantization method"),
    ]
    group_size: Annotated[int, _count(2, 65536, "the columns that share a scale")] | None
    ignore: Annotated[list[str], _about('a list of patterns, such as ["*.down"]')]
    head: Annotated[bool, _about("true or false: whether the head is quantized")]
    calibration: Annotated[str, _text("the path of a text, JSON Lines or Parquet file")] | None
    column: Annotated[str, _about("the name of a field of the calibration data")] | None
    window: Annotated[int, _count(2, 131072, "the tokens of a calibration window")] | None
    windows: Annotated[int, _count(1, 16384, "the calibration windows")] | None


class ParallelSection(Section, frozen=True):
    """How the engine is laid out over ranks."""

    tp: Annotated[int, _count(1, 1024, "the tensor-parallel size")]
    pp: Annotated[int, _count(1, 1024, "the pipeline-parallel size")]
    dp: Annotated[int, _count(1, 1024, "the data-parallel size")]


class BackendSection(Section, frozen=True):
    """What runs the dense blocks."""

    name: Annotated[Literal["torch", "tensorrt"], _about("the name of a backend")]


class GpuSection(Section, frozen=True):
    """The card to plan and build for."""

    name: Annotated[str, _about("the name of a card, or local for this machine's")]
    memory_mib: Annotated[int, _count(1, 1 << 24, "the card's memory in MiB")] | None = None
    capability: Annotated[tuple[int, int], _about("a compute capability such as [8, 6]")] | None = (
        None
    )
    bandwidth_gbps: Annotated[float, Meta(gt=0, description="a number of GB/s")] | None = None

    def __post_init__(self) -> None:
        if self.name != "local" and None in (self.memory_mib, self.capability, self.bandwidth_gbps):
            raise ValueError("A named card needs memory_mib, capability and bandwidth_gbps")


class LimitsSection(Section, frozen=True):
    """The engine's default limits."""

    max_batch_size: Annotated[int, _count(1, 16384, "the requests that run at once")]
    max_seq_len: Annotated[int, _count(2, 1 << 24, "the tokens of prompt and answer")] | None
    max_batch_tokens: Annotated[int, _count(1, 1 << 20, "the tokens of one step")]
    kv_dtype: Annotated[Literal["auto", "int8", "fp8"], _about("the type of the KV cache")]


class MemorySection(Section, frozen=True):
    """The memory that a build and its engine may use."""

    host: (
        Annotated[str, Meta(pattern=_SIZE, description="a size such as 2GB or 1500MB")]
        | Annotated[int, Meta(ge=1)]
        | None
    )
    gpu_fraction: Annotated[
        float, Meta(gt=0, le=1, description="a share above 0 and up to 1 of a GPU's free memory")
    ]


class ValidateSection(Section, frozen=True):
    """How the engine is compared with its reference."""

    text: Annotated[str, _text("the path of a text, JSON Lines or Parquet file")] | None
    column: Annotated[str, _about("the name of a field of the validation data")] | None
    window: Annotated[int, _count(2, 131072, "the tokens of a window")]
    windows: Annotated[int, _count(1, 4096, "the most windows that are scored")]
    max_length: Annotated[int, _count(64, 1 << 24, "the tokens of the longest probe")]
    max_kl: Annotated[float, Meta(ge=0, description="a number from 0 up: a limit on KL")] | None


class BenchmarkSection(Section, frozen=True):
    """The cases that are timed."""

    batch_sizes: (
        Annotated[
            list[Annotated[int, _count(1, 65536, "a batch size")]], _about("a list such as [1, 16]")
        ]
        | None
    )
    lengths: (
        Annotated[
            list[Annotated[tuple[Tokens, Tokens], _about("an [input, output] pair")]],
            _about("a list of [input, output] pairs"),
        ]
        | None
    )


class LauncherSection(Section, frozen=True):
    """How the ranks of a stage are started. Each launcher takes some of these keys."""

    target: ImportPath = field(name="_target_")
    workers: Annotated[int, _count(1, 4096, "the most ranks at once")] | UnsetType | None = UNSET
    hostfile: (
        Annotated[str, _text("the path of a file with a host on each line")] | UnsetType | None
    ) = UNSET
    options: (
        Annotated[list[str | int | float], _about("a list of words, such as [-iface, eth1]")]
        | UnsetType
    ) = UNSET
    idle_timeout: Annotated[float, _timeout("without progress")] | UnsetType | None = UNSET
    stage_timeout: Annotated[float, _timeout("for a stage")] | UnsetType | None = UNSET

    def create(self) -> Launcher:
        launcher: Launcher = instantiate(self.as_dict())
        return launcher


class StageSection(Section, frozen=True):
    """One stage of the pipeline."""

    target: ImportPath = field(name="_target_")
    needs: Annotated[list[str], _about("a list of stage names, such as [convert, shard]")] = []
    settings: Annotated[dict[str, Any], _about("a mapping of arguments for the stage")] = {}
    files: Annotated[list[str | None], _about("a list of paths")] = []
    ranks: Annotated[int, _count(1, 4096, "the ranks that the stage runs for")] | None = None
    version: Annotated[int, _count(1, 1_000_000, "the version of its code")] | None = None
    survey: ImportPath | None = None


class PipelineSection(Section, frozen=True):
    """The stages of a run."""

    stages: Annotated[
        dict[StageName, StageSection | None], _text("a mapping of one or more stages, by name")
    ]


class Recipe(Section, frozen=True):
    """A Shardwright config, as Hydra composes it."""

    model: ModelSection
    quantize: QuantizeSection
    parallel: ParallelSection
    backend: BackendSection
    device: Annotated[Literal["auto", "cpu", "cuda"], _about("where the model runs")]
    gpu: GpuSection
    limits: LimitsSection
    memory: MemorySection
    validate: ValidateSection
    benchmark: BenchmarkSection
    launcher: LauncherSection
    pipeline: PipelineSection
    until: Annotated[str, _text("the name of the last stage to run")] | None
    force: Annotated[list[str] | str, _about("a stage, a list such as [shard, build], or all")]
    store: Annotated[str, _text("a folder: the cache of artifacts")] | None
    output: Annotated[str, _text("a folder: where the engine or the export appears")] | None

    @property
    def store_path(self) -> Path:
        return Path(self.store or platformdirs.user_cache_dir("shardwright")).absolute()

    def chosen_stages(self) -> dict[str, graph.Stage]:
        """The stages to run, each after those that it needs."""
        stages = self._all_stages()
        return graph.up_to(self.until, stages) if self.until else stages

    def forced_stages(self) -> set[str]:
        stages = self._all_stages()
        if self.force == "all":
            return set(stages)
        names = [self.force] if isinstance(self.force, str) else self.force
        for name in names:
            graph.require_stage(name, stages, "force")
        return set(names)

    def target_gpu(self) -> hardware.Gpu | None:
        """The card that the engine is for, or None for a CPU."""
        return hardware.target_gpu(self.gpu.as_dict(), self.device)

    def target_gpu_is_here(self) -> bool:
        return hardware.is_here(self.gpu.as_dict(), self.device)

    def _all_stages(self) -> dict[str, graph.Stage]:
        # Not as_dict: JSON would turn a setting of .inf into null.
        return graph.parse_stages(msgspec.to_builtins(self.pipeline.stages))


if __name__ == "__main__":
    print(msgspec.json.format(msgspec.json.encode(msgspec.json.schema(Recipe))).decode())
