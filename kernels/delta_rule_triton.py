"""The gated delta rule on a GPU: one fused kernel for decodes, and the chunked form for prefills.

The chunked form is that of Yang et al. (2024). After the convolution, all chunks solve for their
updates in parallel, as `U - W S` of the state S that they will start from. A scan then carries S
through them, in float32.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels import launch
from shardwright.kernels.attention import AttentionMetadata, once_per_step
from shardwright.kernels.delta_rule import L2_EPS, DeltaRule, LayerState
from shardwright.kernels.launch import Value, jit, pdl_wait
from shardwright.kernels.operands import DELTA_CHUNK
from shardwright.kernels.transfer import upload

_L2_EPS = tl.constexpr(L2_EPS)
_CHUNK = tl.constexpr(DELTA_CHUNK)
_LEVELS = tl.constexpr(DELTA_CHUNK.bit_length() - 1)
_SCAN_COLUMNS = 32  # of a state, for each program of the scan
_INDICES = ["ReqIndices", "Positions"]


def mix(
    qkvz: Tensor, ba: Tensor, metadata: AttentionMetadata, layer: DeltaRule, state: LayerState
) -> Tensor:
    _, heads, key_dim, value_dim = state.matrices.shape
    out = qkvz.new_empty(len(qkvz), heads * value_dim)
    block_k, block_v = (max(16, triton.next_power_of_2(dim)) for dim in (key_dim, value_dim))
    sizes: dict[str, Any] = {
        "HEADS": heads,
        "KEY_HEADS": layer.key_heads,
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        **launch.pdl_options(),
    }
    slots: dict[str, Any] = sizes | {
        "ReqIndices": metadata.req_indices,
        "Positions": metadata.positions,
        "StateSlots": metadata.state_slots,
        "SLOT_STRIDE": state.matrices.stride(0),
    }
    inputs = slots | {"QKVZ": qkvz, "Rings": state.conv_inputs, "TAPS": layer.conv.shape[1]}
    output = {"Out": out, "BLOCK_K": block_k, "BLOCK_V": block_v}
    gates = {"BA": ba, "ALog": layer.a_log, "DtBias": layer.dt_bias}
    norm = {"NormWeight": layer.out_norm.weight, "eps": layer.out_norm.eps}
    if metadata.num_decodes:
        _decode[metadata.num_decodes, heads](
            Matrices=state.matrices,
            Conv=layer.conv,
            num_warps=8,
            **inputs,
            **output,
            **gates,
            **norm,
        )
    if len(metadata.spans) == metadata.num_decodes:
        return out

    spans, chunks = _spans_and_chunks(metadata)
    convolved = qkvz.new_empty(len(qkvz), len(layer.conv))
    solved = {
        "QKV": convolved,
        "W": qkvz.new_empty(len(qkvz), heads, key_dim),
        "Scores": qkvz.new_empty(len(qkvz), heads, DELTA_CHUNK),
        "LogDecays": qkvz.new_empty(len(qkvz), heads, dtype=torch.float32),
        "PRECISION": "tf32x3" if qkvz.dtype == torch.float32 else "tf32",
    }
    _convolve_chunks[len(chunks), 2 * layer.key_heads + heads](
        Chunks=chunks, QKV=convolved, Conv=layer.conv, BLOCK=max(block_k, block_v), **inputs
    )
    _solve_chunks[len(chunks), heads](Chunks=chunks, **sizes, **output, **gates, **solved)
    columns = min(block_v, _SCAN_COLUMNS)
    _scan_chunks[len(spans), heads, triton.cdiv(value_dim, columns)](
        Spans=spans,
        Matrices=state.matrices,
        num_stages=2 if block_k * qkvz.itemsize <= 256 else 1,
        **slots,
        **output | {"BLOCK_V": columns},
        **solved,
    )
    _finish_chunks[len(chunks), heads](Chunks=chunks, **inputs, **output, **norm)
    return out


@once_per_step
def _spans_and_chunks(metadata: AttentionMetadata) -> tuple[Tensor, Tensor]:
    """Rows: each prefill's start and stop, and for each chunk those and its own start."""
    spans = [(span.row, span.row + span.length) for span in metadata.spans[metadata.num_decodes :]]
    chunks = [(*span, row) for span in spans for row in range(*span, DELTA_CHUNK)]
    device = metadata.positions.device
    return (
        upload(torch.tensor(spans, dtype=torch.int32), device),
        upload(torch.tensor(chunks, dtype=torch.int32), device),
    )


@jit(do_not_specialize_on_alignment=_INDICES)
def _decode(
    QKVZ: Value, BA: Value, Out: Value, Matrices: Value, Rings: Value, ReqIndices: Value,
    Positions: Value, StateSlots: Value, Conv: Value, ALog: Value, DtBias: Value, NormWeight: Value,
    eps: Value, SLOT_STRIDE: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One token of one value head, from the convolution to the gated norm.

    Value heads that share a key head all write the same values to a row of the ring that none of
    them reads, so they do not race.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    WIDTH: tl.constexpr = CHANNELS + HEADS * VALUE_DIM
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    pdl_wait(USE_PDL)
    position, slot = _locate(row, Positions, ReqIndices, StateSlots)
    key, value = tl.arange(0, BLOCK_K)[:, None], tl.arange(0, BLOCK_V)[None, :]
    is_key, is_value = key < KEY_DIM, value < VALUE_DIM
    matrix_at = Matrices + slot * SLOT_STRIDE + (head * KEY_DIM + key) * VALUE_DIM + value
    matrix = tl.where(position > 0, _load(matrix_at, is_key & is_value), 0.0)

    span = (QKVZ + row * WIDTH, Rings + slot * SLOT_STRIDE, position)
    q_at, k_at, v_at = _channels(head, key, value, HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM)
    # Side by side, q and k give every thread a value. Apart, each warp would compute them anew.
    qk_at, token = tl.where(tl.arange(0, 2)[None, :] == 0, q_at, k_at), tl.zeros([1, 1], tl.int32)
    qk = _convolve(span, token, qk_at, is_key, is_key, Conv, CHANNELS, WIDTH, TAPS)
    v = _convolve(span, token, v_at, is_value, is_value, Conv, CHANNELS, WIDTH, TAPS)
    _remember(span, token, qk_at, is_key, CHANNELS, WIDTH, TAPS)
    _remember(span, token, v_at, is_value, CHANNELS, WIDTH, TAPS)
    q, k = tl.split(_unit(qk, 0))
    q, k = q[:, None] * KEY_DIM**-0.5, k[:, None]
    beta, log_decay = _gates(BA + row * 2 * HEADS, True, head, ALog, DtBias, HEADS)

    matrix *= tl.exp(log_decay)
    matrix += k * (beta * (v - tl.sum(k * matrix, 0)[None, :]))
    tl.store(matrix_at, matrix, is_key & is_value)
    output, out_at = tl.sum(q * matrix, 0)[None, :], head * VALUE_DIM + value
    z_at = QKVZ + row * WIDTH + CHANNELS + out_at
    output = _gated_norm(output, z_at, is_value, NormWeight, eps, VALUE_DIM, BLOCK_V)
    tl.store(Out + row * HEADS * VALUE_DIM + out_at, output, is_value)


@jit(do_not_specialize_on_alignment=_INDICES)
def _convolve_chunks(
    QKVZ: Value, QKV: Value, Chunks: Value, Rings: Value, ReqIndices: Value, Positions: Value,
    StateSlots: Value, Conv: Value, SLOT_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr,
    BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One chunk of one head of q, k or v. q and k are normalized."""
    KEYS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = KEYS + HEADS * VALUE_DIM
    WIDTH: tl.constexpr = CHANNELS + HEADS * VALUE_DIM
    head, feature = tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    if head < 2 * KEY_HEADS:
        offset, size = head * KEY_DIM, KEY_DIM
    else:
        offset, size = KEYS + (head - 2 * KEY_HEADS) * VALUE_DIM, VALUE_DIM
    pdl_wait(USE_PDL)
    start, stop, first = _chunk_rows(Chunks)
    position, slot = _locate(start, Positions, ReqIndices, StateSlots)
    span = (QKVZ + start * WIDTH, Rings + slot * SLOT_STRIDE, position)
    rows, channel = first + tl.arange(0, _CHUNK)[:, None], offset + feature
    token, mask = (rows - start).to(tl.int32), (rows < stop) & (feature < size)
    x = _convolve(span, token, channel, feature < size, mask, Conv, CHANNELS, WIDTH, TAPS)
    if head < 2 * KEY_HEADS:
        x = _unit(x, 1) * tl.where(head < KEY_HEADS, KEY_DIM**-0.5, 1.0)
    tl.store(QKV + rows * CHANNELS + channel, x, mask)


@jit
def _solve_chunks(
    QKV: Value, BA: Value, Out: Value, W: Value, Scores: Value, LogDecays: Value, Chunks: Value,
    ALog: Value, DtBias: Value, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """All of one chunk and value head that does not depend on the state. U goes to `Out`."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    head = tl.program_id(1)
    pdl_wait(USE_PDL)
    _, stop, first = _chunk_rows(Chunks)
    rows = first + tl.arange(0, _CHUNK)
    beta, log_decay = _gates(BA + rows * 2 * HEADS, rows < stop, head, ALog, DtBias, HEADS)
    total = tl.cumsum(tl.where(rows < stop, log_decay, 0.0), 0)  # since the chunk's start
    tl.store(LogDecays + rows * HEADS + head, total, rows < stop)
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    between = tl.exp(tl.where(i >= j, total[:, None] - total[None, :], float("-inf")))

    key, value = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_V)[None, :]
    is_token, at = rows[:, None] < stop, rows[:, None] * HEADS + head
    key_mask, value_mask = is_token & (key < KEY_DIM), is_token & (value < VALUE_DIM)
    q_at, k_at, v_at = _channels(head, key, value, HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM)
    tokens = QKV + rows[:, None] * CHANNELS
    q, k = tl.load(tokens + q_at, key_mask, other=0.0), tl.load(tokens + k_at, key_mask, other=0.0)
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * between
    tl.store(Scores + at * _CHUNK + j, scores, is_token)

    system = beta[:, None] * tl.dot(k, tl.trans(k), input_precision=PRECISION) * between
    inverse = _invert(tl.where(i > j, system, 0.0), PRECISION) * beta[None, :]
    w = tl.dot(inverse * tl.exp(total)[None, :], k.to(tl.float32), input_precision=PRECISION)
    tl.store(W + at * KEY_DIM + key, w, key_mask)
    u = tl.dot(inverse, _load(tokens + v_at, value_mask), input_precision=PRECISION)
    tl.store(Out + at * VALUE_DIM + value, u, value_mask)


@jit(do_not_specialize_on_alignment=_INDICES)
def _scan_chunks(
    Out: Value, QKV: Value, W: Value, Scores: Value, LogDecays: Value, Spans: Value,
    Matrices: Value, ReqIndices: Value, Positions: Value, StateSlots: Value,
    SLOT_STRIDE: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Carry some columns of one head's state through a span. The outputs replace U in `Out`."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    head = tl.program_id(1)
    pdl_wait(USE_PDL)
    start, stop = tl.load(Spans + 2 * tl.program_id(0)), tl.load(Spans + 2 * tl.program_id(0) + 1)
    position, slot = _locate(start, Positions, ReqIndices, StateSlots)
    key, value = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    in_matrix = (key[:, None] < KEY_DIM) & (value < VALUE_DIM)
    matrix_at = Matrices + slot * SLOT_STRIDE + (head * KEY_DIM + key[:, None]) * VALUE_DIM + value
    matrix = tl.where(position > 0, _load(matrix_at, in_matrix), 0.0)
    q_at, k_at, _ = _channels(head, key[None, :], value, HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM)
    for first in range(start, stop, _CHUNK):
        rows = (first + tl.arange(0, _CHUNK)).to(tl.int64)
        total = tl.load(LogDecays + tl.minimum(rows, stop - 1) * HEADS + head)
        chunk_total = tl.load(LogDecays + (tl.minimum(first + _CHUNK, stop) - 1) * HEADS + head)
        is_token, at = rows[:, None] < stop, rows[:, None] * HEADS + head
        key_mask, value_mask = is_token & (key[None, :] < KEY_DIM), is_token & (value < VALUE_DIM)
        q = _load(QKV + rows[:, None] * CHANNELS + q_at, key_mask)
        k = _load(QKV + rows[:, None] * CHANNELS + k_at, key_mask)
        w = _load(W + at * KEY_DIM + key[None, :], key_mask)
        scores = _load(Scores + at * _CHUNK + tl.arange(0, _CHUNK)[None, :], is_token)
        out_at = Out + at * VALUE_DIM + value
        updates = _load(out_at, value_mask) - tl.dot(w, matrix, input_precision=PRECISION)
        output = tl.dot(q, matrix, input_precision=PRECISION) * tl.exp(total)[:, None]
        tl.store(out_at, tl.dot(scores, updates, output, input_precision=PRECISION), value_mask)
        updates *= tl.exp(chunk_total - total)[:, None]
        change = tl.dot(tl.trans(k), updates, input_precision=PRECISION)
        matrix = matrix * tl.exp(chunk_total) + change
    tl.store(matrix_at, matrix, in_matrix)


@jit(do_not_specialize_on_alignment=_INDICES)
def _finish_chunks(
    QKVZ: Value, Out: Value, Chunks: Value, Rings: Value, ReqIndices: Value, Positions: Value,
    StateSlots: Value, NormWeight: Value, eps: Value, SLOT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The gated norm. No chunk reads the ring any more, so a span's last tokens now go into it."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    WIDTH: tl.constexpr = CHANNELS + HEADS * VALUE_DIM
    head = tl.program_id(1)
    pdl_wait(USE_PDL)
    start, stop, first = _chunk_rows(Chunks)
    rows = first + tl.arange(0, _CHUNK)[:, None]
    key, value = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_V)[None, :]
    mask = (rows < stop) & (value < VALUE_DIM)
    out_at = Out + (rows * HEADS + head) * VALUE_DIM + value
    z_at = QKVZ + rows * WIDTH + CHANNELS + head * VALUE_DIM + value
    output = _gated_norm(_load(out_at, mask), z_at, mask, NormWeight, eps, VALUE_DIM, BLOCK_V)
    tl.store(out_at, output, mask)

    position, slot = _locate(start, Positions, ReqIndices, StateSlots)
    span = (QKVZ + start * WIDTH, Rings + slot * SLOT_STRIDE, position)
    q_at, k_at, v_at = _channels(head, key, value, HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM)
    token, is_last = (rows - start).to(tl.int32), (rows < stop) & (rows >= stop - TAPS)
    _remember(span, token, q_at, is_last & (key < KEY_DIM), CHANNELS, WIDTH, TAPS)
    _remember(span, token, k_at, is_last & (key < KEY_DIM), CHANNELS, WIDTH, TAPS)
    _remember(span, token, v_at, is_last & (value < VALUE_DIM), CHANNELS, WIDTH, TAPS)


@jit
def _load(pointers: Value, mask: Value) -> Value:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@jit
def _locate(row: Value, Positions: Value, ReqIndices: Value, StateSlots: Value) -> Value:
    """A token's position, and its request's slot."""
    return tl.load(Positions + row), tl.load(StateSlots + tl.load(ReqIndices + row)).to(tl.int64)


@jit
def _chunk_rows(Chunks: Value) -> Value:
    at = Chunks + 3 * tl.program_id(0)
    return tl.load(at).to(tl.int64), tl.load(at + 1), tl.load(at + 2).to(tl.int64)


@jit
def _channels(
    head: Value, key: Value, value: Value, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
) -> Value:  # fmt: skip
    """Where a value head's q, k and v are among the convolution's channels."""
    q_at = head // (HEADS // KEY_HEADS) * KEY_DIM + key
    return q_at, q_at + KEY_HEADS * KEY_DIM, 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + value


@jit
def _convolve(
    span: Value, token: Value, channel: Value, is_channel: Value, mask: Value, Conv: Value,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
) -> Value:  # fmt: skip
    """The convolution and SiLU at tokens of a span. What precedes the span is in the ring."""
    X, Ring, position = span
    total = 0.0
    for tap in tl.static_range(TAPS):
        source = token + (tap + 1 - TAPS)
        x = _load(X + source.to(tl.int64) * WIDTH + channel, mask & (source >= 0))
        if tap < TAPS - 1:
            ring_at = Ring + (position + source + TAPS) % TAPS * CHANNELS + channel
            x += _load(ring_at, mask & (source < 0) & (position + source >= 0))
        total += x * _load(Conv + channel * TAPS + tap, is_channel)
    return total * tl.sigmoid(total)


@jit
def _remember(
    span: Value, token: Value, channel: Value, mask: Value, CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr, TAPS: tl.constexpr,
) -> None:  # fmt: skip
    X, Ring, position = span
    x = _load(X + token.to(tl.int64) * WIDTH + channel, mask)
    tl.store(Ring + (position + token) % TAPS * CHANNELS + channel, x, mask)


@jit
def _unit(x: Value, AXIS: tl.constexpr) -> Value:
    return x * tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=True) + _L2_EPS)


@jit
def _gates(
    BA: Value, mask: Value, head: Value, ALog: Value, DtBias: Value, HEADS: tl.constexpr
) -> Value:
    """The strength of each token's update, and the logarithm of the decay before it."""
    a = _load(BA + HEADS + head, mask) + tl.load(DtBias + head)
    # softplus(a). Where 1 + small would round, the logarithm's series takes its place.
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0.0) + tl.where(
        small < 3e-3, small * (1 - small / 2), tl.log(1 + small)
    )
    return tl.sigmoid(_load(BA + head, mask)), -tl.exp(tl.load(ALog + head)) * softplus


@jit
def _invert(lower: Value, PRECISION: tl.constexpr) -> Value:
    """(I + lower)^-1, by inverting diagonal blocks of twice the size at each level.

    The Neumann series takes as many products, but its terms cancel badly when keys are alike.
    """
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where(i ^ j == 1, lower, 0.0)
    for level in range(1, _LEVELS):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0)
        product = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(product, inverse, input_precision=PRECISION)
    return inverse


@jit
def _gated_norm(
    x: Value, z_at: Value, mask: Value, NormWeight: Value, eps: Value, VALUE_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> Value:  # fmt: skip
    value = tl.arange(0, BLOCK_V)[None, :]
    z, weight = _load(z_at, mask), _load(NormWeight + value, value < VALUE_DIM)
    rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / VALUE_DIM + eps)
    return x * rstd * weight * z * tl.sigmoid(z)
