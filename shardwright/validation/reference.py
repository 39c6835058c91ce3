"""The reference: transformers' own model in float32, a layer at a time.

Its weights are read as they are reached, so its memory does not grow with the model.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardwright.validation import blocked_attention, publishers
from shardwright.validation.experts import ExpertsRunner, experts_of
from shardwright.validation.matrices import Matrix
from shardwright.validation.parameters import Parameter, Parameters
from shardwright.validation.rounding import Rounding
from shardwright.validation.source_config import Config
from shardwright.validation.weight_cache import WeightCache

LINEARS = (nn.Linear, Conv1D)


class StopLayer(Exception):
    """Ends a forward pass once what was wanted of it is known."""


@dataclass
class Pass:
    """Sequences on their way through the model."""

    is_real: Tensor | None
    """[sequences, tokens] for a pass beside the engine, whose weights it then has. Its batch holds
    each sequence twice: the second half is rounded. None for the source's weights, exactly."""
    arguments: list[tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)
    """What the model hands each layer beside the residual stream."""

    @property
    def beside_engine(self) -> bool:
        return self.is_real is not None


class Reference:
    def __init__(
        self,
        model: Any,
        config: Config,
        parameters: Parameters,
        rounding: Rounding,
        device: torch.device,
    ) -> None:
        self.name = f"transformers {transformers.__version__} {type(model).__name__}"
        self.parameters, self.rounding, self.device = parameters, rounding, device
        self.rope_scales_past = _rope_scales_past(model.config)
        """The length past which rope's frequencies depend on the sequence's."""
        self._model, self._config, self._weights = model, config, WeightCache(device)
        if publishers.lacks_class(config):
            self.name += publishers.description(config)
            self.rope_scales_past = publishers.rope_scales_past(config) or self.rope_scales_past
        base = model.base_model
        self.layers: nn.ModuleList = base.layers if hasattr(base, "layers") else base.h
        self.names = {module: name for name, module in model.named_modules()}
        self.has_attention_interface = (
            model.config._attn_implementation == blocked_attention.IMPLEMENTATION
        )
        self._pass, self._returns_tuple = Pass(None), False
        self._found: dict[tuple[str, int | None], Parameter] = {}
        self._installed: set[nn.Module] = set()
        self._stored = set(model.state_dict())
        self.experts = ExpertsRunner(self._load_expert, rounding)
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                module.forward = partial(self._embed, module)  # type: ignore[method-assign]
            elif isinstance(module, LINEARS):
                module.forward = partial(self._multiply, module)  # type: ignore[method-assign]
        for router, experts in experts_of(model):
            self.experts.attach(router, experts)

    def start(self, ids: Tensor, own: Pass, rope_length: int | None = None) -> Tensor:
        """The first layer's input. The model runs with its layers skipped, for their arguments."""
        inputs: list[Tensor] = []
        length = rope_length or ids.shape[1]

        def skip(hidden: Tensor, *arguments: Any, **options: Any) -> Tensor:
            if publishers.lacks_class(self._config):
                publishers.layer_options(self._config, self._model.config, options, length)
            inputs.append(hidden)
            own.arguments.append((arguments, options))
            if len(inputs) == len(self.layers):
                raise StopLayer
            return inputs[0]

        with self._without_layers(own, skip), self._rope_at(length), suppress(StopLayer):
            self._model.base_model(input_ids=ids.to(self.device), use_cache=False)
        return inputs[0]

    def run_layer(self, number: int, hidden: Tensor, own: Pass) -> Tensor:
        layer, (arguments, options) = self.layers[number], own.arguments[number]
        if own.beside_engine and self.has_attention_interface and not hasattr(layer, "linear_attn"):
            options = options | {"as_cached": self._as_cached}
        self._enter(own, layer.modules())
        output = layer(hidden, *arguments, **options)
        self._returns_tuple = isinstance(output, tuple)
        result: Tensor = output[0] if self._returns_tuple else output
        return result

    def logits(self, hidden: Tensor, own: Pass) -> Tensor:
        """From the last layer's [tokens, hidden], by the model's own norm, head, cap and scale."""
        output = (hidden[:, None],) if self._returns_tuple else hidden[:, None]
        ids = hidden.new_zeros(len(hidden), 1, dtype=torch.long)
        with self._without_layers(own, lambda *arguments, **options: output):
            logits: Tensor = self._model(input_ids=ids, use_cache=False).logits
        return logits[:, 0]

    def forget_weights(self) -> None:
        self._weights.clear()
        self._found.clear()
        for module in self._installed:
            for name, value in self._vectors_of(module):
                _set(module, name, value.to("meta"))
        self._installed.clear()

    def matrix_of(self, linear: nn.Module) -> Matrix:
        """A linear layer's weight in the engine."""
        return self._parameter(linear, "weight").engine

    @contextmanager
    def _without_layers(self, own: Pass, stand_in: Callable[..., Any]) -> Iterator[None]:
        inside = set(self.layers.modules())
        self._enter(own, (module for module in self.names if module not in inside))
        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(patch.object(layer, "forward", stand_in))
            yield

    @contextmanager
    def _rope_at(self, length: int) -> Iterator[None]:
        """As the engine does, keep the frequencies of the length at the sequence's prefill."""
        if _rope_scales_past(self._model.config) is None:
            yield
            return
        rotary = self._model.base_model.rotary_emb
        unused = copy.deepcopy(rotary)

        def forward(x: Tensor, position_ids: Tensor, *arguments: Any, **options: Any) -> Any:
            fixed = copy.deepcopy(unused)
            fixed(x, torch.full_like(position_ids, length - 1), *arguments, **options)
            types = fixed.rope_type
            fixed.rope_type = (
                "default" if isinstance(types, str) else dict.fromkeys(types, "default")
            )
            return fixed(x, position_ids, *arguments, **options)

        with patch.object(rotary, "forward", forward):
            yield

    def _enter(self, own: Pass, modules: Iterator[nn.Module]) -> None:
        """Give these modules their vectors and small matrices, in the pass's version."""
        self._pass, self.experts.is_real = own, own.is_real
        for module in modules:
            for name, empty in self._vectors_of(module):
                blocks = self._weights.blocks(self._version(self._parameter(module, name)))
                _set(module, name, torch.cat(list(blocks)).view(empty.shape))
                self._installed.add(module)

    def _vectors_of(self, module: nn.Module) -> list[tuple[str, Tensor]]:
        """Its stored tensors, but for those that are read in parts."""
        if isinstance(module, nn.Embedding) or self.experts.runs(module):
            return []
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        return [
            (name, value)
            for name, value in own
            if f"{self.names[module]}.{name}" in self._stored
            and not (name == "weight" and isinstance(module, LINEARS))
        ]

    def _parameter(self, module: nn.Module, name: str, expert: int | None = None) -> Parameter:
        key = f"{self.names[module]}.{name}", expert
        if key not in self._found:
            is_matrix = getattr(module, name).ndim == (2 if expert is None else 3)
            transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
            self._found[key] = self.parameters.get(*key, transposed=is_matrix and transposed)
        return self._found[key]

    def _version(self, parameter: Parameter) -> Matrix:
        return parameter.engine if self._pass.beside_engine else parameter.source

    def _load_expert(self, module: nn.Module, name: str, expert: int) -> tuple[Tensor, Parameter]:
        parameter = self._parameter(module, name, expert)
        return torch.cat(list(self._weights.blocks(self._version(parameter)))), parameter

    def _embed(self, embedding: nn.Embedding, ids: Tensor) -> Tensor:
        """The module's own forward pass, which may scale, on a table of only the rows in use."""
        table = self._version(self._parameter(embedding, "weight"))
        distinct, where = ids.unique(return_inverse=True)
        rows = [table.read(range(row, row + 1)) for row in distinct.tolist()]
        _set(embedding, "weight", torch.cat(rows).to(self.device).float())
        return type(embedding).forward(embedding, where)

    def _multiply(self, linear: nn.Linear | Conv1D, x: Tensor) -> Tensor:
        parameter, is_real = self._parameter(linear, "weight"), self._pass.is_real
        matrix, rows = self._version(parameter), x.reshape(-1, x.shape[-1])
        outputs = linear.nf if isinstance(linear, Conv1D) else linear.out_features
        real = None
        if is_real is not None and len(rows) == 2 * is_real.numel():
            real = is_real.flatten().repeat(2)
            rows = rows[real]  # a copy, without the padding
            half = slice(len(rows) // 2, None)
            rows[half] = self.rounding.multiplied(rows[half], parameter.format)
        y = self._weights.multiply(rows, matrix, outputs)
        if linear.bias is not None:
            y += linear.bias
        if real is not None:
            y[half] = self.rounding.stored(y[half])
            if len(y) < len(real):
                y = y.new_zeros(len(real), outputs).index_put_((real,), y)
        return y.view(*x.shape[:-1], outputs)

    def _as_cached(self, heads: Tensor) -> Tensor:
        if self.rounding.cache_dtype.itemsize > 1:
            return heads
        exact, rounded = heads.chunk(2)
        return torch.cat([exact, self.rounding.cached(rounded)])


def _set(module: nn.Module, name: str, value: Tensor) -> None:
    is_parameter = isinstance(getattr(module, name), nn.Parameter)
    setattr(module, name, nn.Parameter(value, requires_grad=False) if is_parameter else value)


def _rope_scales_past(config: Any) -> int | None:
    given = getattr(config, "rope_parameters", None) or {}
    for rope in [one for one in given.values() if isinstance(one, dict)] or [given]:
        if rope.get("rope_type") == "dynamic":
            return int(config.max_position_embeddings)
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
    return None
