"""The reference: transformers' own model in float32, with its weights read as they are reached.

It runs several variants of the weights at once, stacked along the batch.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from shardwright.checkpoints import loading, reading
from shardwright.checkpoints.convert import bare_name
from shardwright.checkpoints.stored import View
from shardwright.kernels.linear import fake_quantize
from shardwright.models import tensors
from shardwright.models.families import family_of, llama
from shardwright.quantization.quantized import QuantizedCheckpoint
from shardwright.system.progress import Advance
from shardwright.validation import equivalents

_BLOCK_VALUES = 1 << 21


@dataclass(frozen=True)
class Variant:
    quantized: bool
    """It has the engine's weights, dequantized, in place of the source's."""
    rounded: bool
    """It rounds activations where a plain implementation in the engine's precisions would."""


@dataclass(frozen=True)
class _Piece:
    """A canonical tensor, and the rows that it has in a parameter of the reference."""

    tensor: tensors.Tensor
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
        self._source, self._variants, self._device, self._advance = (
            source,
            variants,
            device,
            advance,
        )
        spec, config = source.checkpoint.spec, source.checkpoint.config
        self._dtype, self._cache_dtype = getattr(torch, spec.dtype), getattr(torch, cache_dtype)
        own_config = family_of(config).transformers_config
        settings = own_config(config) if own_config else llama.config_of(spec, length)
        self._model = _empty_model(settings | {"tie_word_embeddings": False})
        self._extras = {} if own_config else equivalents.adapt(self._model, spec, length, device)
        self.name = f"transformers {transformers.__version__} {type(self._model).__name__}"
        self.name += "" if own_config else equivalents.description(spec)
        self._fill(self._pieces(by_stored_name=own_config is not None))

    @torch.inference_mode()
    def hidden_states(self, windows: Tensor) -> Tensor:
        """[variants, windows, tokens, hidden], after the last norm."""
        ids = windows.to(self._device).repeat(len(self._variants), 1)
        hidden: Tensor = self._model.base_model(input_ids=ids, use_cache=False, **self._extras)[0]
        return hidden.view(len(self._variants), *windows.shape, -1)

    @torch.inference_mode()
    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._model.get_output_embeddings()(hidden)
        return logits

    def _pieces(self, by_stored_name: bool) -> dict[str, list[_Piece]]:
        """Rows go back where the checkpoint had them, so a wrong mapping of ours shows."""
        checkpoint, pieces = self._source.checkpoint, defaultdict(list)
        for tensor in tensors.model_tensors(checkpoint.spec):
            view = checkpoint.views[tensor.name]
            rows = range(view.shape[0])
            if by_stored_name and tensor.axes[0] != "vocab":
                name, places = view.name, reading.stored_rows(view, rows)
            else:
                module = "<tokens>" if tensor.module == "tokens" else llama.NAMES[tensor.module]
                name, places = (
                    f"{str(module).format(tensor.layer)}.{tensor.kind}",
                    np.arange(len(rows)),
                )
            pieces[name].append(_Piece(tensor, view, torch.from_numpy(places).to(self._device)))
        return pieces

    def _fill(self, pieces: dict[str, list[_Piece]]) -> None:
        embedding = self._model.get_input_embeddings()
        for full_name, module in list(self._model.named_modules()):
            name = "<tokens>" if module is embedding else bare_name(full_name)
            if type(module).__name__.endswith("RotaryEmbedding"):  # its buffers were made empty too
                self._model.set_submodule(full_name, type(module)(module.config).to(self._device))
            if not isinstance(getattr(module, "weight", None), Tensor):
                continue
            weights = pieces.pop(f"{name}.weight")
            biases = self._vectors(pieces.pop(f"{name}.bias", []))
            if isinstance(module, nn.Embedding):
                module.forward = partial(loading.look_up, weights[0].view)  # type: ignore[method-assign]
            elif module.weight.ndim == 2:
                module.forward = partial(self._multiply, weights, biases)
            else:
                module.forward = partial(self._normalize, module, self._vectors(weights), biases)
        assert not pieces, f"the reference has no place for {list(pieces)}"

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
            quantized = self._source.scheme.applies_to(piece.tensor)
            inputs = [
                self._input(part, variant, quantized)
                for part, variant in zip(stacked, self._variants, strict=True)
            ]
            for rows, exact, engine in self._blocks(piece, quantized):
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

    def _input(self, x: Tensor, variant: Variant, quantized: bool) -> Tensor:
        if not variant.rounded:
            return x
        x = x.to(self._dtype).float()
        if quantized and self._source.scheme.quantizes_activations:
            return fake_quantize(x, getattr(torch, self._source.scheme.storage))
        return x

    def _round_in_place(self, x: Tensor) -> None:
        for part, variant in zip(x.chunk(len(self._variants)), self._variants, strict=True):
            if variant.rounded:
                part.copy_(part.to(self._dtype))

    def _round_as_cached(self, y: Tensor, pieces: list[_Piece]) -> None:
        size = self._source.checkpoint.spec.head_dim
        for part, variant in zip(y, self._variants, strict=True):
            for piece in pieces:
                if variant.rounded and piece.tensor.module in ("k", "v"):
                    heads = part[:, piece.places].reshape(-1, size)
                    part[:, piece.places] = fake_quantize(heads, self._cache_dtype).view(
                        len(part), -1
                    )


def _empty_model(settings: dict[str, Any]) -> Any:
    """Only classes that ship with transformers are used."""
    ignored = (
        "auto_map",
        "architectures",
        "dtype",
        "torch_dtype",
        "pad_token_id",
        "quantization_config",
    )
    kept = {
        key: value
        for key, value in settings.items()
        if key not in ignored and not key.startswith("_") and "implementation" not in key
    }
    config = transformers.AutoConfig.for_model(**kept, pad_token_id=None)
    # In transformers 5.17, Falcon's eager attention adds ALiBi twice.
    attention = "sdpa" if config.model_type == "falcon" else "eager"
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, trust_remote_code=False, attn_implementation=attention
        )  # type: ignore[no-untyped-call]
    return model.eval()
