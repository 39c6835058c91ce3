"""Routed experts in plain PyTorch: the definition, which every other kernel is tested against."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels import linear
from shardwright.kernels.linear import Bound
from shardwright.kernels.linear_cpu import bind_as_stored
from shardwright.kernels.operands import Linear, RoutedExperts, Routing

BoundExperts = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]
"""A function of the input, the shared expert's output and the residual."""


def bind(op: RoutedExperts[Tensor]) -> BoundExperts:
    def layers_of(index: int) -> list[Bound]:
        return [bind_as_stored(layer) for layer in expert_layers(op, index)]

    return partial(run, op=op, layers_of=layers_of)


def router_logits(x: Tensor, op: RoutedExperts[Tensor]) -> Tensor:
    """In float32."""
    return F.linear(_normed(x, op.router).float(), op.router.weight, op.router.bias)


def route(logits: Tensor, op: RoutedExperts[Tensor]) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, both [tokens, top_k]."""
    routing, logits = op.routing, logits[:, : op.count] * op.routing.logit_scale
    if routing.scoring == "softmax":
        scores, keys = logits.softmax(-1), logits
    else:
        scores = logits.sigmoid()
        keys = scores if op.correction is None else scores + op.correction
    if routing.top_groups < routing.groups:
        keys = _within_top_groups(keys, routing)
    chosen = keys.topk(routing.top_k).indices
    weights = scores.gather(1, chosen)
    if routing.renormalize:
        weights /= weights.sum(-1, keepdim=True) + 1e-20
    if op.expert_scale is not None:
        weights *= op.expert_scale[chosen]
    return chosen, weights * routing.scale


def activate(gate: Tensor, up: Tensor, op: RoutedExperts[Tensor]) -> Tensor:
    if op.clamp is None:
        assert op.up.activation
        return linear.ACTIVATIONS[op.up.activation](gate) * up
    gate, up = gate.clamp(max=op.clamp.limit), up.clamp(-op.clamp.limit, op.clamp.limit)
    return gate * torch.sigmoid(op.clamp.alpha * gate) * (up + 1)


def add_shared(
    y: Tensor, shared: Tensor | None, logits: Tensor, op: RoutedExperts[Tensor]
) -> Tensor:
    if shared is None:
        return y
    return y + (shared * logits[:, op.count :].sigmoid() if op.shared_gate else shared)


def run(
    x: Tensor,
    shared: Tensor | None,
    residual: Tensor | None,
    op: RoutedExperts[Tensor],
    layers_of: Callable[[int], Sequence[Bound]],
) -> Tensor:
    """`layers_of` gives the bound `expert_layers` of this rank's nth expert."""
    logits = router_logits(x, op)
    chosen, weights = route(logits, op)
    normed, y = _normed(x, op.up), torch.zeros_like(x, dtype=torch.float32)
    experts, order = chosen.flatten().sort(stable=True)
    experts, counts = experts.unique_consecutive(return_counts=True)
    sizes = counts.tolist()
    tokens, factors = (
        (order // chosen.shape[1]).split(sizes),
        weights.view(-1, 1)[order].split(sizes),
    )
    for expert, own, factor in zip(experts.tolist(), tokens, factors, strict=True):
        if expert not in op.own:
            continue
        up, down = layers_of(expert - op.own.start)
        inner = up(normed if len(own) == len(x) else normed[own], None)
        if op.clamp:
            gate, value = inner.float().chunk(2, dim=1)
            inner = activate(gate, value, op).to(x.dtype)
        if len(own) == len(x):
            y.addcmul_(down(inner, None), factor)
        else:
            y.index_add_(0, own, down(inner, None) * factor)
    y = add_shared(y, shared, logits, op)
    return (y if residual is None else y + residual).to(x.dtype)


def expert_layers(op: RoutedExperts[Tensor], index: int) -> tuple[Linear[Tensor], Linear[Tensor]]:
    """Copies of the up and down of this rank's nth expert. Any clamp is left to the caller."""
    count = len(op.own)
    up = _take(op.up, (index, count + index), of=2 * count)
    if op.clamp:
        up = replace(up, activation=None, gated=False)
    return up, _take(op.down, (index,), of=count)


def _take(stack: Linear[Tensor], indices: Sequence[int], of: int) -> Linear[Tensor]:
    """Some of the equal matrices that a layer stacks by rows, as a layer with no norm."""
    by_row: dict[str, Any] = {
        name: torch.cat([tensor.unflatten(0, (of, -1))[index] for index in indices])
        for name, tensor in vars(stack).items()
        if isinstance(tensor, Tensor)
    }
    return replace(stack, norm=None, **by_row)


def _normed(x: Tensor, layer: Linear[Tensor]) -> Tensor:
    return linear.normalize(x, layer.norm) if layer.norm else x


def _within_top_groups(keys: Tensor, routing: Routing) -> Tensor:
    """The other groups' keys become minus infinity."""
    groups = keys.view(len(keys), routing.groups, -1)
    scores = groups.topk(2).values.sum(-1)
    dropped = torch.ones_like(scores, dtype=torch.bool)
    dropped.scatter_(1, scores.topk(routing.top_groups).indices, False)
    return groups.masked_fill(dropped[..., None], -torch.inf).flatten(1)
