"""What a `quantization_config` promises: which modules are quantized, and to which formats."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from fnmatch import translate
from itertools import combinations
from typing import Annotated, Any, NoReturn

from msgspec import Meta

from shardwright.checkpoints.names import bare_name
from shardwright.formats import weights
from shardwright.formats.dtypes import Dtype
from shardwright.formats.weights import WeightFormat
from shardwright.models.families.keys import Config, read_config
from shardwright.system.errors import ShardwrightError

_COMPRESSED_KEYS = {"config_groups", "sparsity_config"}
_COMPRESSED_LAYOUTS = (
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive")),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
)
_PREFIXES = ("", "model.", "transformer.", "model.language_model.", "language_model.model.")
_Size = Annotated[int, Meta(ge=1, le=1 << 20)]


class Modules:
    """A list of modules, in any tool's spelling: names or parts of them, globs, and `re:REGEX`."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._names, self._globs, self._regexes = set(), [], []
        for pattern in patterns:
            try:
                if pattern.startswith("re:"):
                    self._regexes.append(re.compile(pattern.removeprefix("re:")))
                elif "*" in pattern:
                    self._globs.append(re.compile(translate(bare_name(pattern))))
                else:
                    self._names.add(bare_name(pattern))
            except re.error as error:
                raise ShardwrightError(
                    f"The model's quantization_config is not valid: {pattern} ({error})."
                ) from None

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        spans = {".".join(parts[a:b]) for a, b in combinations(range(len(parts) + 1), 2)}
        parents = [".".join(parts[: n + 1]) for n in range(len(parts))]
        return (
            not self._names.isdisjoint(spans)
            or any(glob.match(parent) for glob in self._globs for parent in parents)
            or any(regex.match(prefix + module) for regex in self._regexes for prefix in _PREFIXES)
        )


@dataclass(frozen=True)
class Description:
    default: WeightFormat | None = None
    """Of the linear layers that no list names."""
    targets: Sequence[tuple[Modules, WeightFormat | None]] = ()
    ignored: Modules = field(default_factory=lambda: Modules(()))
    head: bool = False
    """The default also holds for the head."""
    only_experts: bool = False
    layout: str | None = None
    """How `qweight` is packed: gemm, gptq or gptq_v2."""
    drops_activations: bool = False
    """It quantizes activations in a way that the engine does not, which keeps them in float."""

    @property
    def formats(self) -> list[WeightFormat]:
        named = (self.default, *(format for _, format in self.targets))
        return [format for format in dict.fromkeys(named) if format]

    def format_of(self, module: str) -> WeightFormat | None:
        if module in self.ignored:
            return None
        found = (format for modules, format in self.targets if module in modules)
        return next(found, self.default if self.head or module != "lm_head" else None)


@dataclass(frozen=True)
class _Keys:
    quant_method: str = "unnamed"
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None
    # GPTQ and AWQ
    bits: int = 4
    group_size: int = -1
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    lm_head: bool = False
    dynamic: dict[str, dict[str, Any]] | None = None
    rotation: Any = None
    checkpoint_format: str = "gptq"
    version: str = "gemm"
    # FP8
    fmt: str = "e4m3"
    weight_block_size: tuple[_Size, _Size] | None = None
    # ModelOpt
    quant_algo: str | None = None
    quantized_layers: dict[str, dict[str, Any]] | None = None
    # compressed-tensors
    format: str = "dense"
    config_groups: dict[str, dict[str, Any]] | None = None
    kv_cache_scheme: Any = None
    transform_config: Any = None
    sparsity_config: dict[str, Any] | None = None


@dataclass(frozen=True)
class _Group:
    targets: list[str] = field(default_factory=lambda: ["Linear"])
    weights: dict[str, Any] | None = None
    input_activations: dict[str, Any] | None = None
    output_activations: Any = None
    format: str | None = None


@dataclass(frozen=True)
class _Numbers:
    """compressed-tensors' description of weights or of activations."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str = "tensor"
    group_size: int | None = None
    block_structure: tuple[_Size, _Size] | None = None
    dynamic: bool | str = False
    actorder: bool | str | None = None
    scale_dtype: str | None = None

    def __str__(self) -> str:
        symmetry = "symmetric" if self.symmetric else "asymmetric"
        size = f" of {self.group_size}" if self.group_size else ""
        return f"{self.type}{self.num_bits}, {symmetry}, per {self.strategy}{size}"


def describe(config: Config, dtype: Dtype) -> Description | None:
    """None for a float checkpoint. What cannot be read is refused."""
    if (keys := _keys(config)) is None:
        return None
    readers = {
        "gptq": _gptq_or_awq,
        "awq": _gptq_or_awq,
        "fp8": _fp8,
        "mxfp4": lambda keys, dtype: Description(weights.mxfp4(dtype), only_experts=True),
        "modelopt": _modelopt,
        "compressed-tensors": _compressed_tensors,
    }
    if keys.quant_method not in readers:
        refuse(keys.quant_method)
    lists = (keys.modules_to_not_convert, keys.ignored_layers, keys.ignore, keys.exclude_modules)
    ignored = Modules(pattern for patterns in lists for pattern in patterns or ())
    return replace(readers[keys.quant_method](keys, dtype), ignored=ignored)


def refuse(variant: str) -> NoReturn:
    raise ShardwrightError(
        f"This checkpoint is already quantized ({variant}), in a way that Shardwright does not "
        "read. Use the float checkpoint that it was made from, with `quantize=`."
    )


def _keys(config: Config) -> _Keys | None:
    if not (given := config.get("quantization_config") or config.get("compression_config")):
        return None
    if not isinstance(given, dict):
        refuse(str(given))
    for key in ("quantization_config", "quantization"):  # the first compressed-tensors; ModelOpt
        if isinstance(given.get(key), dict):
            given = given | given[key]
    if "quant_algo" in given:
        given = given | {"quant_method": "modelopt"}
    if given.get("quant_method") in (None, "sparseml") and given.keys() & _COMPRESSED_KEYS:
        given = given | {"quant_method": "compressed-tensors"}
    older = {"bits": given.get("w_bit"), "group_size": given.get("q_group_size")}
    return read_config(older | {"checkpoint_format": given.get("format")} | given, _Keys)


def _gptq_or_awq(keys: _Keys, dtype: Dtype) -> Description:
    awq = keys.quant_method == "awq"
    layout = keys.version.lower() if awq else keys.checkpoint_format
    if layout not in (("gemm",) if awq else ("gptq", "gptq_v2")):
        refuse(f"{keys.quant_method} in the {layout} layout")
    if keys.rotation:
        refuse(f"{keys.quant_method} with a rotation")
    # GPTQModel's overrides, by regular expression. Those that start with "-:" stay in float.
    targets = [
        (
            Modules([f"re:{pattern[2:] if pattern[:2] in ('+:', '-:') else pattern}"]),
            None
            if pattern.startswith("-:")
            else _grouped(read_config(asdict(keys) | own, _Keys), dtype),
        )
        for pattern, own in (keys.dynamic or {}).items()
    ]
    return Description(_grouped(keys, dtype), targets, head=keys.lm_head, layout=layout)


def _grouped(keys: _Keys, dtype: Dtype) -> WeightFormat:
    awq = keys.quant_method == "awq"
    if keys.bits != 4 and (awq or keys.bits != 8):
        refuse(f"{keys.bits}-bit {keys.quant_method}")
    return WeightFormat(
        "int4" if keys.bits == 4 else "int8",
        group_size=keys.group_size if keys.group_size > 0 else None,
        scale_dtype=dtype,
        zero_point=awq or not keys.sym,
        act_order=keys.desc_act and not keys.static_groups and keys.group_size > 0,
    )


def _fp8(keys: _Keys, dtype: Dtype) -> Description:
    if keys.fmt != "e4m3":
        refuse(f"fp8 as {keys.fmt}")
    return Description(weights.fp8(dtype, keys.weight_block_size), drops_activations=True)


def _modelopt(keys: _Keys, dtype: Dtype) -> Description:
    """Its `config_groups` only imitate compressed-tensors, and can be wrong."""

    def format_of(algorithm: object, group_size: object) -> WeightFormat:
        if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
            return weights.fp8(dtype)
        if algorithm not in ("NVFP4", "W4A16_NVFP4"):
            refuse(f"ModelOpt's {algorithm}")
        if group_size not in (None, -1, 16):
            refuse(f"ModelOpt's {algorithm} with groups of {group_size}")
        return weights.nvfp4(dtype)

    if keys.quant_algo is None:  # only the KV cache is quantized
        return Description()
    if keys.quant_algo != "MIXED_PRECISION":
        format = format_of(keys.quant_algo, keys.group_size)
        return Description(format, drops_activations=not keys.quant_algo.startswith("W4A16"))
    modules = defaultdict(list)
    for module, entry in (keys.quantized_layers or {}).items():
        modules[format_of(entry.get("quant_algo"), entry.get("group_size"))].append(module)
    if not modules:
        refuse("ModelOpt's MIXED_PRECISION with no quantized_layers")
    targets = [(Modules(names), format) for format, names in modules.items()]
    return Description(targets=targets, drops_activations=True)


def _compressed_tensors(keys: _Keys, dtype: Dtype) -> Description:
    if keys.transform_config:
        refuse("compressed-tensors with a transform_config")
    # The format `dense` only records that some weights are zero: all of them are stored.
    if (sparsity := (keys.sparsity_config or {}).get("format", "dense")) != "dense":
        refuse(f"compressed-tensors with a sparsity_config of the format {sparsity}")
    if not (keys.config_groups or keys.sparsity_config or keys.kv_cache_scheme):
        refuse("compressed-tensors with no config_groups")
    default, targets, drops_activations = None, [], False
    for group in (read_config(one, _Group) for one in (keys.config_groups or {}).values()):
        if group.weights is None:  # it quantizes attention's inputs
            drops_activations = True
            continue
        for layout in (keys.format, group.format or keys.format):
            if layout not in _COMPRESSED_LAYOUTS:
                refuse(f"compressed-tensors in the format {layout}")
        format = _group_format(group, dtype)
        drops_activations |= bool(group.input_activations) and not format.activations
        targets.append((Modules(group.targets), format))
        if "Linear" in group.targets:
            default = format
    return Description(default, targets, head=True, drops_activations=drops_activations)


def _group_format(group: _Group, dtype: Dtype) -> WeightFormat:
    numbers = read_config(group.weights or {}, _Numbers)
    format = (_integers if numbers.type == "int" else _floats)(numbers, dtype)
    if format is None or numbers.dynamic or group.output_activations:
        outputs = ", with quantized outputs" if group.output_activations else ""
        refuse(f"compressed-tensors; weights: {numbers}{outputs}")
    inputs = read_config(group.input_activations or {}, _Numbers)
    per_token = _Numbers(8, numbers.type, strategy="token", dynamic=True)
    has_row_scales = format.bits == 8 and not (format.group_size or format.zero_point)
    if has_row_scales and replace(inputs, scale_dtype=None) == per_token:
        return replace(format, activations="int8" if numbers.type == "int" else "fp8")
    return format


def _integers(numbers: _Numbers, dtype: Dtype) -> WeightFormat | None:
    size = numbers.group_size if numbers.strategy == "group" else None
    if numbers.num_bits not in (4, 8) or numbers.strategy not in ("tensor", "channel", "group"):
        return None
    return WeightFormat(
        "int4" if numbers.num_bits == 4 else "int8",
        group_size=size if size and size > 0 else None,
        scale_dtype=dtype,
        zero_point=not numbers.symmetric,
        act_order=numbers.actorder in (True, "group", "dynamic"),
    )


def _floats(numbers: _Numbers, dtype: Dtype) -> WeightFormat | None:
    if numbers.type != "float" or not numbers.symmetric:
        return None
    match numbers.num_bits, numbers.strategy, numbers.group_size:
        case 4, "tensor_group", 16:
            return weights.nvfp4(dtype)
        case 4, "group", 32:
            return weights.mxfp4(dtype)
        case 8, "channel", _:
            return WeightFormat("fp8", scale_dtype=dtype)
        case 8, "tensor", _:
            return weights.fp8(dtype)
        case 8, "block", _ if numbers.block_structure:
            return weights.fp8(dtype, numbers.block_structure)
    return None
