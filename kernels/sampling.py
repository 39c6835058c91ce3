"""Penalties and sampling in plain PyTorch: the definition, and what a CPU runs.

A token is drawn as the largest of the scores plus Gumbel noise. The noise is a hash of the seed,
the position and the token, so a request's draws do not depend on what it is batched with.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

SETTINGS = (
    "temperature",
    "top_p",
    "top_k",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "min_p",
)
MIX = (0x7FEB352D, 0x846CA68B)  # the multipliers of Chris Wellons' lowbias32 hash

_WORD = 0xFFFFFFFF


@dataclass(frozen=True)
class SamplerState:
    """One row for each running request. Nothing here grows with a sequence's length."""

    settings: Tensor
    """float32 [requests, SETTINGS]"""
    seeds: Tensor
    counts: Tensor
    """int32 [requests, vocabulary]: twice a token's count in the output, plus 1 if in the prompt.

    Only the rows of requests with a penalty are kept up."""
    last_tokens: Tensor
    token_masks: Tensor | None = None
    """int32 [requests, 1 + words]: 1 if the request has a mask, then a bit for each token."""


def sample(logits: Tensor, req_indices: Tensor, positions: Tensor, state: SamplerState) -> Tensor:
    """float32 [rows, 2]: each row's token, and its log-probability before any setting."""
    chosen = torch.empty(len(logits), 2)
    for row, (req_index, position) in enumerate(
        zip(req_indices.tolist(), positions.tolist(), strict=True)
    ):
        temperature, top_p, top_k, *penalties, min_p = state.settings[req_index].tolist()
        raw, penalised = logits[row].float(), penalties != [1, 0, 0]
        scores = _penalise(raw, state.counts[req_index], *penalties) if penalised else raw
        if state.token_masks is not None and state.token_masks[req_index, 0]:
            scores = _keep_allowed(scores, state.token_masks[req_index, 1:])
        if temperature > 0:
            scores = _keep_likeliest(scores / temperature, int(top_k), top_p, min_p)
            scores += _gumbel(int(state.seeds[req_index]), position, len(raw)).to(raw.device)
        token = int(scores.max(0).indices)
        chosen[row, 0], chosen[row, 1] = token, raw[token] - raw.logsumexp(0)
        state.last_tokens[req_index] = token
        if penalised:
            state.counts[req_index, token] += 2
    return chosen


def _penalise(
    scores: Tensor, counts: Tensor, repetition: float, presence: float, frequency: float
) -> Tensor:
    repeated = torch.where(scores > 0, scores / repetition, scores * repetition)
    in_output = counts >> 1
    return repeated.where(counts > 0, scores) - presence * (in_output > 0) - frequency * in_output


def _keep_allowed(scores: Tensor, mask: Tensor) -> Tensor:
    bits = mask[:, None] >> torch.arange(32, dtype=mask.dtype, device=mask.device) & 1
    return scores.where(bits.flatten()[: len(scores)] != 0, -torch.inf)


def _keep_likeliest(scores: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Top-k, top-p of what is left, then min-p. Tokens that tie with the last one kept are kept."""
    if 0 < top_k < len(scores):
        scores = scores.where(scores >= scores.topk(top_k).values[-1], -torch.inf)
    if top_p < 1:
        ranked = scores.sort(descending=True).values
        last = (ranked.softmax(0).cumsum(0)[:-1] < top_p).sum()
        scores = scores.where(scores >= ranked[last], -torch.inf)
    if min_p > 0:
        scores = scores.where(scores >= scores.max() + math.log(min_p), -torch.inf)
    return scores


def _gumbel(seed: int, position: int, vocab: int) -> Tensor:
    low, high = torch.tensor(seed & _WORD), (seed >> 32) & _WORD
    key = _mix(_mix(_mix(low) ^ high) ^ position)
    bits = _mix(_mix(torch.arange(vocab)) ^ key)
    uniform = (bits.double() + 0.5) / 2**32
    return uniform.neg_().log1p_().neg_().log_().neg_().float()


def _mix(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * MIX[0]) & _WORD
    x = ((x ^ (x >> 15)) * MIX[1]) & _WORD
    return x ^ (x >> 16)
