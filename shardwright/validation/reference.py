"""The reference: transformers' own model in float32, with its weights read as they are reached.

It runs several variants of the weights at once, stacked along the batch.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from shardwright.checkpoints import loading, reading
from shardwright.checkpoints.names import bare_name
from shardwright.checkpoints.stored import View
from shardwright.formats.weights import WeightFormat, storage_dtype
from shardwright.kernels.linear import fake_quantize
from shardwright.models.families import equivalents
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config
from shardwright.models.families.registry import family_of
from shardwright.models.tensors import TensorSpec
from shardwright.quantization.quantized import QuantizedCheckpoint
from shardwright.system.progress import Advance
from shardwright.validation import blocked_attention

_BLOCK_VALUES = 1 << 21
_ENDS = ("tokens", "logits")
_IGNORED_KEYS = (
    "architectures",
    "auto_map",
    "compression_config",
    "dtype",
    "pad_token_id",
    "quantization_config",
    "return_dict",
    "tie_word_embeddings",
    "torch_dtype",
)


@dataclass(frozen=True)
class Variant:
    quantized: bool
    """It has the engine's weights, dequantized, in place of the source's."""
    rounded: bool
    """It rounds activations where a plain implementation in the engine's precisions would."""


@dataclass(frozen=True)
class _Piece:
    """A canonical tensor, and the rows that it has in a parameter of the reference."""

    tensor: TensorSpec
    view: View
    places: Tensor


class Reference:
    def __init__(
        self,
        source: QuantizedCheckpoint,
        variants: Sequence[Variant],
        cache_dtype: str,
        length: int,
        device: torch.device,
        advance: Advance,
    ) -> None:
        self._source, self._variants = source, variants
        self._device, self._advance = device, advance
        spec, config = source.checkpoint.spec, source.checkpoint.config
        self._dtype, self._cache_dtype = getattr(torch, spec.dtype), getattr(torch, cache_dtype)
        family, self._extras = family_of(config), {}
        equivalent = family.equivalent(spec, length)
        self._model = _empty_model(*(equivalent or (family, config)), device)
        self.name = f"transformers {transformers.__version__} {type(self._model).__name__}"
        if equivalent:
            self._extras = equivalents.adapt(self._model, spec, length, device)
            self.name += equivalents.description(spec)
        self._fill(self._pieces(equivalent))

    @torch.inference_mode()
    def hidden_states(self, windows: Tensor) -> Tensor:
        """[variants, windows, tokens, hidden], after the last norm."""
        ids = windows.to(self._device).repeat(len(self._variants), 1)
        hidden: Tensor = self._model.base_model(input_ids=ids, use_cache=False, **self._extras)[0]
        return hidden.view(len(self._variants), *windows.shape, -1)

    @torch.inference_mode()
    def logits(self, hidden: Tensor) -> Tensor:
        """By the model's own forward pass, which may cap or scale them, with its layers skipped."""
        output = BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=hidden)
        with patch.object(self._model.base_model, "forward", return_value=output):
            logits: Tensor = self._model(inputs_embeds=hidden).logits
        return logits

    def _pieces(self, equivalent: tuple[Family, Config] | None) -> dict[str, list[_Piece]]:
        """By parameter. Rows go back where the checkpoint had them, so a wrong mapping shows."""
        checkpoint, pieces = self._source.checkpoint, defaultdict(list)
        for tensor in checkpoint.spec.tensors():
            view = checkpoint.views[tensor.name]
            places = np.arange(view.shape[0])
            if tensor.module in _ENDS:  # a tied model stores these two under one name
                name = f"{tensor.module}.weight"
            elif equivalent:
                family, config = equivalent
                name = f"{family.origin_of(tensor, config, checkpoint.spec).module}.{tensor.kind}"
            else:
                name, places = view.name, reading.stored_rows(view, range(len(places)))
            pieces[name].append(_Piece(tensor, view, torch.from_numpy(places).to(self._device)))
        return pieces

    def _fill(self, pieces: dict[str, list[_Piece]]) -> None:
        """Give each module with a weight a forward pass that reads it."""
        embeddings = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        ends = dict(zip(embeddings, _ENDS, strict=True))
        for full_name, module in self._model.named_modules():
            if not isinstance(getattr(module, "weight", None), Tensor):
                continue
            name = ends.get(module) or bare_name(full_name)
            weights = pieces.pop(f"{name}.weight")
            biases = self._vectors(pieces.pop(f"{name}.bias", []))
            if isinstance(module, nn.Embedding):
                module.forward = partial(self._embed, module, weights[0].view)  # type: ignore[method-assign]
            elif module.weight.ndim == 2:
                module.forward = partial(self._multiply, weights, biases)
            else:
                module.forward = partial(self._normalize, module, self._vectors(weights), biases)
        assert not pieces, f"the reference has no place for {list(pieces)}"

    def _embed(self, embedding: nn.Embedding, table: View, ids: Tensor) -> Tensor:
        """The module's own forward pass, which may scale, on a table of only the rows in use."""
        distinct, where = ids.unique(return_inverse=True)
        embedding.weight = nn.Parameter(loading.look_up(table, distinct), requires_grad=False)
        return type(embedding).forward(embedding, where)

    def _vectors(self, pieces: list[_Piece]) -> Tensor | None:
        """[variants, length]. Calibration may have scaled the engine's."""
        if not pieces:
            return None
        length = sum(len(piece.places) for piece in pieces)
        vectors = torch.empty(len(self._variants), length, device=self._device)
        for piece in pieces:
            for vector, variant in zip(vectors, self._variants, strict=True):
                view = self._source.view(piece.tensor) if variant.quantized else piece.view
                vector[piece.places] = loading.load(view, range(view.shape[0]), self._device)[:, 0]
        return vectors

    def _normalize(
        self, norm: nn.Module, weights: Tensor | None, biases: Tensor | None, x: Tensor
    ) -> Tensor:
        self._round_in_place(x)
        outputs = []
        for number, part in enumerate(x.chunk(len(self._variants))):
            for name, vectors in (("weight", weights), ("bias", biases)):
                if vectors is not None:
                    setattr(norm, name, nn.Parameter(vectors[number], requires_grad=False))
            outputs.append(type(norm).forward(norm, part))
        return torch.cat(outputs)

    def _multiply(self, pieces: list[_Piece], biases: Tensor | None, x: Tensor) -> Tensor:
        stacked = x.reshape(len(self._variants), -1, x.shape[-1])
        y = x.new_empty(*stacked.shape[:2], sum(len(piece.places) for piece in pieces))
        for piece in pieces:
            format = self._source.scheme.format_of(piece.tensor)
            inputs = [
                self._input(part, variant, format)
                for part, variant in zip(stacked, self._variants, strict=True)
            ]
            for rows, exact, engine in self._blocks(piece, format is not None):
                places = piece.places[rows.start : rows.stop]
                for number, variant in enumerate(self._variants):
                    y[number].index_copy_(
                        1, places, inputs[number] @ (engine if variant.quantized else exact).T
                    )
                self._advance(exact.numel() * stacked.shape[1])
        if biases is not None:
            y += biases[:, None]
        self._round_in_place(y)
        if self._cache_dtype.itemsize == 1:
            self._round_as_cached(y, pieces)
        return y.view(*x.shape[:-1], -1)

    def _blocks(self, piece: _Piece, quantized: bool) -> Iterator[tuple[range, Tensor, Tensor]]:
        size = _BLOCK_VALUES * (8 if self._device.type == "cuda" else 1)
        for rows in reading.row_blocks(range(len(piece.places)), piece.view.shape[1], size):
            engine = (
                torch.from_numpy(self._source.dequantized(piece.tensor, rows)).to(self._device)
                if quantized
                else None
            )
            if engine is not None and piece.view.scales:  # the source has no other weights
                yield rows, engine, engine
                continue
            exact = loading.load(piece.view, rows, self._device)
            if engine is None and piece.view.dtype != self._source.checkpoint.spec.dtype:
                engine = exact.to(self._dtype).float()
            yield rows, exact, exact if engine is None else engine

    def _input(self, x: Tensor, variant: Variant, format: WeightFormat | None) -> Tensor:
        if not variant.rounded:
            return x
        x = x.to(self._dtype).float()
        if format and format.activations:
            return fake_quantize(x, getattr(torch, storage_dtype(format.activations)))
        return x

    def _round_in_place(self, x: Tensor) -> None:
        for part, variant in zip(x.chunk(len(self._variants)), self._variants, strict=True):
            if variant.rounded:
                part.copy_(part.to(self._dtype))

    def _round_as_cached(self, y: Tensor, pieces: list[_Piece]) -> None:
        layers = self._source.checkpoint.spec.layers
        for part, variant in zip(y, self._variants, strict=True):
            for piece in pieces:
                if variant.rounded and piece.tensor.module in ("k", "v"):
                    size = layers[piece.tensor.layer or 0].mixer.head_dim
                    heads = part[:, piece.places].reshape(-1, size)
                    part[:, piece.places] = fake_quantize(heads, self._cache_dtype).view(
                        len(part), -1
                    )


def _empty_model(family: Family, config: Config, device: torch.device) -> Any:
    """A class that ships with transformers, with its buffers and without its parameters."""
    kept = {
        key: value
        for key, value in copy.deepcopy(config).items()
        if key not in _IGNORED_KEYS and not key.startswith("_") and "implementation" not in key
    }
    settings = transformers.AutoConfig.for_model(
        **kept, pad_token_id=None, tie_word_embeddings=False
    )
    attention = family.reference_attention or blocked_attention.IMPLEMENTATION
    with register_module_parameter_registration_hook(_on_meta):  # type: ignore[arg-type]
        model = transformers.AutoModelForCausalLM.from_config(
            settings, trust_remote_code=False, attn_implementation=attention
        )  # type: ignore[no-untyped-call]
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    return model.eval()


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(parameter.to("meta"), requires_grad=False)
