"""Which matrices of a quantized source the engine holds as they are, and in which formats.

The others are dequantized to the model's dtype: those that the engine needs in float, and those
that it stacks with a matrix of another format.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from shardwright.checkpoints import packed, reading
from shardwright.checkpoints.quantized_config import Description
from shardwright.checkpoints.quantized_scheme import can_hold, scheme_of
from shardwright.checkpoints.stored import View
from shardwright.formats import weights
from shardwright.formats.dtypes import Dtype
from shardwright.formats.floats import to_float32
from shardwright.formats.weights import WeightFormat
from shardwright.models.scheme import Scheme
from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import TensorSpec
from shardwright.system.errors import ShardwrightError

Members = Mapping[str, Sequence[View]]
"""By canonical name: each tensor's view, or those of its experts."""


def stored_scheme(spec: ModelSpec, members: Members) -> tuple[Scheme | None, dict[str, list[View]]]:
    """Also the views again, with what the scheme leaves out as floats."""
    views = {name: [_with_checked_order(view) for view in own] for name, own in members.items()}
    quantized = [view for own in views.values() for view in own if view.format]
    asymmetric = set()
    for view in quantized:
        if view.zeros and view.format not in asymmetric and _any_nonzero(view.zeros):
            asymmetric.add(view.format)
    stacks: dict[str, list[TensorSpec]] = defaultdict(list)
    for tensor in spec.tensors():
        stacks[tensor.stored_name].append(tensor)
    formats = {}
    for name, tensors in stacks.items():
        stack = [view for tensor in tensors for view in views[tensor.name]]
        format = _shared_format(stack, spec.dtype)
        if format and can_hold(tensors[0], format):
            formats[name] = replace(format, zero_point=stack[0].format in asymmetric)
            continue
        for tensor in tensors:
            dtype: Dtype = "float32" if tensor.float32 else spec.dtype
            own = views[tensor.name]
            views[tensor.name] = [v.as_floats(dtype) if v.format else v for v in own]
    return scheme_of(formats), views


def check_matrices(found: Sequence[View], stored: Mapping[str, View]) -> None:
    if not (quantized := [view.name for view in found if view.scales]):
        raise ShardwrightError(
            "config.json has a `quantization_config`, but no matrix is stored with scales. "
            "If the weights are floats, remove that key and any hf_quant_config.json."
        )
    # AutoGPTQ gives every matrix a bias, of zeros where the model has none.
    biases = {name.removesuffix("weight") + "bias" for name in quantized}
    for name in sorted(biases & stored.keys() - {view.name for view in found}):
        if _any_nonzero(stored[name]):
            raise ShardwrightError(
                f"The checkpoint holds {name}, which its config has no place for."
            )


def notes(spec: ModelSpec, members: Members, description: Description) -> Iterator[str]:
    if description.drops_activations:
        yield f"The source's format rounds activations too. The engine keeps them in {spec.dtype}."
    computed = [one for own in members.values() for view in own for one in view.computed]
    for merged, reason in (
        (False, "the engine runs in float or stacks with another format"),
        (True, "the adapter changes. `quantize=` rounds them again"),
    ):
        bases = (one.base for one in computed if (one.update is not None) == merged)
        if names := list(dict.fromkeys(base.name for base in bases if base.scales)):
            yield f"Dequantized {len(names)} matrices, such as {names[0]}, which {reason}."


def _any_nonzero(view: View) -> bool:
    blocks = reading.row_blocks(range(view.shape[0]), reading.width_of(view), 1 << 20)
    return any(to_float32(reading.read(view, rows)).any() for rows in blocks)


def _shared_format(stack: Sequence[View], dtype: Dtype) -> WeightFormat | None:
    format, first = stack[0].format, stack[0]
    kinds = {(view.format, view.zeros is None, view.group_index is None) for view in stack}
    if format is None or len(kinds) > 1 or first.norm_head:
        return None
    if first.group_index:
        order = packed.group_index(first)
        regular = np.all(np.bincount(order) == format.group_size)
        if not (regular and all(np.array_equal(packed.group_index(v), order) for v in stack)):
            return None
    format = replace(format, act_order=first.group_index is not None)
    stored = {view.scales.dtype for view in stack if view.scales}
    if format.element == "fp4" or format.scale_dtype == "float32" or stored == {dtype}:
        return format
    if format.element == "fp8":
        return weights.fp8(dtype, activations="fp8" if format.activations else None)
    other = min(stored - {dtype})
    raise ShardwrightError(
        f"The scales of {first.name} are {other}, which {dtype} cannot hold exactly. "
        f"Set model.dtype={other}."
    )


def _with_checked_order(view: View) -> View:
    """Without its `g_idx`, if that says only that groups are runs of columns."""
    if view.group_index is None:
        return view
    assert view.format
    groups, columns = packed.group_index(view), view.shape[1]
    in_order = np.arange(columns) // (view.format.group_size or columns)
    if np.array_equal(groups, in_order) or np.all(groups == -1):  # -1 is unset
        return replace(view, group_index=None)
    if groups.min() < 0 or groups.max() > in_order[-1]:
        raise ShardwrightError(f"The g_idx of {view.name} does not fit it. The file is damaged.")
    return view
