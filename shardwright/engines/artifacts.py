"""What the built-in stages leave for each other, and the engine that those files add up to."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from shardwright.engines.folder import TOKENIZER, rank_folder
from shardwright.engines.manifest import Manifest
from shardwright.engines.publishing import Contents
from shardwright.models.scheme import Scheme
from shardwright.models.spec import ModelSpec
from shardwright.system.files import read_json
from shardwright.tokenization.spec import TokenizerSpec

if TYPE_CHECKING:
    from shardwright.checkpoints.convert import Checkpoint
    from shardwright.pipelines.store import Artifact
    from shardwright.quantization.quantized import QuantizedCheckpoint

Inputs = Mapping[str, "Artifact"]

SOURCE, MODEL, SCHEME, BUILT = "source.json", "model.json", "scheme.json", "built.json"
CORRECTIONS = "corrections.json"


@dataclass(frozen=True)
class Model:
    source: str
    revision: str
    spec: ModelSpec
    tokenizer: TokenizerSpec
    scheme: Scheme | None
    """For a source that is already quantized."""
    adapter: str | None = None
    """As in the manifest."""


def model(inputs: Inputs) -> Model:
    return read_json(inputs["convert"].path / MODEL, Model)


def scheme(inputs: Inputs) -> Scheme:
    return read_json(inputs["quantize"].path / SCHEME, Scheme)


def checkpoint(inputs: Inputs, as_floats: bool = False) -> "Checkpoint":
    from shardwright.checkpoints import saved_views

    return saved_views.load(inputs["convert"].path, as_floats)


def quantized(inputs: Inputs) -> "QuantizedCheckpoint":
    from shardwright.quantization.quantized import QuantizedCheckpoint

    return QuantizedCheckpoint(checkpoint(inputs), scheme(inputs), inputs["quantize"].path)


def built(inputs: Inputs) -> Manifest:
    """The engine's manifest, less its files."""
    return read_json(rank_folder(inputs["build"].path, 0) / BUILT, Manifest)


def engine(inputs: Inputs, validation: dict[str, Any] | None = None) -> Contents:
    prefixes = {"convert": f"{TOKENIZER}/", "shard": "", "build": ""}
    owners = {
        name: inputs[stage]
        for stage, prefix in prefixes.items()
        for name in inputs[stage].manifest.files
        if name.startswith(prefix) and not name.endswith(BUILT)
    }
    records = {name: owner.manifest.files[name] for name, owner in owners.items()}
    manifest = replace(built(inputs), validation=validation, files=records)
    return Contents(manifest, {name: owner.path / name for name, owner in owners.items()})
