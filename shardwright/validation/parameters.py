"""The reference's parameters, each in two versions: the source's, and the one the engine has.

Stored names become parameters by transformers' own conversion mapping. What the quantize stage has
changed goes back where convert found it first, so a wrong mapping of ours still shows.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as conversion
from transformers.conversion_mapping import get_model_conversion_mapping

from shardwright.checkpoints import raw
from shardwright.checkpoints.names import bare_name
from shardwright.checkpoints.stored import View
from shardwright.formats.weights import WeightFormat
from shardwright.models.tensors import TensorSpec
from shardwright.quantization.quantized import QuantizedCheckpoint
from shardwright.system.errors import ShardwrightError
from shardwright.validation import publishers
from shardwright.validation.matrices import Matrix, as_stored, joined
from shardwright.validation.source import SourceTensors
from shardwright.validation.source_config import Config

HEAD = "lm_head.weight"

_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")
_STACKING = (conversion.MergeModulelist, conversion.Concatenate)


@dataclass(frozen=True)
class Parameter:
    source: Matrix
    engine: Matrix
    """It is `source` itself if the engine has the same values."""
    format: WeightFormat | None
    """The engine's, if it is quantized."""


class Parameters:
    def __init__(
        self,
        model: Any,
        config: Config,
        stored: SourceTensors,
        engine: QuantizedCheckpoint,
        insists_on_tying: bool,
    ) -> None:
        self._model, self._config, self._stored, self._engine = model, config, stored, engine
        self._sources = {} if publishers.lacks_class(config) else _sources(model, stored.names)
        table = model.get_input_embeddings()
        name = next(name for name, module in model.named_modules() if module is table)
        self._embedding, self._insists_on_tying = f"{bare_name(name)}.weight", insists_on_tying
        self._spec = engine.checkpoint.spec
        self._tensors: dict[str, list[TensorSpec]] = defaultdict(list)
        for tensor in self._spec.tensors():
            if tensor.role == "head":  # a tied model stores it under the embedding's name
                self._head = tensor
            else:
                self._tensors[engine.checkpoint.views[tensor.name].name].append(tensor)

    def get(self, name: str, expert: int | None = None, transposed: bool = False) -> Parameter:
        """`name` is the model's, and `transposed` says that it holds [inputs, outputs]."""
        name, sources, engines = bare_name(name), [], []
        formats: list[WeightFormat | None] = []
        for stored_name, member, arrange in self._stored_as(name, expert):
            is_apart = expert is not None and member is None  # each is then an nn.Linear
            matrix = self._stored.matrix(stored_name, member, transposed and not is_apart)
            tensors = self._tensors.get(stored_name) or self._tensors[_any_expert(stored_name)]
            if name == HEAD:
                tensors = []
            start = (expert or 0) * matrix.shape[0]
            sources.append(arrange(matrix))
            changed = self._as_in_engine(matrix, tensors, start)
            engines.append(sources[-1] if changed is matrix else arrange(changed))
            formats += map(self._engine.scheme.format_of, tensors)
        source = joined(sources)
        engine = source if engines == sources else joined(engines)
        if name == HEAD:
            formats = [self._engine.scheme.format_of(self._head)]
            if self._is_changed(self._head):
                engine = self._changed(self._head)
            elif self._engine.checkpoint.views[self._head.name].dtype != self._spec.dtype:
                engine = source if formats[0] else self._cast(source)
        return Parameter(source, engine, next(filter(None, formats), None))

    def stored_rows(self, name: str) -> dict[TensorSpec, tuple[Tensor, Tensor]]:
        """For each canonical tensor in a parameter: its places there, and its rows at them."""
        found, offset = {}, 0
        for stored_name, _, arrange in self._stored_as(bare_name(name), None):
            height = 0
            for tensor in self._tensors[stored_name]:
                rows = self._canonical_rows(tensor)
                numbers = Matrix((len(rows), 1), partial(_lines, rows[:, None]))
                own = arrange(numbers).whole().flatten().long()
                places, height = (own >= 0).nonzero().flatten(), len(own)
                if len(places):
                    found[tensor] = offset + places, own[places]
            offset += height
        return found

    def _stored_as(
        self, name: str, expert: int | None
    ) -> list[tuple[str, int | None, Callable[[Matrix], Matrix]]]:
        """The stored tensors that it stacks: name, expert within it, and how it is rearranged."""
        ends = [self._embedding] if self._insists_on_tying else [name]
        candidates = [*ends, self._embedding, HEAD] if name in (HEAD, self._embedding) else [name]
        for candidate in candidates:
            if publishers.lacks_class(self._config):
                stored, arrange = publishers.stored_as(candidate, self._config, self._model.config)
                if stored in self._stored.names:
                    return [(stored, None, arrange)]
            elif whole := self._sources.get((candidate, None)):
                return [(whole[0], expert, _unchanged)]
            elif parts := self._sources.get((candidate, expert)):
                return [(parts[n], None, _unchanged) for n in sorted(parts)]
        raise ShardwrightError(
            f"transformers' {type(self._model).__name__} has {name}, which the checkpoint lacks, "
            "so the engine cannot be validated. until=build publishes it unchecked."
        )

    def _as_in_engine(self, matrix: Matrix, tensors: list[TensorSpec], start: int) -> Matrix:
        """`matrix` has the rows from `start` on of the stored tensor that holds `tensors`."""
        views = self._engine.checkpoint.views
        is_cast = any(
            not (tensor.float32 or self._engine.scheme.format_of(tensor))
            and views[tensor.name].dtype != self._spec.dtype
            for tensor in tensors
        )
        plain = self._cast(matrix) if is_cast else matrix
        if not (changed := list(filter(self._is_changed, tensors))):
            return plain
        height, width = matrix.shape
        pieces = [(self._changed(one), self._canonical_rows(one, start, height)) for one in changed]

        def read(rows: range) -> Tensor:
            block = None
            for engine, canonical in pieces:
                own = canonical[rows.start : rows.stop]
                if (is_own := own >= 0).all():
                    return engine.pick(own).whole()
                if is_own.any():
                    block = plain.read(rows).float() if block is None else block
                    block[is_own] = engine.pick(own[is_own]).whole()
            return plain.read(rows) if block is None else block

        return Matrix((height, width), read)

    def _canonical_rows(self, tensor: TensorSpec, start: int = 0, count: int = 0) -> Tensor:
        """For rows of its stored tensor, by default all: which row of `tensor` each is, or -1."""
        view = self._engine.checkpoint.views[tensor.name]
        own = tensor.expert_rows(start // count) if tensor.experts else range(view.shape[0])
        wanted = own
        while view.computed:  # merged or dequantized: the rows are those of what it is made from
            view, wanted, start = view.computed[0].base, range(len(own)), 0
        places = torch.from_numpy(raw.stored_rows(view, wanted)) - start
        rows = torch.full((count or (view.rows.total if view.rows else view.shape[0]),), -1)
        rows[places] = torch.arange(own.start, own.stop)
        return rows

    def _is_changed(self, tensor: TensorSpec) -> bool:
        return self._engine.view(tensor) != self._engine.checkpoint.views[tensor.name]

    def _changed(self, tensor: TensorSpec) -> Matrix:
        if not self._engine.scheme.format_of(tensor):
            view: View = self._engine.view(tensor)
            return as_stored(view.pieces[0])
        return Matrix(
            (tensor.shape[0], tensor.shape[1]),
            lambda rows: torch.from_numpy(self._engine.dequantized(tensor, rows)),
        )

    def _cast(self, matrix: Matrix) -> Matrix:
        dtype = getattr(torch, self._spec.dtype)
        return Matrix(matrix.shape, lambda rows: matrix.read(rows).to(dtype))


def _sources(model: Any, names: set[str]) -> dict[tuple[str, int | None], dict[int, str]]:
    """The stored names, in their order, of each parameter or of one expert in it."""
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    renamings = [one for one in transforms if isinstance(one, conversion.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, conversion.WeightConverter)]
    # Quantized releases store experts one by one, also in families whose mapping does not say so.
    stack = conversion.MergeModulelist(dim=0), conversion.Concatenate(dim=1)
    for parts, target in ((["gate_proj", "up_proj"], "gate_up_proj"), (["down_proj"], "down_proj")):
        patterns = [f".experts.*.{part}.weight" for part in parts]
        converters.append(conversion.WeightConverter(patterns, f".experts.{target}", list(stack)))
    found: dict[tuple[str, int | None], dict[int, str]] = defaultdict(dict)
    for name in names:
        key = f"{model.base_model_prefix}.{name}"
        for renaming in renamings:
            key, _ = renaming.rename_source_key(key)
        expert, place = None, 0
        for converter in converters:
            converted, pattern = converter.rename_source_key(key)
            number = _EXPERT.search(key)
            if pattern and number and all(isinstance(op, _STACKING) for op in converter.operations):
                key, expert, place = (
                    converted,
                    int(number[0]),
                    converter.source_patterns.index(pattern),
                )
                break
        found[bare_name(key), expert][place] = name
    return dict(found)


def _any_expert(name: str) -> str:
    return _EXPERT.sub("*", name)


def _unchanged(matrix: Matrix) -> Matrix:
    return matrix


def _lines(tensor: Tensor, rows: range) -> Tensor:
    return tensor[rows.start : rows.stop]
