"""The reference: transformers' own model in float32, with its weights read as they are reached.

It runs several variants of the weights at once, stacked along the batch.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from shardwright.checkpoints import reading
from shardwright.checkpoints.convert import bare_name
from shardwright.checkpoints.stored import View
from shardwright.kernels.linear import dequantize, round_rows
from shardwright.models import tensors
from shardwright.models.families import family_of, llama
from shardwright.pipelines.system.progress import Advance
from shardwright.quantization.scales import QuantizedCheckpoint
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
        settings = own_config(config) if own_config else equivalents.llama_config(spec, length)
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
            weights, bias = (
                pieces.pop(f"{name}.weight"),
                self._vector(pieces.pop(f"{name}.bias", [])),
            )
            if isinstance(module, nn.Embedding):
                module.forward = lambda ids, piece=weights[0]: self._look_up(ids, piece)  # type: ignore[method-assign,misc]
            elif module.weight.ndim == 2:
                module.forward = lambda x, weights=weights, bias=bias: self._multiply(
                    x, weights, bias
                )
            else:
                module.weight = self._vector(weights)
                if bias is not None:
                    module.bias = bias
                module.register_forward_pre_hook(lambda _, inputs: self._round_in_place(inputs[0]))
        assert not pieces, f"the reference has no place for {list(pieces)}"

    def _vector(self, pieces: list[_Piece]) -> nn.Parameter | None:
        if not pieces:
            return None
        vector = torch.empty(sum(len(piece.places) for piece in pieces), device=self._device)
        for piece in pieces:
            vector[piece.places] = self._read(piece, range(len(piece.places)))[:, 0]
        return nn.Parameter(vector, requires_grad=False)

    def _look_up(self, ids: Tensor, piece: _Piece) -> Tensor:
        distinct, where = ids.unique(return_inverse=True)
        return torch.cat([self._read(piece, range(row, row + 1)) for row in distinct.tolist()])[
            where
        ]

    def _multiply(self, x: Tensor, pieces: list[_Piece], bias: Tensor | None) -> Tensor:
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
        if bias is not None:
            y += bias
        self._round_in_place(y)
        if self._cache_dtype.itemsize == 1:
            self._round_as_cached(y, pieces)
        return y.view(*x.shape[:-1], -1)

    def _blocks(self, piece: _Piece, quantized: bool) -> Iterator[tuple[range, Tensor, Tensor]]:
        size = _BLOCK_VALUES * (8 if self._device.type == "cuda" else 1)
        for rows in reading.row_blocks(range(len(piece.places)), piece.view.shape[1], size):
            exact = engine = self._read(piece, rows)
            if quantized:
                engine = torch.from_numpy(self._source.dequantized(piece.tensor, rows)).to(
                    self._device
                )
            elif piece.view.dtype != self._source.checkpoint.spec.dtype:
                engine = exact.to(self._dtype).float()
            yield rows, exact, engine

    def _read(self, piece: _Piece, rows: range) -> Tensor:
        block = torch.from_numpy(reading.read(piece.view, rows))
        return (
            (block.view(torch.bfloat16) if block.dtype == torch.uint16 else block)
            .to(self._device)
            .float()
        )

    def _input(self, x: Tensor, variant: Variant, quantized: bool) -> Tensor:
        if not variant.rounded:
            return x
        x = x.to(self._dtype).float()
        if quantized and self._source.scheme.quantizes_activations:
            return dequantize(*round_rows(x, torch.float8_e4m3fn))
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
                    part[:, piece.places] = dequantize(*round_rows(heads, self._cache_dtype)).view(
                        len(part), -1
                    )


def _empty_model(settings: dict[str, Any]) -> Any:
    """Only classes that ship with transformers are used."""
    ignored = ("auto_map", "architectures", "dtype", "torch_dtype", "pad_token_id")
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
