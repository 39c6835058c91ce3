"""How each of a model's matrices is stored."""

from dataclasses import dataclass, field

from shardwright.formats.weights import WeightFormat
from shardwright.models.tensors import HEAD, TensorSpec


@dataclass(frozen=True)
class Scheme:
    method: str = "none"
    """What chose the values, such as gptq. It is provenance: nothing runs differently for it."""
    formats: dict[str, WeightFormat] = field(default_factory=dict)
    """By `TensorSpec.stored_name`. A matrix that is not listed is in the model's dtype."""

    def __hash__(self) -> int:
        return hash((self.method, len(self.formats)))

    def format_of(self, tensor: TensorSpec) -> WeightFormat | None:
        return self.formats.get(tensor.stored_name)

    @property
    def distinct_formats(self) -> list[WeightFormat]:
        return list(dict.fromkeys(self.formats.values()))

    @property
    def quantizes_head(self) -> bool:
        return f"{HEAD}.logits.weight" in self.formats

    @property
    def quantizes_activations(self) -> bool:
        return any(format.activations for format in self.formats.values())
