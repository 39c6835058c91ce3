"""A layer's mixer over whole windows of tokens, with no scheduler. Calibration runs it."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwright.kernels.attention import AttentionMetadata, LayerCache, Span
from shardwright.kernels.delta_rule import LayerState
from shardwright.kernels.operands import PAGE
from shardwright.kernels.suite import kernels_for
from shardwright.models.mixer_ops import GatedDeltaRule, MixerOp
from shardwright.models.rope import Rope
from shardwright.runtime.attention_inputs import alibi_biases, rotary
from shardwright.runtime.kv_cache import new_states
from shardwright.runtime.mixers import mixer_kernel


def mix_windows(op: MixerOp[Tensor], length: int) -> Callable[..., Tensor]:
    """What `Ops.mixer` gives, for inputs in which every `length` tokens are a sequence."""
    ropes = [] if isinstance(op, GatedDeltaRule) or op.rope is None else [op.rope]
    blocks = math.ceil(length / PAGE)

    def mix(*arguments: Tensor) -> Tensor:
        *inputs, _ = arguments  # the caller has no metadata
        windows, device = len(inputs[0]) // length, inputs[0].device
        kernel, layer = mixer_kernel(
            op,
            kernels_for(device),
            ropes,
            lambda alibi: alibi_biases(alibi, blocks * PAGE).to(device),
        )
        cache: LayerCache | LayerState
        if isinstance(op, GatedDeltaRule):
            _, states = new_states({op.layer: op.cache}, windows, device)
            cache = states[op.layer]
        else:
            planes, heads, width = op.cache.shape
            cache = LayerCache(inputs[0].new_empty(planes, heads, windows * blocks, PAGE, width))
        with device:
            metadata = _metadata(windows, length, blocks, ropes)
        return kernel(*inputs, metadata, layer, cache)

    return mix


def _metadata(windows: int, length: int, blocks: int, ropes: Sequence[Rope]) -> AttentionMetadata:
    requests = torch.arange(windows, dtype=torch.int32)
    positions = torch.arange(length, dtype=torch.int32).repeat(windows)
    req_indices = requests.repeat_interleave(length)
    return AttentionMetadata(
        positions=positions,
        req_indices=req_indices,
        slot_mapping=[req_indices * blocks * PAGE + positions],
        block_table=[torch.arange(windows * blocks, dtype=torch.int32).view(windows, -1)],
        num_decodes=0,
        spans=[Span(index * length, length, index, 0) for index in range(windows)],
        rotaries=[
            rotary(rope, torch.tensor(rope.frequencies(length)), positions) for rope in ropes
        ],
        state_slots=requests,
    )
