"""What compressed-tensors cannot express, known from the config alone."""

from shardwright.formats.weights import WeightFormat
from shardwright.models.families.registry import family_of
from shardwright.models.scheme import Scheme
from shardwright.models.spec import ModelSpec
from shardwright.system.errors import ShardwrightError


def is_packed_in_words(format: WeightFormat) -> bool:
    return format.element in ("int4", "int8") and not format.activations


def check(spec: ModelSpec, scheme: Scheme) -> None:
    family = family_of({"model_type": spec.family})
    family.exported({}, spec)  # it refuses a model that transformers has no class for
    if scheme.formats and not family.exports_quantized:
        raise ShardwrightError(
            f"compressed-tensors has no form for {family.title}'s Conv1D layers. Export it with "
            "quantize=none, or build an engine."
        )
    for tensor in spec.tensors():
        format = scheme.format_of(tensor)
        if format and format.act_order:
            raise ShardwrightError(
                "compressed-tensors no longer reads groups in activation order (desc_act). Build "
                f"an engine, or convert them with quantize={format.name}, which rounds again."
            )
        if format is None or not is_packed_in_words(format):
            continue
        (rows, columns), in_a_word = tensor.member_shape, 32 // format.bits
        if columns % in_a_word or (format.zero_point and rows % in_a_word):
            raise ShardwrightError(
                f"{tensor.name} is {rows} x {columns}, which does not fill whole 32-bit words. "
                "Leave it out with quantize.ignore."
            )
