"""Sources that are already quantized: what their config says, and where their integers lie."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from shardwright.checkpoints.stored import Packing, Stored, View
from shardwright.formats.dtypes import Dtype
from shardwright.formats.weights import WeightFormat
from shardwright.models.config import ModelConfig
from shardwright.models.families.keys import Config, read_config
from shardwright.models.scheme import Scheme
from shardwright.models.tensors import TensorSpec
from shardwright.system.errors import ShardwrightError

_SUFFIXES = (
    *("qweight", "qzeros", "scales", "g_idx", "bias"),
    *(f"weight_{end}" for end in ("packed", "scale", "zero_point", "shape", "g_idx")),
)
_COMPRESSED_KEYS = {"config_groups", "sparsity_config"}


@dataclass(frozen=True)
class _Keys:
    quant_method: str = "unnamed"
    bits: int = 4
    group_size: int = -1
    sym: bool = True
    checkpoint_format: str = "gptq"
    version: str = "gemm"
    format: str = "dense"
    config_groups: dict[str, dict[str, Any]] | None = None
    kv_cache_scheme: Any = None
    transform_config: Any = None
    sparsity_config: dict[str, Any] | None = None


@dataclass(frozen=True)
class _Numbers:
    """compressed-tensors' description of weights or of activations."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str = "tensor"
    group_size: int | None = None
    dynamic: bool | str = False

    def __str__(self) -> str:
        kind = "dynamic" if self.dynamic else "static"
        symmetry = "symmetric" if self.symmetric else "asymmetric"
        return f"{self.type}{self.num_bits}, {kind}, {symmetry}, per {self.strategy}"


def described_format(config: Config, dtype: Dtype) -> WeightFormat | None:
    """What the config promises. Which matrices stay in float, only the tensors can tell."""
    if (keys := _keys(config)) is None:
        return None
    if keys.quant_method == "compressed-tensors":
        return _compressed_format(keys, dtype)
    if keys.quant_method not in ("gptq", "awq"):
        refuse(keys.quant_method)
    awq = keys.quant_method == "awq"
    layout = keys.version.lower() if awq else keys.checkpoint_format
    if layout not in ("gemm", "gptq", "gptq_v2"):
        refuse(f"{keys.quant_method} in the {layout} layout")
    if keys.bits != 4 and (awq or keys.bits != 8):
        refuse(f"{keys.bits}-bit {keys.quant_method}")
    return WeightFormat(
        "int4" if keys.bits == 4 else "int8",
        group_size=keys.group_size if keys.group_size > 0 else None,
        scale_dtype=dtype,
        zero_point=awq or not keys.sym,
    )


def described_scheme(model: ModelConfig) -> Scheme | None:
    """For `plan`, which reads no tensor: every matrix of the layers, as the config describes it."""
    format = described_format(model.config, model.spec.dtype)
    matrices = (tensor for tensor in model.spec.tensors() if tensor.is_layer_matrix)
    return scheme_of(matrices, format) if format else None


def scheme_of(matrices: Iterable[TensorSpec], format: WeightFormat) -> Scheme:
    """Its method is the choice of `quantize` that writes this format."""
    method = "smoothquant" if format.activations == "int8" else format.element
    return Scheme(method, {tensor.stored_name: format for tensor in matrices})


class QuantizedMatrices:
    """The modules that a checkpoint stores as integers with scales."""

    def __init__(self, stored: Mapping[str, View], model: ModelConfig) -> None:
        self._stored, self._keys = stored, _keys(model.config)
        self.format = described_format(model.config, model.spec.dtype)

    def has(self, module: str) -> bool:
        return f"{module}.qweight" in self._stored or f"{module}.weight_scale" in self._stored

    def view(self, module: str) -> View:
        """As [outputs, inputs]."""
        keys, format = self._keys, self.format
        if keys is None or format is None:
            raise ShardwrightError(
                f"{module} is quantized, but config.json has no `quantization_config`. If there is "
                "a quantize_config.json, put its contents under that key, with a `quant_method`."
            )
        own = {
            end: self._stored[name].pieces[0]
            for end in ("weight", *_SUFFIXES)
            if (name := f"{module}.{end}") in self._stored
        }
        try:
            values, scales, zeros = (
                _compressed(own, format.bits) if "weight_scale" in own else _transposed(own, keys)
            )
        except KeyError as error:
            raise ShardwrightError(f"The checkpoint lacks {module}.{error.args[0]}.") from None
        if values.dtype != ("int32" if values.packing else format.storage):
            raise ShardwrightError(f"{module} is stored as {values.dtype}, against its config.")
        return _joined(f"{module}.weight", values, scales, zeros, format)


def is_companion(name: str, modules: Container[str]) -> bool:
    """Whether a tensor may stand beside the matrix of one of these quantized modules."""
    module, _, suffix = name.rpartition(".")
    return module in modules and suffix in _SUFFIXES


def refuse(variant: str) -> NoReturn:
    raise ShardwrightError(
        f"This checkpoint is already quantized ({variant}), in a way that cannot be kept exact. "
        "Use the float checkpoint that it was made from, with `quantize=`."
    )


def _keys(config: Config) -> _Keys | None:
    if not (given := config.get("quantization_config") or config.get("compression_config")):
        return None
    if not isinstance(given, dict):
        refuse(str(given))
    if isinstance(inner := given.get("quantization_config"), dict):  # the first compressed-tensors
        given = given | inner
    if given.get("quant_method") in (None, "sparseml") and given.keys() & _COMPRESSED_KEYS:
        given = given | {"quant_method": "compressed-tensors"}
    older = {"bits": given.get("w_bit"), "group_size": given.get("q_group_size")}
    return read_config(older | {"checkpoint_format": given.get("format")} | given, _Keys)


def _compressed_format(keys: _Keys, dtype: Dtype) -> WeightFormat | None:
    for extra in ("kv_cache_scheme", "transform_config"):
        if getattr(keys, extra):
            refuse(f"compressed-tensors with a {extra}")
    # The format `dense` only records that some weights are zero: all of them are stored.
    if (sparsity := (keys.sparsity_config or {}).get("format", "dense")) != "dense":
        refuse(f"compressed-tensors with a sparsity_config of the format {sparsity}")
    if keys.sparsity_config and not keys.config_groups:
        return None
    if keys.format not in ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"):
        refuse(f"compressed-tensors in the format {keys.format}")
    formats = {_group_format(group, dtype) for group in (keys.config_groups or {}).values()}
    if len(formats) != 1:
        refuse(f"compressed-tensors with {len(formats)} schemes")
    return formats.pop()


def _group_format(group: dict[str, Any], dtype: Dtype) -> WeightFormat:
    weights = read_config(group.get("weights") or {"num_bits": 16, "type": "float"}, _Numbers)
    inputs = (
        read_config(group["input_activations"], _Numbers)
        if group.get("input_activations")
        else None
    )
    formats = {  # by the weights' type and bits, and whether the activations are quantized
        ("int", 4, False): WeightFormat("int4"),
        ("int", 8, False): WeightFormat("int8"),
        ("int", 8, True): WeightFormat("int8", activations="int8"),
        ("float", 8, True): WeightFormat("fp8", activations="fp8"),
    }
    format = formats.get((weights.type, weights.num_bits, inputs is not None))
    strategies = ("tensor", "channel") if inputs else ("tensor", "channel", "group")
    per_token = _Numbers(8, weights.type, strategy="token", dynamic=True)
    if (
        format is None
        or weights.strategy not in strategies
        or (inputs and (inputs != per_token or not weights.symmetric))
        or group.get("output_activations")
    ):
        refuse(f"compressed-tensors; weights: {weights}; activations: {inputs or 'float'}")
    size = weights.group_size if weights.strategy == "group" else None
    return replace(format, group_size=size, scale_dtype=dtype, zero_point=not weights.symmetric)


_Parts = tuple[Stored, Stored, Stored | None]  # values, scales and zero points


def _transposed(own: Mapping[str, Stored], keys: _Keys) -> _Parts:
    """GPTQ and AWQ store [inputs, outputs]. The first GPTQ format stores each zero less one."""
    awq = keys.quant_method == "awq"
    along_outputs = Packing(keys.bits, axis=0, interleaved=awq)
    values = along_outputs if awq else Packing(keys.bits, axis=1)
    zeros = replace(along_outputs, less_one=not awq and keys.checkpoint_format == "gptq")
    return (
        replace(own["qweight"].transposed(), packing=values),
        own["scales"].transposed(),
        replace(own["qzeros"].transposed(), packing=zeros),
    )


def _compressed(own: Mapping[str, Stored], bits: int) -> _Parts:
    zeros = own.get("weight_zero_point")
    if zeros and zeros.dtype == "int32":
        zeros = replace(zeros, packing=Packing(bits, axis=0))
    if "weight_packed" not in own:
        return own["weight"], own["weight_scale"], zeros
    return replace(own["weight_packed"], packing=Packing(bits, axis=1)), own["weight_scale"], zeros


def _joined(
    name: str, values: Stored, scales: Stored, zeros: Stored | None, format: WeightFormat
) -> View:
    view = View(name, (values,))
    if len(view.shape) != 2 or 0 in view.shape:
        raise ShardwrightError(f"{name} has the shape {view.shape}, which is not a matrix's.")
    if view.shape[1] % (format.group_size or 1):
        refuse(f"groups of {format.group_size}, which do not divide the width of {name}")
    shape = (view.shape[0], format.num_groups(view.shape[1]))

    def beside(stored: Stored) -> View:
        if stored.shape in ((), (1,)):  # one for the whole matrix
            stored = replace(stored, shape=(shape[0], 1), strides=(0, 0))
        if (found := View(name, (stored,))).shape != shape:
            raise ShardwrightError(
                f"The scales or zero points of {name} have the shape {found.shape}, but the "
                f"config gives {shape}. Check that the config belongs to these weights."
            )
        return found

    return replace(view, scales=beside(scales), zeros=beside(zeros) if zeros else None)
