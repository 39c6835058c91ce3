"""A router on a GPU: each token's experts, the tiles of the grouped GEMM, and the weighted sum."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels import launch
from shardwright.kernels.grouping import ExpertTiles
from shardwright.kernels.launch import Value, arrives_last, jit, pdl_wait
from shardwright.kernels.operands import RoutedExperts
from shardwright.kernels.rowwise_triton import apply_norm, norm_arguments, norm_quant

_FUSED_TOKENS = 8
"""Up to here each token reads the router's weights for itself, and one kernel does it all."""
_SUMMED_FEATURES = 1024
_NEVER = tl.constexpr(-(2**31))


class Routes(NamedTuple):
    normed: Tensor
    """The experts' input."""
    logits: Tensor
    """Without the router's bias."""
    weights: Tensor
    """float32 [tokens, top_k]. It is 0 for an expert of another rank."""
    tiles: ExpertTiles


def bind(op: RoutedExperts[Tensor]) -> Callable[[Tensor, int], Routes]:
    """A function of the input and the tokens of a tile."""
    weight = op.router.weight
    narrow = weight.to(getattr(torch, op.up.gemm.dtype))

    def multiply(x: Tensor) -> Tensor:
        return x.float() @ weight.T

    # Most routers were published in 16 bits. Tensor cores give their float32 products sooner.
    if weight.is_cuda and narrow.itemsize == 2 and torch.equal(narrow.float(), weight):
        multiply = partial(torch.mm, mat2=narrow.T, out_dtype=torch.float32)
    return partial(_run, op=op, multiply=multiply)


def _run(
    x: Tensor, tile_tokens: int, op: RoutedExperts[Tensor], multiply: Callable[[Tensor], Tensor]
) -> Routes:
    tokens, hidden = x.shape
    router, pairs, own = op.router, tokens * op.routing.top_k, len(op.own)
    most_tiles = min(pairs, own + pairs // tile_tokens)
    table = x.new_empty(most_tiles, 3, dtype=torch.int32)
    order = x.new_empty(own, tokens, dtype=torch.int32) if tokens > 1 else None
    weights = x.new_empty(tokens, op.routing.top_k, dtype=torch.float32)
    shares_norm = router.norm is op.up.norm
    if tokens <= _FUSED_TOKENS:
        normed = torch.empty_like(x) if shares_norm else norm_quant(x, op.up.norm)[0]
        logits = weights.new_empty(tokens, len(router.weight))
        fused = {"X": x, "Router": router.weight, "Normed": normed if shares_norm else None}
    else:
        normed = norm_quant(x, op.up.norm)[0]
        router_input = normed if shares_norm else norm_quant(x, router.norm)[0]
        logits = multiply(router_input)
        fused = dict.fromkeys(("X", "Router", "Normed"))
    block = triton.next_power_of_2(hidden)
    _route[len(router.weight) if tokens <= _FUSED_TOKENS else 1, tokens](
        RouterBias=router.bias,
        Logits=logits,
        Weights=weights,
        Tiles=table,
        Order=order,
        Counters=launch.counters(x.device),
        tokens=tokens,
        tiles=len(table),
        K=hidden,
        BLOCK=block,
        TILE_TOKENS=tile_tokens if tokens > 1 else 1,
        # One warp chooses the experts with no barriers.
        num_warps=min(block // 1024, 8) if tokens <= _FUSED_TOKENS and block > 2048 else 1,
        **fused,
        **norm_arguments(router.norm),
        **_routing_arguments(op),
        **launch.pdl_options(),
    )
    return Routes(normed, logits, weights, ExpertTiles(table, order, pairs))


def combine(
    outputs: Tensor,
    routes: Routes,
    shared: Tensor | None,
    residual: Tensor | None,
    op: RoutedExperts[Tensor],
) -> Tensor:
    """The weighted sum of each token's rows of `outputs`, its shared expert and its residual."""
    out = torch.empty_like(routes.normed)
    tokens, hidden = out.shape
    _combine[tokens, triton.cdiv(hidden, _SUMMED_FEATURES)](
        Outputs=outputs,
        Weights=routes.weights,
        Shared=shared,
        Logits=routes.logits if op.shared_gate else None,
        RouterBias=op.router.bias,
        Residual=residual,
        Out=out,
        N=hidden,
        EXPERTS=op.count,
        TOP_K=op.routing.top_k,
        BLOCK=_SUMMED_FEATURES,
        **launch.pdl_options(),
    )
    return out


def _routing_arguments(op: RoutedExperts[Tensor]) -> dict[str, Any]:
    routing = op.routing
    groups = routing.groups if routing.top_groups < routing.groups else 1
    return {
        "Correction": op.correction,
        "ExpertScale": op.expert_scale,
        "scale": routing.scale,
        "logit_scale": routing.logit_scale,
        "LOGITS": len(op.router.weight),
        "EXPERTS": op.count,
        "FIRST_OWN": op.own.start,
        "OWN": len(op.own),
        "TOP_K": routing.top_k,
        "SOFTMAX": routing.scoring == "softmax",
        "RENORMALIZE": routing.renormalize,
        "GROUPS": groups,
        "TOP_GROUPS": routing.top_groups,
        "GROUPS_BLOCK": triton.next_power_of_2(groups),
        "MEMBERS_BLOCK": triton.next_power_of_2(op.count // groups),
    }


@jit(do_not_specialize=["tokens", "tiles"])
def _route(
    X: Value, NormWeight: Value, NormBias: Value, eps: Value, Router: Value, RouterBias: Value,
    Normed: Value, Logits: Value, Correction: Value, ExpertScale: Value, scale: Value,
    logit_scale: Value, Weights: Value, Tiles: Value, Order: Value, Counters: Value, tokens: Value,
    tiles: Value, K: tl.constexpr, BLOCK: tl.constexpr, UNIT_OFFSET: tl.constexpr,
    LOGITS: tl.constexpr, EXPERTS: tl.constexpr, FIRST_OWN: tl.constexpr, OWN: tl.constexpr,
    TOP_K: tl.constexpr, SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr, GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr, GROUPS_BLOCK: tl.constexpr, MEMBERS_BLOCK: tl.constexpr,
    TILE_TOKENS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """With a Router, a program computes one logit, and a token's last program goes on to route it.

    Counters has each own expert's pairs, then the routed tokens, then each token's logits.
    """
    token = tl.program_id(1)
    logits_row = Logits + token * LOGITS
    if Router is not None:
        _store_logit(
            X + token * K, NormWeight, NormBias, eps, Router, Normed, logits_row, K, BLOCK,
            UNIT_OFFSET, USE_PDL,
        )  # fmt: skip
        if not arrives_last(Counters + OWN + 1 + token, LOGITS):
            return
    else:
        pdl_wait(USE_PDL)

    # Each group is padded to a power of two. The padding has the number EXPERTS.
    lane = tl.arange(0, GROUPS_BLOCK * MEMBERS_BLOCK)
    group, member = lane // MEMBERS_BLOCK, lane % MEMBERS_BLOCK
    mask = (group < GROUPS) & (member < EXPERTS // GROUPS)
    expert = tl.where(mask, group * (EXPERTS // GROUPS) + member, EXPERTS)
    logits = tl.load(logits_row + expert, mask, other=0.0, cache_modifier=".cg")
    if RouterBias is not None:
        logits += tl.load(RouterBias + expert, mask, other=0.0)
    logits = tl.where(mask, logits * logit_scale, -float("inf"))
    if SOFTMAX:
        keys = logits
        scores = tl.exp(logits - tl.max(logits))
        if not RENORMALIZE:
            scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(logits)
        keys = scores
        if Correction is not None:
            keys += tl.load(Correction + expert, mask, other=0.0)
        keys = tl.where(mask, keys, -float("inf"))
    if GROUPS > 1:
        keys = _within_top_groups(tl.reshape(keys, [GROUPS_BLOCK, MEMBERS_BLOCK]), TOP_GROUPS)
    choice = _top_k(keys, expert, EXPERTS, TOP_K)
    chosen = choice >= 0
    weights = tl.where(chosen, scores, 0.0)
    if RENORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    if ExpertScale is not None:
        weights *= tl.load(ExpertScale + expert, mask, other=0.0)
    pair = token * TOP_K + choice
    expert -= FIRST_OWN
    own = chosen & (expert >= 0) & (expert < OWN)
    tl.store(Weights + pair, tl.where(own, weights * scale, 0.0), chosen)

    if Order is None:  # one token's experts all differ, so each pair is a tile
        _store_tiles(Tiles, pair, expert, pair, own.to(tl.int32), chosen)
    else:
        # The order within an expert varies from run to run, but a pair's result does not.
        place = tl.atomic_add(Counters + expert, 1, own, sem="relaxed")
        tl.store(Order + expert * tokens + place, pair, own)
        if arrives_last(Counters + OWN, tokens):
            _cut_into_tiles(Counters, Tiles, lane, tokens, tiles, OWN, TILE_TOKENS)


@jit
def _store_logit(
    X: Value, NormWeight: Value, NormBias: Value, eps: Value, Router: Value, Normed: Value,
    Logits: Value, K: tl.constexpr, BLOCK: tl.constexpr, UNIT_OFFSET: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    mask = columns < K
    router = tl.load(Router + row * K + columns, mask, other=0.0)
    norm_weight = None if NormWeight is None else tl.load(NormWeight + columns, mask, other=0.0)
    pdl_wait(USE_PDL)
    x = tl.load(X + columns, mask, other=0.0).to(tl.float32)
    x = apply_norm(x, norm_weight, NormBias, eps, K, UNIT_OFFSET).to(X.dtype.element_ty)
    if Normed is not None and row == 0:
        tl.store(Normed + tl.program_id(1) * K + columns, x, mask)
    tl.store(Logits + row, tl.sum(x.to(tl.float32) * router))


@jit
def _within_top_groups(keys: Value, TOP_GROUPS: tl.constexpr) -> Value:
    """[groups, members] flattened, with minus infinity in the groups that are left out."""
    best, best_member = tl.max(keys, 1, return_indices=True)
    others = tl.arange(0, keys.shape[1])[None, :] != best_member[:, None]
    scores = best + tl.max(tl.where(others, keys, -float("inf")), 1)
    group = tl.arange(0, keys.shape[0])
    earlier_tie = (scores[None, :] == scores[:, None]) & (group[None, :] < group[:, None])
    ahead = tl.sum(((scores[None, :] > scores[:, None]) | earlier_tie).to(tl.int32), 1)
    return tl.ravel(tl.where(ahead[:, None] < TOP_GROUPS, keys, -float("inf")))


@jit
def _top_k(keys: Value, expert: Value, EXPERTS: tl.constexpr, TOP_K: tl.constexpr) -> Value:
    """Each expert's place among the best, or -1. Even NaNs give TOP_K different experts."""
    # As integers in the floats' order, which a warp reduces in one instruction.
    bits = keys.to(tl.int32, bitcast=True)
    ordered = tl.maximum(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), _NEVER + 1)
    ordered = tl.where(expert < EXPERTS, ordered, _NEVER)
    choice = tl.full(keys.shape, -1, tl.int32)
    for place in tl.static_range(TOP_K):
        taken = expert == tl.min(tl.where(ordered == tl.max(ordered), expert, EXPERTS))
        choice = tl.where(taken, place, choice)
        ordered = tl.where(taken, _NEVER, ordered)
    return choice


@jit
def _cut_into_tiles(
    Counts: Value, Tiles: Value, expert: Value, tokens: Value, tiles: Value, OWN: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """An expert's tiles are neighbours, so that they find its weights in the L2 cache."""
    pairs = tl.load(Counts + expert, expert < OWN, other=0, cache_modifier=".cg")
    tl.debug_barrier()
    tl.store(Counts + expert, 0, expert < OWN)
    needed = tl.cdiv(pairs, TILE_TOKENS)
    first_tile = tl.cumsum(needed, 0) - needed
    for tile in range(tl.max(needed)):
        start = tile * TILE_TOKENS
        count = tl.minimum(pairs - start, TILE_TOKENS)
        _store_tiles(Tiles, first_tile + tile, expert, expert * tokens + start, count, count > 0)
    for unused in range(tl.sum(needed), tiles, expert.shape[0]):
        tl.store(Tiles + 3 * (unused + expert) + 2, 0, unused + expert < tiles)


@jit
def _store_tiles(
    Tiles: Value, tile: Value, expert: Value, first: Value, count: Value, mask: Value
) -> None:
    tl.store(Tiles + 3 * tile, expert, mask)
    tl.store(Tiles + 3 * tile + 1, first, mask)
    tl.store(Tiles + 3 * tile + 2, count, mask)


@jit
def _combine(
    Outputs: Value, Weights: Value, Shared: Value, Logits: Value, RouterBias: Value,
    Residual: Value, Out: Value, N: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets, mask = token * N + features, features < N
    pdl_wait(USE_PDL)
    y = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        weight = tl.load(Weights + pair)
        output = tl.load(Outputs + pair * N + features, mask).to(tl.float32)
        y += weight * tl.where(weight != 0, output, 0.0)  # another rank's row was never written
    if Shared is not None:
        shared = tl.load(Shared + offsets, mask).to(tl.float32)
        if Logits is not None:
            bias = 0.0 if RouterBias is None else tl.load(RouterBias + EXPERTS)
            shared *= tl.sigmoid(tl.load(Logits + token * (EXPERTS + 1) + EXPERTS) + bias)
        y += shared
    if Residual is not None:
        y += tl.load(Residual + offsets, mask)
    tl.store(Out + offsets, y, mask)
