"""From the last layer's hidden states to a step's ModelOutput."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from shardwright.formats.floats import Array
from shardwright.kernels.sampling import SamplerState
from shardwright.kernels.transfer import Download, upload, upload_values
from shardwright.runtime.step import LogitsRequest, Logprobs, ModelOutput

_ROWS_AT_ONCE = 64  # of float32 logits, so that their memory does not grow with the step


@dataclass(frozen=True)
class PendingOutput:
    """A step's output, which the device may still be computing.

    `sampled` and `prompt` are float32 [rows, 2 + 2 * num_top]: the token, its log-probability, the
    top tokens and theirs. A float32 holds any token id exactly.
    """

    sampled: Download | None = None
    prompt: Download | None = None
    logits: Download | None = None

    def wait(self) -> ModelOutput:
        return ModelOutput(
            sampled=_unpack(self.sampled.wait().numpy()) if self.sampled else None,
            prompt=_unpack(self.prompt.wait().numpy()) if self.prompt else None,
            logits=self.logits.wait().numpy() if self.logits else None,
        )


class Sampler:
    """All tensor-parallel ranks of the last stage make the same calls, and draw alike."""

    def __init__(
        self,
        compute_logits: Callable[[Tensor], Tensor],
        kernel: Callable[[Tensor, Tensor, Tensor, SamplerState], Tensor],
        state: SamplerState,
    ) -> None:
        self._compute_logits, self._kernel = compute_logits, kernel
        requests, vocab = state.counts.shape
        self._masks = state.counts.new_zeros(requests, 1 + math.ceil(vocab / 32))
        self._state = replace(state, token_masks=self._masks)
        self._device = state.seeds.device

    def sample(self, hidden: Tensor, req_indices: Tensor, positions: Tensor) -> Tensor:
        """[rows, 2]. Nothing in it depends on the host, so a CUDA graph can hold it."""
        return self._kernel(self._compute_logits(hidden), req_indices, positions, self._state)

    @contextmanager
    def masked(self, token_masks: Array) -> Iterator[None]:
        """What is sampled inside, eagerly or by a graph, obeys a SchedulerOutput's masks."""
        rows = upload(torch.from_numpy(token_masks), self._device)
        req_indices = rows[:, 0].long()
        self._masks[req_indices, 1:] = rows[:, 1:]
        self._masks[:, 0].index_fill_(0, req_indices, 1)
        yield
        self._masks[:, 0].zero_()

    def sample_with(
        self, request: LogitsRequest, hidden: Tensor, req_indices: Tensor, positions: Tensor
    ) -> Tensor:
        """The same as `sample`, after biases, and with the top log-probabilities."""
        all_logits, results = self._compute_logits(hidden), []
        for start in range(0, len(hidden), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            logits = all_logits[rows].float()
            logprobs = logits.log_softmax(-1)
            self._add_biases(logits, _rows_of(request.logit_biases, rows))
            drawn = self._kernel(logits, req_indices[rows], positions[rows], self._state)
            results.append(_pack(drawn[:, 0].long(), logprobs, request.num_top))
        return torch.cat(results)

    def score_prompts(self, request: LogitsRequest, hidden: Tensor) -> Tensor:
        """`hidden` has a row for each of the step's tokens."""
        wanted = upload_values(
            [request.prompt_rows, request.prompt_targets], np.int64, self._device
        )
        results = []
        for rows, targets in wanted.split(_ROWS_AT_ONCE, dim=1):
            logprobs = self._compute_logits(hidden[rows]).float().log_softmax(-1)
            results.append(_pack(targets, logprobs, request.num_top))
        return torch.cat(results)

    def _add_biases(self, logits: Tensor, biases: dict[int, dict[int, float]]) -> None:
        if biases:
            places = [(row, token) for row, bias in biases.items() for token in bias]
            values = [value for bias in biases.values() for value in bias.values()]
            rows, tokens = upload_values(places, np.int64, self._device).T
            logits[rows, tokens] += upload_values(values, np.float32, self._device)


def _rows_of(by_row: dict[int, dict[int, float]], rows: slice) -> dict[int, dict[int, float]]:
    return {row - rows.start: one for row, one in by_row.items() if rows.start <= row < rows.stop}


def _pack(tokens: Tensor, logprobs: Tensor, num_top: int) -> Tensor:
    tokens = tokens[:, None]
    top = logprobs.topk(num_top)
    return torch.cat(
        [tokens.float(), logprobs.gather(1, tokens), top.indices.float(), top.values], 1
    )


def _unpack(packed: Array) -> Logprobs:
    tokens, logprobs = packed[:, 0].astype(np.int32), packed[:, 1].copy()
    if packed.shape[1] == 2:
        return Logprobs(tokens, logprobs)
    top_tokens, top_logprobs = np.split(packed[:, 2:], 2, axis=1)
    return Logprobs(tokens, logprobs, top_tokens.astype(np.int32), top_logprobs.copy())
