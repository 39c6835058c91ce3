"""What compressed-tensors cannot express, known from the config alone."""

from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import model_tensors
from shardwright.quantization.scheme import Scheme
from shardwright.system.errors import ShardwrightError


def check(spec: ModelSpec, scheme: Scheme) -> None:
    if scheme.method != "none" and spec.family == "gpt2":
        raise ShardwrightError(
            "compressed-tensors has no form for GPT-2's Conv1D layers. Export it with "
            "quantize=none, or build an engine."
        )
    word = 4 * scheme.values_per_byte
    for tensor in filter(scheme.applies_to, model_tensors(spec)):
        rows, columns = tensor.shape(spec)
        if not scheme.quantizes_activations and (
            columns % word or scheme.zero_points * rows % word
        ):
            raise ShardwrightError(
                f"{tensor.name} is {rows} x {columns}, which does not fill whole 32-bit words. "
                "Leave it out with quantize.ignore."
            )
