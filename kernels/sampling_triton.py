"""Penalties and sampling for a whole batch, in two kernels that a CUDA graph can hold."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels.launch import Value, jit
from shardwright.kernels.sampling import MIX, SETTINGS, SamplerState

_CHUNK = 4096
_MIX_FIRST, _MIX_SECOND = tl.constexpr(MIX[0]), tl.constexpr(MIX[1])
_SETTINGS = tl.constexpr(len(SETTINGS))
_LOWEST = tl.constexpr(-3.0e38)


def sample(logits: Tensor, req_indices: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
    rows, vocab = logits.shape
    chunks = triton.cdiv(vocab, _CHUNK)
    partial = torch.empty(rows, chunks, 4, dtype=torch.float32, device=logits.device)
    chosen = torch.empty(rows, 2, dtype=torch.float32, device=logits.device)
    shared = {
        "Logits": logits,
        "ReqIndices": req_indices,
        "Positions": positions,
        "Settings": state.settings,
        "Seeds": state.seeds,
        "Counts": state.counts,
        "Masks": state.token_masks,
        "Partial": partial,
        "STRIDE": logits.stride(0),
        "VOCAB": vocab,
        "CHUNK": _CHUNK,
        "num_warps": 8,
    }
    _scan[rows, chunks](**shared)
    _choose[rows,](
        LastTokens=state.last_tokens, Chosen=chosen, CHUNKS=triton.next_power_of_2(chunks), **shared
    )
    return chosen


@jit
def _mix(x: Value) -> Value:
    x = (x ^ (x >> 16)) * _MIX_FIRST
    x = (x ^ (x >> 15)) * _MIX_SECOND
    return x ^ (x >> 16)


@jit
def _request(
    Logits: Value, ReqIndices: Value, Positions: Value, Settings: Value, Seeds: Value,
    Counts: Value, Masks: Value, STRIDE: tl.constexpr, VOCAB: tl.constexpr,
) -> Value:  # fmt: skip
    """This program's row: its logits, counts, temperature, penalties, noise key and mask."""
    row = tl.program_id(0).to(tl.int64)
    req_index = tl.load(ReqIndices + row).to(tl.int64)
    own = Settings + req_index * _SETTINGS
    repetition, presence, frequency = tl.load(own + 3), tl.load(own + 4), tl.load(own + 5)
    penalised = (repetition != 1) | (presence != 0) | (frequency != 0)
    seed = tl.load(Seeds + req_index)
    key = _mix(_mix(seed.to(tl.uint32)) ^ (seed >> 32).to(tl.uint32))
    key = _mix(key ^ tl.load(Positions + row).to(tl.uint32))
    penalties = (penalised, repetition, presence, frequency)
    counts = Counts + req_index * VOCAB
    if Masks is None:
        mask = (row < 0, counts)  # never read
    else:
        own_mask = Masks + req_index * (1 + (VOCAB + 31) // 32)
        mask = (tl.load(own_mask) != 0, own_mask + 1)
    return Logits + row * STRIDE, counts, tl.load(own), penalties, key, mask


@jit
def _scores(request: Value, tokens: Value, VOCAB: tl.constexpr) -> Value:
    """The logits of some tokens, and their scores after penalties, mask and temperature."""
    logits, counts, temperature, penalties, _, mask = request
    masked, words = mask
    penalised, repetition, presence, frequency = penalties
    raw = tl.load(logits + tokens, tokens < VOCAB, other=float("-inf")).to(tl.float32)
    scores = raw
    if penalised:
        seen = tl.load(counts + tokens, tokens < VOCAB, other=0)
        scores = tl.where(seen > 0, tl.where(raw > 0, raw / repetition, raw * repetition), raw)
        scores -= tl.where(seen > 1, presence + frequency * (seen >> 1), 0.0)
    if masked:
        bits = tl.load(words + (tokens >> 5), tokens < VOCAB, other=0) >> (tokens & 31)
        scores = tl.where((bits & 1) != 0, scores, float("-inf"))
    return raw, scores / tl.where(temperature > 0, temperature, 1.0)


@jit
def _gumbel(key: Value, tokens: Value) -> Value:
    uniform = (_mix(_mix(tokens.to(tl.uint32)) ^ key).to(tl.float32) + 0.5) * (1.0 / 4294967296.0)
    # A small u gives the largest noise, and log(1 - u) is inexact there: use its Taylor series.
    small = uniform * (1 + uniform * (0.5 + uniform / 3))
    return -tl.log(tl.where(uniform < 0.01, small, -tl.log(tl.maximum(1 - uniform, 1e-10))))


@jit(do_not_specialize_on_alignment=["ReqIndices", "Positions"])
def _scan(
    Logits: Value, ReqIndices: Value, Positions: Value, Settings: Value, Seeds: Value,
    Counts: Value, Masks: Value, Partial: Value, STRIDE: tl.constexpr, VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """One chunk of one row: its share of the softmax, and its best token with no top-k or top-p."""
    request = _request(Logits, ReqIndices, Positions, Settings, Seeds, Counts, Masks, STRIDE, VOCAB)
    first = tl.program_id(1) * CHUNK
    tokens = first + tl.arange(0, CHUNK)
    raw, scores = _scores(request, tokens, VOCAB)
    if request[2] > 0:
        scores += _gumbel(request[4], tokens)
    best, index = tl.max(scores, 0, return_indices=True)
    peak = tl.maximum(tl.max(raw), _LOWEST)
    out = Partial + (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * 4
    tl.store(out, peak)
    tl.store(out + 1, tl.sum(tl.exp(raw - peak)))
    tl.store(out + 2, best)
    tl.store(out + 3, (first + index).to(tl.float32))


@jit
def _split_at(
    request: Value, pivot: Value, peak: Value, VOCAB: tl.constexpr, CHUNK: tl.constexpr,
) -> Value:  # fmt: skip
    """The count, softmax mass and minimum of the scores >= `pivot`; the maximum of the rest."""
    count, mass = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    least, below = tl.full([CHUNK], float("inf"), tl.float32), tl.full([CHUNK], _LOWEST, tl.float32)
    for first in range(0, VOCAB, CHUNK):
        _, scores = _scores(request, first + tl.arange(0, CHUNK), VOCAB)
        kept = scores >= pivot
        count += kept.to(tl.float32)
        mass += tl.where(kept, tl.exp(scores - peak), 0.0)
        least = tl.where(kept, tl.minimum(least, scores), least)
        below = tl.where(kept, below, tl.maximum(below, scores))
    return tl.sum(count), tl.sum(mass), tl.min(least), tl.max(below)


@jit
def _cutoff(
    request: Value, low: Value, mass: Value, peak: Value, wanted: Value, BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr,
) -> Value:  # fmt: skip
    """The threshold of top-k (or top-p, if BY_MASS) for `wanted`, and the mass that it keeps.

    It is found by bisection, with no sort. The bounds snap to actual scores, so ties end it too.
    """
    high = peak
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where(pivot > low, pivot, high)
        count, kept_mass, least, below = _split_at(request, pivot, peak, VOCAB, CHUNK)
        if (kept_mass if BY_MASS else count) >= wanted:
            low, mass = least, kept_mass
        else:
            high = below
    return low, mass


@jit
def _draw_above(request: Value, cutoff: Value, VOCAB: tl.constexpr, CHUNK: tl.constexpr) -> Value:
    best, where = tl.full([CHUNK], float("-inf"), tl.float32), tl.zeros([CHUNK], tl.int32)
    for first in range(0, VOCAB, CHUNK):
        tokens = first + tl.arange(0, CHUNK)
        _, scores = _scores(request, tokens, VOCAB)
        noisy = tl.where(scores >= cutoff, scores + _gumbel(request[4], tokens), float("-inf"))
        where = tl.where(noisy > best, tokens, where)
        best = tl.maximum(best, noisy)
    return tl.min(tl.where(best == tl.max(best), where, VOCAB))


@jit(do_not_specialize_on_alignment=["ReqIndices", "Positions"])
def _choose(
    Logits: Value, ReqIndices: Value, Positions: Value, Settings: Value, Seeds: Value,
    Counts: Value, Masks: Value, Partial: Value, LastTokens: Value, Chosen: Value,
    STRIDE: tl.constexpr, VOCAB: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    request = _request(Logits, ReqIndices, Positions, Settings, Seeds, Counts, Masks, STRIDE, VOCAB)
    row, chunks = tl.program_id(0), tl.arange(0, CHUNKS)
    used: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    partial, mask = Partial + (row * used + chunks) * 4, chunks < used
    peaks = tl.load(partial, mask, other=_LOWEST)
    total = tl.sum(tl.load(partial + 1, mask, other=0.0) * tl.exp(peaks - tl.max(peaks)))
    winner = tl.argmax(tl.load(partial + 2, mask, other=float("-inf")), 0)
    token = tl.load(Partial + (row * used + tl.minimum(winner, used - 1)) * 4 + 3).to(tl.int32)

    req_index = tl.load(ReqIndices + row)
    own = Settings + req_index * _SETTINGS
    top_p, top_k, min_p = tl.load(own + 1), tl.load(own + 2), tl.load(own + 6)
    truncated = (top_p < 1) | (top_k > 0) | (min_p > 0)
    if (request[2] > 0) & truncated & (total >= 1):  # NaN fails the last test
        _, _, _, peak = _split_at(request, float("inf"), 0.0, VOCAB, CHUNK)
        _, mass, cutoff, _ = _split_at(request, _LOWEST, peak, VOCAB, CHUNK)
        if top_k > 0:
            cutoff, mass = _cutoff(request, cutoff, mass, peak, top_k, False, VOCAB, CHUNK)
        if top_p < 1:
            cutoff, mass = _cutoff(request, cutoff, mass, peak, top_p * mass, True, VOCAB, CHUNK)
        if min_p > 0:
            cutoff = tl.maximum(cutoff, peak + tl.minimum(tl.log(min_p), 0.0))
        token = _draw_above(request, cutoff, VOCAB, CHUNK)

    token = tl.minimum(token, VOCAB - 1)
    logit = tl.load(request[0] + token).to(tl.float32)
    tl.store(Chosen + 2 * row, token.to(tl.float32))
    tl.store(Chosen + 2 * row + 1, logit - tl.max(peaks) - tl.log(total))
    tl.store(LastTokens + req_index, token)
    if request[3][0]:
        tl.atomic_add(request[1] + token, 2)
