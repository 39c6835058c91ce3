"""The gated delta rule (Yang et al., 2024) in plain PyTorch: the definition, and a CPU's path."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels.attention import AttentionMetadata
from shardwright.kernels.operands import Norm

L2_EPS = 1e-6
_CHUNK = 64


class LayerState(NamedTuple):
    """One layer's view of the recurrent states, in float32. Each slot is contiguous.

    A sequence at position 0 reads nothing from its slot, so a slot is reused with no zeroing.
    """

    matrices: Tensor
    """[slots, value heads, key_dim, value_dim]"""
    conv_inputs: Tensor
    """[slots, taps, q + k + v]: a ring buffer, with the token at position p in row p % taps."""


@dataclass(frozen=True, kw_only=True)
class DeltaRule:
    """One layer's parameters on one rank."""

    key_heads: int
    conv: Tensor
    """[q + k + v, taps], the last of which is the current token's."""
    a_log: Tensor
    dt_bias: Tensor
    out_norm: Norm[Tensor]


def mix(
    qkvz: Tensor, ba: Tensor, metadata: AttentionMetadata, layer: DeltaRule, state: LayerState
) -> Tensor:
    """Advance each sequence's state over its tokens. `ba` is [tokens, 2 * value heads]."""
    _, heads, _, value_dim = state.matrices.shape
    qkv, z = qkvz.float().tensor_split([len(layer.conv)], dim=1)
    b, a = ba.float().chunk(2, dim=1)
    beta, log_decay = b.sigmoid(), -layer.a_log.exp() * F.softplus(a + layer.dt_bias)
    assert metadata.state_slots is not None
    outputs = []
    for span in metadata.spans:
        rows = slice(span.row, span.row + span.length)
        slot = int(metadata.state_slots[span.req_index])
        matrices, ring = state.matrices[slot], state.conv_inputs[slot]
        if span.position == 0:
            matrices.zero_()
            ring.zero_()
        mixed = _convolve(qkv[rows], span.position, layer.conv.float(), ring)
        inputs = (*_heads(mixed, layer.key_heads, matrices.shape), beta[rows].T, log_decay[rows].T)
        if span.length == 1:
            outputs.append(_step(matrices, *inputs))
        else:
            chunks = zip(*(one.split(_CHUNK, dim=1) for one in inputs), strict=True)
            outputs += [_chunk(matrices, *chunk) for chunk in chunks]
    output = torch.cat(outputs, dim=1).transpose(0, 1)
    output = F.rms_norm(output, (value_dim,), layer.out_norm.weight.float(), layer.out_norm.eps)
    return (output.reshape(-1, heads * value_dim) * F.silu(z)).to(qkvz.dtype)


def _convolve(x: Tensor, position: int, weight: Tensor, ring: Tensor) -> Tensor:
    """A causal depthwise convolution of one span's [tokens, channels], then SiLU."""
    taps = len(ring)
    history = torch.cat([ring.roll(-position % taps, 0), x])  # from position - taps on
    ring.copy_(history[-taps:].roll((position + len(x)) % taps, 0))
    output = history[-len(x) :] * weight[:, -1]
    for tap in range(taps - 1):
        output.addcmul_(history[tap + 1 : tap + 1 + len(x)], weight[:, tap])
    return F.silu(output, inplace=True)


def _heads(qkv: Tensor, key_heads: int, shape: torch.Size) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as [value heads, tokens, their dim], q and k normalized."""
    heads, key_dim, value_dim = shape
    qk, v = qkv.tensor_split([2 * key_heads * key_dim], dim=1)
    qk = qk.unflatten(1, (-1, key_dim)).transpose(0, 1)
    qk = qk * (qk.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()
    q, k = qk.repeat_interleave(heads // key_heads, dim=0).chunk(2)
    return q * key_dim**-0.5, k, v.unflatten(1, (heads, value_dim)).transpose(0, 1)


def _step(
    matrices: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor
) -> Tensor:
    """One token: S = decay * S, then S += beta * k (v - S^T k)^T. The output is S^T q."""
    matrices *= log_decay.exp()[..., None]
    matrices.addcmul_(k.mT, (v - k @ matrices) * beta[..., None])
    return q @ matrices


def _chunk(
    matrices: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor
) -> Tensor:
    """Many steps at once. Each token's update depends on the earlier ones: a triangular system."""
    total = log_decay.cumsum(1)[..., None]
    between = (total - total.mT).tril_().exp_().tril_()  # [i, j]: the decay from token j to token i
    from_start, beta = total.exp(), beta[..., None]
    updates = torch.linalg.solve_triangular(
        beta * (k @ k.mT) * between,
        beta * (v - from_start * (k @ matrices)),
        upper=False,
        unitriangular=True,
    )
    output: Tensor = from_start * (q @ matrices) + ((q @ k.mT) * between) @ updates
    matrices.mul_(from_start[:, -1:]).baddbmm_(k.mT * between[:, -1:], updates)
    return output
