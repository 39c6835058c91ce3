"""Seeing, in the tensors of a quantized source, that the engine will hold the same weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from shardwright.checkpoints import reading
from shardwright.checkpoints.quantized import refuse, scheme_of
from shardwright.checkpoints.stored import View
from shardwright.formats.floats import to_float32
from shardwright.formats.weights import WeightFormat
from shardwright.models.scheme import Scheme
from shardwright.models.spec import ModelSpec
from shardwright.system.errors import ShardwrightError


def stored_scheme(
    spec: ModelSpec,
    described: WeightFormat,
    members: Mapping[str, Sequence[View]],
    stored: Mapping[str, View],
) -> Scheme:
    """The format that the config describes, for the matrices that really have it.

    `members` has each tensor's view, or those of its experts.
    """
    matrices = [tensor for tensor in spec.tensors() if len(tensor.shape) == 2]
    quantized = [tensor for tensor in matrices if members[tensor.name][0].scales]
    floats = {tensor.stored_name for tensor in matrices if not members[tensor.name][0].scales}
    if not quantized:
        raise ShardwrightError(
            "config.json has a `quantization_config`, but no matrix is stored with scales. "
            "Remove the key if the weights are floats."
        )
    used = {view.name for own in members.values() for view in own}
    for tensor in quantized:
        first = members[tensor.name][0]
        if first.norm_head or tensor.role == "embedding" or tensor.float32:
            refuse(f"its {first.name} too")
        if tensor.stored_name in floats:
            refuse(f"{first.name}, but not a matrix that it is fused with")
        for view in members[tensor.name]:
            _check_scales(view, spec.dtype)
            _check_companions(view, stored, used, described)
    zeros = (view.zeros for tensor in quantized for view in members[tensor.name])
    zero_point = any(part and _any_nonzero(part) for part in zeros)
    return scheme_of(quantized, replace(described, zero_point=zero_point))


def _check_scales(view: View, dtype: str) -> None:
    assert view.scales
    if view.scales.dtype not in ("float32", "float16", "bfloat16"):
        refuse(f"scales in {view.scales.dtype}")
    if dtype not in (view.scales.dtype, "float32"):
        raise ShardwrightError(
            f"The scales of {view.name} are {view.scales.dtype}, which {dtype} cannot hold "
            f"exactly. Set model.dtype={view.scales.dtype}."
        )


def _check_companions(
    view: View, stored: Mapping[str, View], used: set[str], format: WeightFormat
) -> None:
    module, columns = view.name.removesuffix(".weight"), view.shape[1]
    if groups := stored.get(f"{module}.g_idx") or stored.get(f"{module}.weight_g_idx"):
        in_order = np.arange(columns) // (format.group_size or columns)
        if groups.shape != (columns,) or groups.dtype != "int32":
            raise ShardwrightError(f"{groups.name} does not fit its matrix. The file is damaged.")
        if not np.array_equal(reading.read(groups, range(columns))[:, 0], in_order):
            refuse("groups in activation order: desc_act, or actorder=group")
    # AutoGPTQ gives every matrix a bias, of zeros where the model has none.
    if (bias := stored.get(f"{module}.bias")) and bias.name not in used and _any_nonzero(bias):
        raise ShardwrightError(
            f"The checkpoint holds {bias.name}, which its config has no place for."
        )


def _any_nonzero(view: View) -> bool:
    blocks = reading.row_blocks(range(view.shape[0]), reading.width_of(view), 1 << 20)
    return any(to_float32(reading.read(view, rows)).any() for rows in blocks)
