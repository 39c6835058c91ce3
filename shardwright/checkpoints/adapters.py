"""A PEFT adapter's tensors, matched with the model's: replacements, and low-rank updates."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

from shardwright.checkpoints import names, pickles, safetensors, selection
from shardwright.checkpoints.adapter_config import read_lora_config, refuse_adapter
from shardwright.checkpoints.source import AdapterFiles
from shardwright.checkpoints.stored import LowRank, Stored, View
from shardwright.checkpoints.views import differ
from shardwright.formats.dtypes import Dtype
from shardwright.models.families.keys import Config
from shardwright.models.origins import Origin
from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import TensorSpec
from shardwright.system.errors import ShardwrightError

# Two adapted parameters of one module nest: the inner one's tensors are under `base_layer`.
_FACTOR = re.compile(r"(?P<module>.+?)(?P<nest>(\.base_layer)*)\.lora_(?P<part>.+)")
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save|default)(?=\.|$)")
_PARTS = {
    "A.weight": "a",
    "B.weight": "b",
    "B.bias": "bias",
    "embedding_A": "embedding_a",
    "embedding_B": "embedding_b",
    "magnitude_vector": "lengths",
    "magnitude_vector.weight": "lengths",
}
_CHECK_BASE = "Check that model.source is the model that it was trained on."


@dataclass
class _Factors:
    """The LoRA of one module or parameter."""

    full_name: str
    tensors: dict[str, Stored] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)

    def take(self, part: str, shape: tuple[int, ...]) -> Stored:
        found = self.tensors.get(part)
        if found is None or found.shape != shape:
            name = next(name for name, short in _PARTS.items() if short == part)
            state = f"has the shape {found.shape}" if found else "is missing"
            raise ShardwrightError(
                f"The adapter's {self.full_name}.lora_{name} {state}, but the model and "
                f"adapter_config.json give {shape}. {_CHECK_BASE}"
            )
        self.used.add(part)
        return found


class Adapter:
    def __init__(self, files: AdapterFiles, published: Config) -> None:
        self.config = read_lora_config(files.folder / selection.ADAPTER_CONFIG)
        reader = safetensors if files.weights.endswith(".safetensors") else pickles
        header = reader.read_header(files.folder / files.weights)
        skipped = selection.skipped_tensors(map(names.bare_name, header), published)
        self._replacements: dict[str, View] = {}
        """Tensors that were saved whole, by their names in the checkpoint."""
        self._factors: dict[str, dict[str, _Factors]] = defaultdict(dict)  # by module and nesting
        for key, stored in header.items():
            if names.bare_name(key) not in skipped and ".original_module." not in key:
                self._add(key, stored)
        if not (self._factors or self._replacements):
            raise ShardwrightError(f"{files.folder / files.weights} holds nothing for this model.")

    def replace_tensors(
        self, stored: dict[str, View], spec: ModelSpec, tokens: str, head: str, notes: list[str]
    ) -> ModelSpec:
        """Put those that were saved whole into `stored`. That can resize or untie the model.

        `tokens` and `head` are the names of the embedding and the head.
        """
        if spec.tied and (table := stored.get(tokens) or stored.get(head)):
            stored |= {name: replace(table, name=name) for name in (tokens, head)}
        for name, view in self._replacements.items():
            if name not in stored or not stored[name].is_float:
                raise _no_place(name)
            stored[name] = view
        table = self._replacements.get(tokens)
        if table and len(table.shape) == 2 and table.shape[0] != spec.vocab:
            notes.append(f"The adapter has {table.shape[0]} tokens, and its base {spec.vocab}.")
            spec = replace(spec, vocab=table.shape[0])
        if not spec.tied or tokens not in stored:
            return spec
        embedding, logits = (name.removesuffix(".weight") for name in (tokens, head))
        if self.config.ensure_weight_tying and (table or embedding in self._factors):
            self._factors.pop(logits, None)  # it is the embedding's, transposed
        elif self._factors.keys() & {embedding, logits} or differ(stored[tokens], stored[head]):
            notes.append("The adapter makes the head differ from the embedding, so both are kept.")
            return replace(spec, tied=False)
        return spec

    def merged(
        self, tensor: TensorSpec, origins: Sequence[Origin], members: list[View], dtype: Dtype
    ) -> list[View]:
        """A tensor's view, or those of its experts. PEFT may use any of its layouts' names."""
        dtype = "float32" if tensor.float32 else dtype
        for origin in origins:
            updates = [self._update(tensor, origin, n, view) for n, view in enumerate(members)]
            if any(updates):
                return [
                    view.as_floats(dtype, update)
                    for view, update in zip(members, updates, strict=True)
                ]
        return members

    def check_all_used(self) -> None:
        for factors in (one for nested in self._factors.values() for one in nested.values()):
            if unused := factors.tensors.keys() - factors.used:
                what = {"bias": "a bias", "lengths": "DoRA magnitudes"}.get(min(unused), "a LoRA")
                if factors.full_name.endswith("experts"):
                    self._refuse_old_parameters()
                raise _no_place(f"{what} for {factors.full_name}")

    def _refuse_old_parameters(self) -> None:
        version = tuple(map(int, re.findall(r"\d+", self.config.peft_version or "")[:2]))
        if version < (0, 19):
            refuse_adapter("target_parameters from before PEFT 0.19, which transposed them")

    def _add(self, key: str, stored: Stored) -> None:
        if stored.dtype not in get_args(Dtype):
            raise ShardwrightError(f"The adapter's {key} is {stored.dtype}, which is no float.")
        if (match := _FACTOR.fullmatch(key)) is None:
            name = names.bare_name(_WRAPPERS.sub("", key))
            self._replacements[name] = View(name, (stored,))
            return
        if (part := _PARTS.get(_WRAPPERS.sub("", match["part"]))) is None:
            refuse_adapter(f"a tensor named {key}")
        full_name = match["module"].removeprefix("base_model.model.")
        nested = self._factors[names.bare_name(full_name)]
        nested.setdefault(match["nest"], _Factors(full_name)).tensors[part] = stored

    def _update(
        self, tensor: TensorSpec, origin: Origin, expert: int, view: View
    ) -> LowRank | None:
        module, _, parameter = origin.of_expert(expert).name(tensor.kind).rpartition(".")
        if not (nested := list(self._factors.get(module, {}).values())):
            return None
        # Only the view knows of a vocabulary that is cut short.
        rows = view.rows if tensor.layer is None else origin.rows
        shape = (rows.total if rows else tensor.member_shape[0], *tensor.shape[1:])
        factors = nested[0]

        def by_row(stored: Stored) -> View:
            return View(f"The adapter's {factors.full_name}", (stored,), rows=rows)

        if len(shape) == 1:
            if parameter != "bias" or "bias" not in factors.tensors:
                return None
            scale = self.config.scale(factors.full_name)
            return LowRank(None, by_row(factors.take("bias", shape)), scale)
        if origin.stacked:
            return self._expert_update(nested, origin, tensor.experts, expert, shape)
        name = factors.full_name
        if any(
            f".{name}.weight".endswith(f".{one}") for one in self.config.target_parameters or ()
        ):
            name += ".weight"
        rank, lengths = self.config.rank(name), None
        if "embedding_a" in factors.tensors:  # it adds the transpose of B A
            if self.config.use_dora:
                refuse_adapter("use_dora on an embedding")
            a = factors.take("embedding_b", (shape[1], rank)).transposed()
            b = factors.take("embedding_a", (rank, shape[0])).transposed()
        else:
            a, b = factors.take("a", (rank, shape[1])), factors.take("b", (shape[0], rank))
            lengths = by_row(factors.take("lengths", shape[:1])) if self.config.use_dora else None
        return LowRank(by_row(a).with_rows(None), by_row(b), self.config.scale(name), lengths)

    def _expert_update(
        self,
        nested: list[_Factors],
        origin: Origin,
        experts: int,
        expert: int,
        shape: tuple[int, ...],
    ) -> LowRank | None:
        """Of a parameter that stacks all experts. Only their shapes tell a module's LoRAs apart."""
        for factors in nested:
            a, b = (factors.tensors.get(part) for part in "ab")
            if a and b and (*b.shape[:1], *a.shape[1:]) == shape:
                break
        else:
            return None
        if shape[0] == shape[1] and not origin.transposed:  # the shapes would not show it
            self._refuse_old_parameters()
        name = f"{factors.full_name}.{origin.name('weight').rpartition('.')[2]}"
        rank, label = self.config.rank(name), f"The adapter's {name}"
        a = factors.take("a", (experts * rank, shape[1]))  # its rows are [experts, rank]
        b = factors.take("b", (shape[0], rank * experts))  # its columns are [rank, experts]
        a = _split(a, axis=0, inner=rank).select(0, expert)
        b = _split(b, axis=1, inner=experts).select(2, expert)
        return LowRank(
            View(label, (a,)), View(label, (b,), rows=origin.rows), self.config.scale(name)
        )


def _no_place(what: str) -> ShardwrightError:
    return ShardwrightError(
        f"The adapter holds {what}, which the model has no place for. {_CHECK_BASE}"
    )


def _split(stored: Stored, axis: int, inner: int) -> Stored:
    """With one axis as two."""
    shape, strides = list(stored.shape), list(stored.strides)
    shape[axis : axis + 1] = shape[axis] // inner, inner
    strides[axis : axis + 1] = strides[axis] * inner, strides[axis]
    return replace(stored, shape=tuple(shape), strides=tuple(strides))
