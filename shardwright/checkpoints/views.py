"""Finding a canonical tensor among a checkpoint's, in whichever layout it was saved."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardwright.checkpoints.quantized import QuantizedMatrices
from shardwright.checkpoints.stored import View
from shardwright.models.origins import Origin, Rows
from shardwright.models.tensors import TensorSpec
from shardwright.system.errors import ShardwrightError

TOKENS, LOGITS = "embedding.tokens.weight", "head.logits.weight"


class Finder:
    def __init__(
        self, stored: Mapping[str, View], quantized: QuantizedMatrices, cuts_vocab: bool
    ) -> None:
        """With `cuts_vocab`, the user has asked for the embedding's padding to be cut off."""
        self._stored, self._quantized, self._cuts_vocab = stored, quantized, cuts_vocab

    def layout(self, origins: Sequence[Origin]) -> Origin:
        """The first that the checkpoint has. With none, errors speak of the published one."""
        for origin in origins:
            first = origin.of_expert(0)
            if (name := first.name("weight")) in self._stored or self._quantized.has(name):
                return origin
        return origins[0]

    def members(self, tensor: TensorSpec, origin: Origin) -> list[View]:
        """The tensor, or one view for each of its experts."""
        if not tensor.experts:
            found = [self._view(tensor, origin)]
        elif origin.stacked:
            found = self._unstacked(tensor, origin)
        else:
            found = [self._view(tensor, origin.of_expert(n)) for n in range(tensor.experts)]
        return [self._picked(view, tensor, origin) for view in found]

    def _view(self, tensor: TensorSpec, origin: Origin) -> View:
        if len(tensor.shape) == 2 and self._quantized.has(name := origin.name("weight")):
            return self._quantized.view(name)
        view = self._float_view(origin.name(tensor.kind))
        if origin.depthwise and len(view.shape) == 3 and view.shape[1] == 1:
            return replace(view, pieces=tuple(p.select(axis=1, index=0) for p in view.pieces))
        return _transposed(view) if origin.transposed else view

    def _unstacked(self, tensor: TensorSpec, origin: Origin) -> list[View]:
        if len(tensor.shape) == 2 and self._quantized.has(name := origin.name("weight")):
            return self._quantized.stacked_views(name, tensor.experts, origin.transposed)
        stack = self._float_view(origin.name(tensor.kind))
        if stack.shape[:1] != (tensor.experts,) or len(stack.shape) != len(tensor.shape) + 1:
            raise ShardwrightError(
                f"{stack.name} has the shape {stack.shape}, but the config gives {tensor.experts} "
                "experts. Check that the config belongs to these weights."
            )
        (piece,) = stack.pieces
        views = [View(stack.name, (piece.select(0, n),)) for n in range(tensor.experts)]
        return [_transposed(view) for view in views] if origin.transposed else views

    def _picked(self, view: View, tensor: TensorSpec, origin: Origin) -> View:
        """The rows that belong to the tensor, once the shape is seen to be the config's."""
        shape, rows = tensor.member_shape, origin.rows
        by_vocab = tensor.layer is None and tensor.name in (TOKENS, LOGITS)
        if by_vocab and self._cuts_vocab and view.shape[:1] > shape[:1]:
            rows = Rows(view.shape[0], 0, shape[:1], (1,))
        expected = (rows.total if rows else shape[0], *shape[1:])
        if view.shape != expected:
            remedy = "Set model.vocab_size, or check" if by_vocab else "Check"
            raise ShardwrightError(
                f"{view.name} has the shape {view.shape}, but the config gives {expected}. "
                f"{remedy} that the config belongs to these weights and that no file is missing."
            )
        if rows is None and not origin.norm_head:
            return view
        return replace(view.with_rows(rows), norm_head=origin.norm_head)

    def _float_view(self, name: str) -> View:
        if name not in self._stored:
            prefixed = next((other for other in self._stored if other.endswith(f".{name}")), None)
            remedy = "Check that none of its files is missing."
            if prefixed and ".layers." not in f".{prefixed}".removesuffix(name):
                prefix = prefixed.removesuffix(name)
                remedy = f"It has {prefixed}: save it without the prefix {prefix}"
            raise ShardwrightError(f"The checkpoint lacks {name}. {remedy}")
        view = self._stored[name]
        if not view.is_float:
            raise ShardwrightError(
                f"{name} is stored as {view.dtype}, with no scales in a form that is read here. "
                "If it is quantized, use the float checkpoint that it was made from."
            )
        return view


def joined(members: Sequence[View]) -> View:
    """The experts' views as one, with each expert's rows after the last one's."""
    first, count = members[0], len(members)
    if count == 1:
        return first
    name = first.name.replace("experts.0.", "experts.*.")
    if computed := next((view.computed[0] for view in members if view.computed), None):
        floats = (view if view.computed else view.as_floats(computed.dtype) for view in members)
        return View(name, (), computed=tuple(view.computed[0] for view in floats))
    for view in members:
        if _form(view) != _form(first):
            raise ShardwrightError(
                f"{view.name} is not stored like {first.name}. A layer's experts must all have "
                "one dtype, and be quantized alike."
            )
    rows = first.rows and Rows(
        total=count * first.rows.total,
        start=first.rows.start,
        shape=(count, *first.rows.shape),
        strides=(first.rows.total, *first.rows.strides),
    )
    return View(
        name=name,
        pieces=tuple(piece for view in members for piece in view.pieces),
        rows=rows,
        scales=first.scales and joined([view.scales for view in members if view.scales]),
        zeros=first.zeros and joined([view.zeros for view in members if view.zeros]),
        format=first.format,
        global_scales=first.global_scales
        and joined([view.global_scales for view in members if view.global_scales]),
        reciprocal=first.reciprocal,
    )


def differ(first: View, second: View) -> bool:
    if first.pieces == second.pieces:
        return False
    from shardwright.checkpoints.reading import equal  # it needs numpy

    return not equal(first, second)


def _form(view: View) -> tuple[str, bool, bool]:
    return view.dtype, view.scales is None, view.reciprocal


def _transposed(view: View) -> View:
    return replace(view, pieces=tuple(piece.transposed() for piece in view.pieces))
