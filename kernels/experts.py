"""Routed experts in plain PyTorch: the definition, and what a CPU runs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels import linear
from shardwright.kernels.linear_cpu import multiply_as_stored
from shardwright.kernels.operands import Linear, RoutedExperts, Routing

BoundExperts = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]
"""A function of the input, the shared expert's output and the residual."""


def bind(op: RoutedExperts[Tensor]) -> BoundExperts:
    return partial(_run, op=op)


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


def _run(
    x: Tensor, shared: Tensor | None, residual: Tensor | None, op: RoutedExperts[Tensor]
) -> Tensor:
    logits = router_logits(x, op)
    chosen, weights = route(logits, op)
    normed, y = _normed(x, op.up), torch.zeros_like(x, dtype=torch.float32)
    width, own = op.down.gemm.columns, len(op.own)
    for expert in chosen.unique().tolist():
        if expert not in op.own:
            continue
        tokens, places = torch.where(chosen == expert)
        inputs, index = normed[tokens], expert - op.own.start
        gate, up = (_multiply(inputs, op.up, n, width) for n in (index, own + index))
        output = _multiply(activate(gate, up, op).to(x.dtype), op.down, index, x.shape[1])
        y.index_add_(0, tokens, output * weights[tokens, places, None])
    y = add_shared(y, shared, logits, op)
    return (y if residual is None else y + residual).to(x.dtype)


def _normed(x: Tensor, layer: Linear[Tensor]) -> Tensor:
    return linear.normalize(x, layer.norm) if layer.norm else x


def _multiply(x: Tensor, stack: Linear[Tensor], index: int, rows: int) -> Tensor:
    """By one of the matrices of so many rows that a layer stacks, with its bias, in float32."""
    own = slice(index * rows, (index + 1) * rows)
    scale, zero = (None if part is None else part[own] for part in (stack.scale, stack.zero))
    matrix = replace(stack, weight=stack.weight[own], scale=scale, zero=zero)
    y: Tensor = multiply_as_stored(x, matrix).float()
    return y if stack.bias is None else y.add_(stack.bias[own])


def _within_top_groups(keys: Tensor, routing: Routing) -> Tensor:
    """The other groups' keys become minus infinity."""
    groups = keys.unflatten(1, (routing.groups, -1))
    scores = groups.topk(2).values.sum(-1)
    dropped = torch.ones_like(scores, dtype=torch.bool)
    dropped.scatter_(1, scores.topk(routing.top_groups).indices, False)
    return groups.masked_fill(dropped[..., None], -torch.inf).flatten(1)
