"""From what a mixer asks for to the kernel that computes it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardwright.kernels.delta_rule import DeltaRule
from shardwright.kernels.latent_attention import LatentAttention
from shardwright.kernels.suite import Kernels
from shardwright.models.mixer_ops import (
    Alibi,
    GatedDeltaRule,
    MixerOp,
    PagedAttention,
    PagedLatentAttention,
)
from shardwright.models.rope import Rope
from shardwright.runtime.attention_inputs import kernel_layer


def mixer_kernel(
    op: MixerOp[Tensor], kernels: Kernels, ropes: Sequence[Rope], alibi: Callable[[Alibi], Tensor]
) -> tuple[Callable[..., Tensor], Any]:
    """A kernel and its layer, to call as kernel(*inputs, metadata, layer, cache).

    The metadata has a Rotary for each of `ropes`.
    """
    match op:
        case PagedAttention():
            return kernels.attend, kernel_layer(op, ropes, alibi(op.alibi) if op.alibi else None)
        case PagedLatentAttention():
            return kernels.attend_latent, _latent_layer(op, ropes)
        case GatedDeltaRule():
            return kernels.delta_rule, DeltaRule(
                key_heads=op.key_heads,
                conv=op.conv,
                a_log=op.a_log,
                dt_bias=op.dt_bias,
                out_norm=op.out_norm,
            )


def _latent_layer(op: PagedLatentAttention[Tensor], ropes: Sequence[Rope]) -> LatentAttention:
    return LatentAttention(
        scale=op.scale,
        rope=ropes.index(op.rope),
        interleaved_rope=op.interleaved_rope,
        kv_norm=op.kv_norm,
        up=op.kv_b.view(op.heads, -1, op.cache.kv_rank),
        nope_dim=op.nope_dim,
    )
