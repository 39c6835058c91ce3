"""What a family supplies: a reader for its config, its tensors' names, and its quirks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from shardwright.models.families import rope_config
from shardwright.models.families.keys import Config, read_config
from shardwright.models.layer import LayerSpec
from shardwright.models.origins import Origin, Origins
from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import TensorSpec

Shapes = Mapping[str, tuple[int, ...]]
"""Of a checkpoint's tensors, by name. It is empty when only the config is at hand."""


@dataclass(frozen=True)
class Inference:
    """A value for a key that the published config lacks."""

    key: str
    value: Any
    reason: str | None
    """It follows "because". None is for a fact that the tensors prove, which needs no mention."""


@dataclass(frozen=True)
class _MultiTokenKeys:
    num_nextn_predict_layers: Annotated[int, Meta(ge=0, le=64)] | None = None
    num_mtp_layers: Annotated[int, Meta(ge=0, le=64)] = 1

    @property
    def layers(self) -> int:
        published = self.num_nextn_predict_layers
        return self.num_mtp_layers if published is None else published


class Family(ABC):
    title: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    keys: ClassVar[type[Any]]
    """The dataclass of the config keys that it reads, with transformers' defaults."""

    skipped: ClassVar[Mapping[str, str]] = {}
    """Tensors that a text engine does not need: what they are, by the start of their names."""
    multi_token_layers: ClassVar[bool] = False
    """Its multi-token prediction (MTP) head is stored as the layers after the last."""
    exported_prefix: ClassVar[str] = "model."
    exports_quantized: ClassVar[bool] = True
    """compressed-tensors has a form only for what transformers holds in an `nn.Linear`."""
    loads_separate_experts: ClassVar[bool] = True
    """transformers can load experts that are stored one by one, as quantized ones are."""

    @abstractmethod
    def spec(self, config: Config) -> ModelSpec: ...

    @abstractmethod
    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        """Where the modules of such a layer are stored, and those of the embedding and head."""

    def text_config(self, config: Config) -> Config:
        """The config of the text model alone, in today's spelling. Other methods get this one."""
        return config

    def infer(self, config: Config, shapes: Shapes) -> Iterator[Inference]:
        """Guess what the config leaves unsaid, or raise where a guess would be unsure."""
        yield from ()

    def with_rope(self, config: Config, theta: float | None, scaling: Config | None) -> Config:
        """The config with the user's corrections to its main rope."""
        parameters = rope_config.corrected(rope_config.rope_parameters(config), theta, scaling)
        kept = {key: value for key, value in config.items() if key != "rope_parameters"}
        if scaling and "original_max_position_embeddings" in scaling.keys() & kept.keys():
            kept["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
        # The older spelling, which every release of transformers and vLLM reads.
        kept["rope_theta"] = parameters.pop("rope_theta")
        if "partial_rotary_factor" in parameters:
            kept["partial_rotary_factor"] = parameters.pop("partial_rotary_factor")
        return kept | {"rope_scaling": parameters or None}

    def split_axis(self, config: Config, name: str, shape: tuple[int, ...]) -> int | None:
        """For files that each hold one rank: the axis that a tensor is cut along, if it is."""
        raise NotImplementedError

    def exported(self, config: Config, spec: ModelSpec) -> tuple["Family", Config]:
        """The family and the config that an export is written in. It needs a class there."""
        return self, config

    def skipped_prefixes(self, config: Config) -> Mapping[str, str]:
        """`skipped`, and any multi-token head that is stored as further layers."""
        if not self.multi_token_layers:
            return self.skipped
        first = read_config(config, self.keys).num_hidden_layers
        layers = range(first, first + read_config(config, _MultiTokenKeys).layers)
        return {**self.skipped, **{f"layers.{n}.": "the multi-token head" for n in layers}}

    def origins_of(self, tensor: TensorSpec, config: Config, spec: ModelSpec) -> list[Origin]:
        """Each layout that it may be saved in, with its layer in the module's name."""
        layouts = self.origins(config, spec.layers[tensor.layer or 0])[tensor.module]
        origins = [
            Origin(layout) if isinstance(layout, str) else layout
            for layout in (layouts if isinstance(layouts, tuple) else [layouts])
        ]
        return [replace(one, module=one.module.format(tensor.layer, "{}")) for one in origins]

    def origin_of(self, tensor: TensorSpec, config: Config, spec: ModelSpec) -> Origin:
        """In the published layout."""
        return self.origins_of(tensor, config, spec)[0]


def with_default_theta(config: Config, theta: float) -> Config:
    """For a class whose rope base is not Llama's when the config names none."""
    keys = read_config(config, rope_config.RopeKeys)
    named = "rope_theta" in (keys.rope_scaling or keys.rope_parameters or {})
    return config if named or config.get("rope_theta") else config | {"rope_theta": theta}
