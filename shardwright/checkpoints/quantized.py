"""Where the values and scales of a quantized source's matrices lie, in each tool's layout."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import get_args

from shardwright.checkpoints.quantized_config import Description, describe, refuse
from shardwright.checkpoints.stored import Packing, Repeat, Stored, View
from shardwright.formats.dtypes import Dtype
from shardwright.formats.weights import WeightFormat
from shardwright.models.config import ModelConfig
from shardwright.system.errors import ShardwrightError

# What may stand beside a matrix. These follow its own name, which mostly ends in `.weight`.
_AFTER_MATRIX = (
    *(
        "_packed",
        "_scale",
        "_zero_point",
        "_shape",
        "_g_idx",
        "_global_scale",
    ),  # compressed-tensors
    *("_scale_inv", "_scale_2", "_blocks", "_scales", "_activation_scale"),
)
# These follow the name of its module.
_AFTER_MODULE = (
    *(".qweight", ".qzeros", ".scales", ".g_idx", ".bias"),  # GPTQ and AWQ
    *(".input_scale", ".input_zero_point", ".input_global_scale", ".activation_scale"),
)
_MARKS = ("_scale", "_scale_inv", "_blocks")
_KV_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".k_zero_point", ".v_zero_point")
_PAIRS = Packing(bits=4, axis=1)


class QuantizedMatrices:
    """The matrices that are stored with scales, each by the name that it would have in float."""

    def __init__(self, stored: Mapping[str, View], model: ModelConfig) -> None:
        self._stored = stored
        self.description = describe(model.config, model.spec.dtype)
        self._formats = self.description.formats if self.description else []

    def has(self, name: str) -> bool:
        marks = (f"{_module(name)}.qweight", *(name + mark for mark in _MARKS))
        return any(mark in self._stored for mark in marks)

    def view(self, name: str) -> View:
        """As [outputs, inputs]."""
        return self._first_that_fits(name, self._tensors(name))

    def stacked_views(self, name: str, experts: int, transposed: bool) -> list[View]:
        """One for each expert. `transposed` is how its family stores them in float."""
        own = self._tensors(name)
        if transposed and "_blocks" not in own:
            refuse(f"{name} with scales, as [experts, inputs, outputs]")
        stacks = {end: one for end, one in own.items() if one.shape not in ((), (1,))}
        for end, stack in stacks.items():
            if stack.shape[0] != experts:
                raise _against_config(
                    f"{name}{end} has the shape {stack.shape}", f"{experts} experts"
                )
        members = (
            {end: stack.select(0, n) for end, stack in stacks.items()} for n in range(experts)
        )
        return [self._first_that_fits(name, own | member) for member in members]

    def _tensors(self, name: str) -> dict[str, Stored]:
        """By the end of their names."""
        stored, module = self._stored, _module(name)
        own = {end: stored[name + end] for end in ("", *_AFTER_MATRIX) if name + end in stored}
        own |= {end: stored[module + end] for end in _AFTER_MODULE if module + end in stored}
        return {end: view.pieces[0] for end, view in own.items()}

    def _first_that_fits(self, name: str, own: Mapping[str, Stored]) -> View:
        """The tools match modules in different ways, so the tensors have the last word."""
        description, formats = self.description, self._formats
        if description is None or not formats:
            raise ShardwrightError(
                f"{_module(name)} is quantized, but config.json has no `quantization_config` that "
                "says so. If there is a quantize_config.json, put its contents under that key, "
                "with a `quant_method`."
            )
        if len(formats) > 1:
            promised = description.format_of(_module(name))
            formats = sorted(formats, key=lambda format: format != promised)
        errors = []
        for format in formats:
            try:
                return _assemble(name, own, format, description)
            except KeyError as error:
                end = error.args[0]
                missing = (_module(name) if end in _AFTER_MODULE else name) + end
                errors.append(ShardwrightError(f"The checkpoint lacks {missing}."))
            except ShardwrightError as error:
                errors.append(error)
        raise errors[0]


def is_companion(name: str, matrices: Container[str]) -> bool:
    """Whether a tensor may stand beside one of these quantized matrices."""
    return any(name.removesuffix(end) in matrices for end in _AFTER_MATRIX) or any(
        f"{name.removesuffix(end)}.weight" in matrices for end in _AFTER_MODULE
    )


def is_kv_scale(name: str) -> bool:
    return name.endswith(_KV_SCALES)


def is_fp8_scale(name: str, stored: Mapping[str, View]) -> bool:
    """Its dtype says nothing of the model's."""
    matrix = stored.get(name.removesuffix("_inv").removesuffix("_scale"))
    return matrix is not None and matrix.dtype == "float8_e4m3fn"


def _module(name: str) -> str:
    return name.removesuffix(".weight")


def _assemble(
    name: str, own: Mapping[str, Stored], format: WeightFormat, description: Description
) -> View:
    if description.layout:
        values, scales, zeros = _transposed(own, format.bits, description.layout)
    elif format.element in ("int4", "int8"):
        values, scales, zeros = _compressed_integers(own, format.bits)
    else:
        values, scales, zeros = _small_floats(own, format)
    in_words = format.element.startswith("int") and values.packing
    if values.dtype != ("int32" if in_words else format.storage):
        raise _against_config(f"{name} is stored as {values.dtype}", format.name)
    if scales.dtype not in (
        (format.scale_storage,) if format.element == "fp4" else get_args(Dtype)
    ):
        refuse(f"{format.name} with scales in {scales.dtype}")
    view = View(name, (values,))
    if len(values.extent) != 2 or 0 in values.extent:
        raise ShardwrightError(f"{name} has the shape {view.shape}, which is not a matrix's.")
    rows, columns = values.extent
    if format.element != "fp8" and columns % (format.group_size or 1):
        refuse(f"groups of {format.group_size}, which do not divide the width of {name}")
    shape, global_scales = (rows, format.num_groups(columns)), None
    if format.has_global_scale:
        stored = own.get("_global_scale") or own["_scale_2"]
        if stored.dtype not in get_args(Dtype):
            refuse(f"{format.name} with global scales in {stored.dtype}")
        global_scales = _by_row(name, stored, (rows, 1), block_rows=1)
        global_scales = replace(global_scales, reciprocal="_global_scale" in own)
    group_index = own.get(".g_idx") or own.get("_g_idx")
    if group_index and (group_index.shape, group_index.dtype) != ((columns,), "int32"):
        raise ShardwrightError(f"The g_idx of {name} does not fit it. The file is damaged.")
    return View(
        name,
        view.pieces,
        format=format,
        scales=_by_row(name, scales, shape, format.block_rows),
        zeros=_by_row(name, zeros, shape, block_rows=1) if zeros else None,
        global_scales=global_scales,
        group_index=View(name, (group_index,)) if group_index else None,
    )


_Parts = tuple[Stored, Stored, Stored | None]  # values, scales and zero points


def _transposed(own: Mapping[str, Stored], bits: int, layout: str) -> _Parts:
    """GPTQ and AWQ store [inputs, outputs]. The first GPTQ format stores each zero less one."""
    along_outputs = Packing(bits, axis=0, interleaved=layout == "gemm")
    values = along_outputs if layout == "gemm" else Packing(bits, axis=1)
    zeros = replace(along_outputs, less_one=layout == "gptq")
    return (
        replace(own[".qweight"].transposed(), packing=values),
        own[".scales"].transposed(),
        replace(own[".qzeros"].transposed(), packing=zeros),
    )


def _compressed_integers(own: Mapping[str, Stored], bits: int) -> _Parts:
    zeros = own.get("_zero_point")
    if zeros and zeros.dtype == "int32":
        zeros = replace(zeros, packing=Packing(bits, axis=0))
    if "_packed" not in own:
        return own[""], own["_scale"], zeros
    return replace(own["_packed"], packing=Packing(bits, axis=1)), own["_scale"], zeros


def _small_floats(own: Mapping[str, Stored], format: WeightFormat) -> _Parts:
    """A scale multiplies, even one that is named `_inv`."""
    if format.element == "fp8":
        return own[""], own.get("_scale_inv") or own["_scale"], None
    if (blocks := own.get("_blocks")) is None:
        return replace(own.get("_packed") or own[""], packing=_PAIRS), own["_scale"], None
    if len(blocks.shape) == 3 and blocks.strides[1:] == (blocks.shape[2], 1):  # [rows, groups, 16]
        rows, groups, size = blocks.shape
        blocks = replace(blocks, shape=(rows, groups * size), strides=(blocks.strides[0], 1))
    return replace(blocks, packing=_PAIRS), own["_scales"], None


def _by_row(name: str, stored: Stored, shape: tuple[int, int], block_rows: int) -> View:
    """Scales or zero points as [rows, groups], however many rows share them in the file."""
    rows, groups = shape
    if groups == 1 and stored.shape in ((), (1,), (1, 1)) and not stored.packing:
        return View(name, (replace(stored, shape=shape, strides=(0, 0)),))
    if len(stored.shape) == 1:
        stored = replace(stored, shape=(*stored.shape, 1), strides=(*stored.strides, 1))
    if stored.extent != (expected := (-(-rows // block_rows), groups)):
        found = f"The scales or zero points of {name} have the shape {stored.extent}"
        raise _against_config(found, str(expected))
    if block_rows > 1:
        stored = replace(stored, repeat=Repeat(block_rows, rows))
    return View(name, (stored,))


def _against_config(found: str, expected: str) -> ShardwrightError:
    return ShardwrightError(
        f"{found}, but the config gives {expected}. Check that the config belongs to these weights."
    )
