"""A layer's attention over whole windows of tokens, with no scheduler. Calibration runs it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from shardwright.kernels.attention import AttentionMetadata, LayerCache, Span
from shardwright.kernels.operands import PAGE
from shardwright.kernels.suite import kernels_for
from shardwright.models.mixer_ops import MixerOp, PagedAttention
from shardwright.runtime.attention_inputs import alibi_biases, kernel_layer, rotary


def mix_windows(op: MixerOp[Tensor], length: int) -> Callable[..., Tensor]:
    """What `Ops.mixer` gives, for inputs that are whole windows of `length` tokens."""
    return lambda qkv, metadata: attend_windows(qkv, op, length)


def attend_windows(qkv: Tensor, op: PagedAttention[Tensor], length: int) -> Tensor:
    """`qkv` is [windows * length, q + k + v], and each window is a sequence of its own."""
    windows, blocks = len(qkv) // length, math.ceil(length / PAGE)
    ropes = [op.rope] if op.rope else []
    with qkv.device:
        positions = torch.arange(length, dtype=torch.int32).repeat(windows)
        req_indices = torch.arange(windows, dtype=torch.int32).repeat_interleave(length)
        metadata = AttentionMetadata(
            positions=positions,
            req_indices=req_indices,
            slot_mapping=[req_indices * blocks * PAGE + positions],
            block_table=[torch.arange(windows * blocks, dtype=torch.int32).view(windows, -1)],
            num_decodes=0,
            spans=[Span(index * length, length, index, 0) for index in range(windows)],
            rotaries=[
                rotary(rope, torch.tensor(rope.frequencies(length)), positions) for rope in ropes
            ],
        )
    kv = qkv.new_empty(2, op.cache.kv_heads, windows * blocks, PAGE, op.cache.head_dim)
    alibi = alibi_biases(op.alibi, blocks * PAGE).to(qkv.device) if op.alibi else None
    layer = kernel_layer(op, ropes, alibi)
    return kernels_for(qkv.device).attend(qkv, metadata, layer, LayerCache(kv))
