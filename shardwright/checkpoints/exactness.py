"""Seeing, in the tensors of a quantized source, that the engine will hold the same weights."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from shardwright.checkpoints import reading
from shardwright.checkpoints.quantized import refuse
from shardwright.checkpoints.stored import View
from shardwright.formats.floats import to_float32
from shardwright.models.shards import stacked_with
from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import model_tensors
from shardwright.quantization.scheme import Scheme
from shardwright.system.errors import ShardwrightError


def stored_scheme(spec: ModelSpec, views: Mapping[str, View], stored: Mapping[str, View]) -> Scheme:
    """The config's scheme, with what only the tensors tell."""
    assert spec.source_scheme
    matrices = [tensor for tensor in model_tensors(spec) if len(tensor.axes) == 2]
    quantized = [tensor for tensor in matrices if views[tensor.name].scales]
    floats = [t for t in matrices if t.is_layer_matrix and not views[t.name].scales]
    if not quantized:
        raise ShardwrightError(
            "config.json has a `quantization_config`, but no matrix is stored with scales. "
            "Remove the key if the weights are floats."
        )
    stacks, used = set(map(stacked_with, floats)), {view.name for view in views.values()}
    for tensor in quantized:
        view = views[tensor.name]
        if view.norm_head or not (tensor.is_layer_matrix or tensor.module == "logits"):
            refuse(f"its {view.name} too")
        if stacked_with(tensor) in stacks:
            refuse(f"{view.name}, but not a matrix that it is fused with")
        _check_scales(view, spec.dtype)
        _check_companions(view, stored, used, spec.source_scheme)
    zeros = (views[tensor.name].zeros for tensor in quantized)
    return replace(
        spec.source_scheme,
        zero_points=any(part and _any_nonzero(part) for part in zeros),
        head=quantized[-1].module == "logits",
        floats=tuple(tensor.name for tensor in floats),
    )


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
    view: View, stored: Mapping[str, View], used: set[str], scheme: Scheme
) -> None:
    module, columns = view.name.removesuffix(".weight"), view.shape[1]
    if groups := stored.get(f"{module}.g_idx") or stored.get(f"{module}.weight_g_idx"):
        in_order = np.arange(columns) // (scheme.group_size or columns)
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
