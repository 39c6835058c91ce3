"""The scheme of a quantized source, as far as its config tells."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from shardwright.checkpoints.quantized_config import Modules, describe
from shardwright.formats.weights import WeightFormat
from shardwright.models.config import ModelConfig
from shardwright.models.scheme import Scheme
from shardwright.models.tensors import TensorSpec


def described_scheme(model: ModelConfig, adapted: Sequence[str] = ()) -> Scheme | None:
    """For `plan`, which reads no tensor. `adapted` names modules that an adapter makes floats."""
    spec, description = model.spec, describe(model.config, model.spec.dtype)
    if description is None:
        return None
    floats = Modules(adapted)
    stacks: dict[str, set[WeightFormat | None]] = defaultdict(set)
    for tensor in spec.tensors():
        if not (tensor.is_layer_matrix or (tensor.role == "head" and not spec.tied)):
            continue
        origins = model.family.origins_of(tensor, model.config, spec)
        # Quantizers store experts one by one, where the family can.
        origin = next((one for one in origins if not one.stacked), origins[0])
        format = description.format_of(module := origin.of_expert(0).module)
        if module in floats or (description.only_experts and not tensor.experts):
            format = None
        stacks[tensor.stored_name].add(format if format and can_hold(tensor, format) else None)
    shared = {name: formats.pop() for name, formats in stacks.items() if len(formats) == 1}
    return scheme_of({name: format for name, format in shared.items() if format})


def can_hold(tensor: TensorSpec, format: WeightFormat) -> bool:
    """Whether an engine runs the tensor packed. The experts' kernels gather no columns."""
    return (tensor.is_layer_matrix or tensor.role == "head") and not (
        tensor.experts and format.act_order
    )


def scheme_of(formats: Mapping[str, WeightFormat]) -> Scheme | None:
    """Its method names the choices of `quantize` that write these formats."""
    names = {"smoothquant" if one.activations == "int8" else one.name for one in formats.values()}
    return Scheme("+".join(sorted(names)), dict(formats)) if formats else None
