"""What the device remembers about each running request, by its req_index."""

import numpy as np
import torch
from torch import Tensor

from shardwright.kernels.attention import AttentionMetadata, Span
from shardwright.kernels.operands import PAGE
from shardwright.kernels.sampling import SETTINGS, SamplerState
from shardwright.kernels.transfer import upload_values
from shardwright.models.layout import RankLayout
from shardwright.runtime.attention_inputs import rotary
from shardwright.runtime.cache_config import CacheConfig
from shardwright.runtime.request import SamplingParams
from shardwright.runtime.step import NewRequest

_MIN_TEMPERATURE = 1e-5  # below it the scores would overflow, and the draw is greedy anyway


class RequestState:
    """One more row than the batch limit: the last is for the padding of a CUDA graph."""

    def __init__(self, layout: RankLayout, config: CacheConfig, device: torch.device) -> None:
        self._ropes, self._device = layout.spec.ropes, device
        self._samples = layout.last
        self.padding_index = config.limits.max_batch_size
        rows = self.padding_index + 1
        with device:
            self._block_table = torch.zeros(
                len(config.groups), rows, config.limits.sequence_pages, dtype=torch.int32
            )
            self._state_slots = None
            if layout.states():
                self._state_slots = torch.zeros(rows, dtype=torch.int32)
            self._frequencies = [torch.zeros(rows, rope.dim // 2) for rope in self._ropes]
            self.sampler = SamplerState(
                settings=torch.tensor([_settings(SamplingParams(temperature=0))] * rows),
                seeds=torch.zeros(rows, dtype=torch.int64),
                counts=torch.empty(
                    rows, layout.spec.vocab if layout.last else 0, dtype=torch.int32
                ),
                last_tokens=torch.zeros(rows, dtype=torch.int32),
            )
        self._group_tables = self._block_table.unbind()

    def add(self, new_requests: list[NewRequest]) -> None:
        rows = self._upload([new.req_index for new in new_requests], np.int64)
        settings = [_settings(new.params) for new in new_requests]
        self.sampler.settings[rows] = self._upload(settings, np.float32)
        self.sampler.seeds[rows] = self._upload([new.params.seed for new in new_requests], np.int64)
        if self._state_slots is not None:
            slots = [new.state_slot for new in new_requests]
            self._state_slots[rows] = self._upload(slots, np.int32)
        for rope, table in enumerate(self._frequencies):
            table[rows] = self._upload([new.frequencies[rope] for new in new_requests], np.float32)
        for new in new_requests:
            if cached := len(new.cached_blocks[0]):
                blocks = self._upload(new.cached_blocks, np.int32)
                self._block_table[:, new.req_index, :cached] = blocks
            if new.params.penalised and self._samples:
                counts = self.sampler.counts[new.req_index].zero_()
                counts.index_fill_(0, self._upload(new.prompt, np.int64), 1)
                output = self._upload(new.output, np.int32)
                counts.index_add_(0, output, torch.full_like(output, 2))

    def prepare_inputs(
        self, tokens: Tensor, num_decodes: int, spans: list[Span]
    ) -> tuple[Tensor, AttentionMetadata]:
        """Enter a step's blocks in the block table. Returns its token ids and its metadata."""
        ids, positions, req_indices = tokens[:3]
        blocks = tokens[3:]
        self._block_table[:, req_indices, positions // PAGE] = blocks
        metadata = AttentionMetadata(
            positions=positions,
            req_indices=req_indices,
            slot_mapping=torch.add(positions % PAGE, blocks, alpha=PAGE).unbind(),
            block_table=self._group_tables,
            num_decodes=num_decodes,
            spans=spans,
            rotaries=[
                rotary(rope, frequencies.index_select(0, req_indices), positions)
                for rope, frequencies in zip(self._ropes, self._frequencies, strict=True)
            ],
            state_slots=self._state_slots,
        )
        return ids.where(ids >= 0, self.sampler.last_tokens.index_select(0, req_indices)), metadata

    def _upload(self, values: object, dtype: type) -> Tensor:
        return upload_values(values, dtype, self._device)


def _settings(params: SamplingParams) -> list[float]:
    values = {name: float(getattr(params, name)) for name in SETTINGS}
    if params.temperature < _MIN_TEMPERATURE:
        values["temperature"] = 0.0
    values["top_p"] = max(params.top_p, 1e-9)
    return list(values.values())
