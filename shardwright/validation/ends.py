"""Checking what comes before and after the layers: the embedding, the head and the sampler."""

import math
from collections.abc import Iterator, Sequence

import torch
import transformers
from torch import Tensor

from shardwright.engines.manifest import Manifest
from shardwright.runtime import taps
from shardwright.runtime.sequence import Sequence as Request
from shardwright.validation.comparison import Comparison
from shardwright.validation.layers import Part, named_ranks
from shardwright.validation.probes import Probe
from shardwright.validation.reference import Pass, Reference
from shardwright.validation.traces import TracedBatch, read_logits

_ROWS_AT_ONCE = 64
_IMPOSSIBLE = 1e-8  # a probability
_LOGPROB_ERROR = 1e-3


def check_embedding(
    reference: Reference, manifest: Manifest, inputs: Sequence[tuple[TracedBatch, Tensor]]
) -> Iterator[Part]:
    """Each batch comes with the reference's input to the first layer, for its real tokens."""
    comparison = Comparison(reference.rounding)
    for batch, exact in inputs:
        engine, exact = batch.read(0, taps.INPUT)[batch.computed], exact[batch.computed]
        comparison.add(engine, exact, reference.rounding.stored(exact), batch.circumstances)
    if verdict := comparison.verdict():
        yield Part(named_ranks(range(manifest.parallel.tp)), "the embedding", verdict)


def check_head(
    reference: Reference, manifest: Manifest, batches: Sequence[TracedBatch]
) -> Iterator[Part]:
    """At each token that was sampled after."""
    depth, vocab, parallel = len(manifest.spec.layers), manifest.spec.vocab, manifest.parallel
    wanted = [
        (batch.probe, row.logits_index, hidden, circumstances)
        for batch in batches
        for row, hidden, circumstances in zip(
            batch.rows,
            batch.read(depth, taps.INPUT)[batch.computed],
            batch.circumstances,
            strict=True,
        )
        if row.logits_index is not None
    ]
    comparison = Comparison(reference.rounding)
    for start in range(0, len(wanted), _ROWS_AT_ONCE):
        probes, indices, states, tokens = zip(*wanted[start : start + _ROWS_AT_ONCE], strict=True)
        hidden = torch.stack(states)
        own = Pass(hidden.new_ones(len(hidden), 1, dtype=torch.bool))
        exact, rounded = reference.logits(hidden.repeat(2, 1), own).chunk(2)
        rows = [read_logits(p, depth, vocab, n) for p, n in zip(probes, indices, strict=True)]
        # A shift of all logits changes no probability, so it is no part of their size.
        comparison.add(torch.stack(rows).to(exact), exact, rounded, tokens, exact.mean(1, True))
    if verdict := comparison.verdict():
        ranks = range(parallel.ranks - parallel.tp, parallel.ranks)
        yield Part(named_ranks(ranks), "the head", verdict)


def sampler_faults(probes: Sequence[Probe], manifest: Manifest) -> Iterator[str]:
    """Each token must be possible by the engine's own logits and transformers' processors."""
    depth, vocab = len(manifest.spec.layers), manifest.spec.vocab
    all_likeliest, only_likeliest = 1.0, True
    for probe in probes:
        for run in probe.runs if probe.layers is None else ():
            request = run.sequence
            for row in run.rows:
                if row.logits_index is None:
                    continue
                logits = read_logits(probe, depth, vocab, row.logits_index)
                token = request.tokens[row.position + 1]
                chances = _probabilities(logits, request, row.position + 1)
                where = f"at position {row.position + 1} in a step of {row.step_tokens}"
                if not chances[chances <= chances[token]].sum() > _IMPOSSIBLE:
                    yield f"The sampler drew token {token} {where}, against {_settings(request)}."
                given = probe.logprobs[request][row.position + 1 - request.prompt_length]
                right = float(logits.log_softmax(0)[token])
                if not math.isclose(given, right, rel_tol=_LOGPROB_ERROR, abs_tol=_LOGPROB_ERROR):
                    yield f"The sampler's logprob {where} is {given:.4f}, not {right:.4f}."
                if request.params.temperature:
                    all_likeliest *= float(chances[chances == chances.max()].sum())
                    only_likeliest &= bool(chances[token] == chances.max())
    if only_likeliest and all_likeliest < _IMPOSSIBLE:
        yield "The sampler always drew the likeliest token, whatever the temperature."


def _probabilities(logits: Tensor, request: Request, position: int) -> Tensor:
    """Of the token at `position`. Tokens that tie with the last one kept are kept."""
    params, seen = request.params, torch.tensor([request.tokens[:position]])
    repetition = transformers.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))
    scores: Tensor = repetition(seen, logits[None].clone())
    counts = seen[0, request.prompt_length :].bincount(minlength=len(logits))
    scores = scores - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
    if params.temperature == 0:
        return torch.isclose(scores[0], scores.max()).float()
    kept = scores = scores / params.temperature
    if params.top_k:
        kept = transformers.TopKLogitsWarper(params.top_k)(seen, kept)
    if params.top_p < 1:  # a little more, as the order of a long sum moves its end
        kept = transformers.TopPLogitsWarper(params.top_p + 0.01)(seen, kept)
    return scores.where(scores >= kept[kept.isfinite()].min(), -torch.inf)[0].softmax(0)


def _settings(request: Request) -> str:
    names = ("temperature", "top_k", "top_p", "repetition_penalty", "frequency_penalty")
    return " ".join(f"{name}={getattr(request.params, name):g}" for name in names)
