"""What the device remembers about each running sequence."""

import numpy as np
import torch
from torch import Tensor

from shardwright.engines.manifest import Limits
from shardwright.kernels.attention import AttentionMetadata, Span
from shardwright.kernels.operands import PAGE
from shardwright.kernels.sampling import SETTINGS, SamplerState
from shardwright.kernels.transfer import upload
from shardwright.models.layout import RankLayout
from shardwright.runtime import positions as position_effects
from shardwright.runtime.request import SamplingParams
from shardwright.runtime.step import NewRequest

_COLDEST = 1e-5  # below this temperature the scores would overflow, and the draw is greedy anyway


class RequestState:
    """One more req_index than the batch limit: the last is for the padding of a CUDA graph."""

    def __init__(self, layout: RankLayout, limits: Limits, device: torch.device) -> None:
        self._rope, self._device, self._vocab = layout.spec.rope, device, layout.spec.vocab
        self.padding_index, count = limits.max_batch_size, limits.max_batch_size + 1
        self._samples = layout.last
        with device:
            self._block_table = torch.zeros(count, limits.sequence_pages, dtype=torch.int32)
            self._frequencies = torch.zeros(count, self._rope.dim // 2 if self._rope else 0)
            self.sampler = SamplerState(
                torch.tensor([_settings(SamplingParams(temperature=0))] * count),
                torch.zeros(count, dtype=torch.int64),
                torch.empty(count, self._vocab * self._samples, dtype=torch.int32),
                torch.zeros(count, dtype=torch.int32),
            )

    def admit(self, new_requests: list[NewRequest]) -> None:
        req_indices = self._upload([new.req_index for new in new_requests], np.int64)
        self.sampler.settings[req_indices] = self._upload(
            [_settings(new.request) for new in new_requests], np.float32
        )
        self.sampler.seeds[req_indices] = self._upload(
            [new.request.seed for new in new_requests], np.int64
        )
        self._frequencies[req_indices] = self._upload(
            [new.frequencies for new in new_requests], np.float32
        )
        for new in new_requests:
            if new.reused_pages:
                self._block_table[new.req_index, : len(new.reused_pages)] = self._upload(
                    new.reused_pages, np.int32
                )
            if new.request.penalised and self._samples:
                counts = self.sampler.counts[new.req_index].zero_()
                counts.index_fill_(0, self._upload(new.prompt, np.int64), 1)
                output = self._upload(new.output, np.int32)
                counts.index_add_(0, output, torch.full_like(output, 2))

    def place(
        self, tokens: Tensor, num_decodes: int, spans: list[Span]
    ) -> tuple[Tensor, AttentionMetadata]:
        """Note a step's pages in the table. Returns its token ids and its metadata."""
        ids, positions, req_indices, pages = tokens
        self._block_table[req_indices, positions // PAGE] = pages
        metadata = AttentionMetadata(
            positions,
            req_indices,
            torch.add(positions % PAGE, pages, alpha=PAGE),
            self._block_table,
            num_decodes,
            spans,
        )
        if self._rope:
            metadata.cos_sin = position_effects.cos_sin(
                self._rope, self._frequencies.index_select(0, req_indices), positions
            )
            metadata.query_scales = position_effects.query_scales(self._rope, positions)
        return ids.where(ids >= 0, self.sampler.last_tokens.index_select(0, req_indices)), metadata

    def _upload(self, values: object, dtype: type) -> Tensor:
        return upload(torch.from_numpy(np.array(values, dtype)), self._device)


def _settings(request: SamplingParams) -> list[float]:
    values = {name: float(getattr(request, name)) for name in SETTINGS}
    values["temperature"] *= request.temperature >= _COLDEST
    values["top_p"] = max(request.top_p, 1e-9)
    return list(values.values())
