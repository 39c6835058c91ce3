"""What the Gluon kernels share: unpacking weights into tensor-core fragments, in registers.

Gluon is Triton with explicit layouts, shared memory and pipelining. Its kernels may call Triton's
helpers, but do not run in the interpreter.

A weight becomes a 16-bit float by bit operations on two at a time, as in Marlin (Frantar et al.,
2024): put into the low mantissa bits of a power of two, an integer needs only a subtraction.
"""

from typing import cast

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from shardwright.kernels.grouping import output_rows
from shardwright.kernels.launch import Jit, Value
from shardwright.kernels.packing import fp4_bits
from shardwright.kernels.rowwise_triton import epilogue

jit = cast(Jit, gluon.jit)
at_compile_time = cast(Jit, gluon.constexpr_function)


@at_compile_time
def powers_of_two(start: int, stop: int) -> list[int]:
    """The bases of a linear layout: what each bit of a register's or a thread's number adds."""
    return [1 << bit for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]


@jit
def tile_rows(
    expert: Value, tile: Value, row: Value, N: gl.constexpr, UP: gl.constexpr, ROWS: gl.constexpr,
    GATED: gl.constexpr,
) -> Value:  # fmt: skip
    """The weight's rows that a tile holds. Those past the end repeat the last.

    A gated tile alternates 8 rows of the gate with the same 8 of `up`. A fragment gives one
    thread the rows r and r + 8, so the activation needs no exchange between threads.
    """
    if GATED:
        feature = tile * (ROWS // 2) + row // 16 * 8 + row % 8
        return expert * N + gl.minimum(feature, N - 1) + row // 8 % 2 * UP
    else:
        return expert * N + gl.minimum(tile * ROWS + row, N - 1)


@jit
def split_gate(y: Value) -> Value:
    """The gate and `up`, from products [rows, tokens] in the order of `tile_rows`."""
    ROWS: gl.constexpr = y.shape[0]
    TOKENS: gl.constexpr = y.shape[1]
    halves_last = gl.permute(gl.reshape(y, [ROWS // 16, 2, 8, TOKENS]), [0, 2, 3, 1])
    return gl.split(gl.reshape(halves_last, [ROWS // 2, TOKENS, 2]))


@jit
def store_tile(
    y: Value, up: Value, expert: Value, tile: Value, Order: Value, first: Value, count: Value,
    Out: Value, Bias: Value, Residual: Value, N: gl.constexpr, UP: gl.constexpr,
    ACTIVATION: gl.constexpr, CLAMP: gl.constexpr, GATED: gl.constexpr,
) -> None:  # fmt: skip
    """The epilogue of products [features, tokens]."""
    FEATURES: gl.constexpr = y.shape[0]
    features = tile * FEATURES + gl.arange(0, FEATURES, gl.SliceLayout(1, y.type.layout))[:, None]
    place = gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))[None, :]
    token = output_rows(Order, first, count, place)
    mask = (place < count) & (features < N)
    epilogue(
        y, up, expert, features, token, mask, Out, Bias, Residual, N, UP, ACTIVATION, CLAMP, GATED
    )


@jit
def int4_pair(words: Value, QUARTER: gl.constexpr, dtype: gl.constexpr) -> Value:
    """From 32 bits of repacked int4, the bits of two neighbours in one quarter of the block."""
    return _mask_into(words >> 4 * QUARTER, 0x000F000F, dtype)


@jit
def remove_offset(w: Value, zero: Value, ELEMENT: gl.constexpr) -> Value:
    """Subtract the zero point, and with it what `int4_pair` leaves in. Whole numbers stay exact."""
    INT4_OFFSET: gl.constexpr = 8.0 + (128.0 if w.dtype == gl.bfloat16 else 1024.0)
    if ELEMENT == "int4_repacked":
        w -= INT4_OFFSET if zero is None else zero + INT4_OFFSET
    elif zero is not None:
        w -= zero
    return w


@jit
def byte_pair(
    words: Value, PAIR: gl.constexpr, ELEMENT: gl.constexpr, dtype: gl.constexpr
) -> Value:
    """The first or the second two of a word's int8 or fp8 weights, as [..., 2] of `dtype`."""
    if ELEMENT == "fp8":
        # Sign-extended and moved to the float's exponent and mantissa. The product fixes the bias.
        extended = _permute_bytes(words, 0, 0xB3A2 if PAIR else 0x9180)
        if dtype == gl.bfloat16:
            values = as_floats((extended << 4) & ~0x780F780F, dtype) * 2.0**120
        else:
            values = as_floats((extended << 7) & ~0x407F407F, dtype) * 2.0**8
    else:
        # bfloat16 has no room for eight bits, so the sign bit's 128 is subtracted apart.
        spread = _permute_bytes(words, 0, 0x4342 if PAIR else 0x4140)
        low_bits = as_floats(_mask_into(spread, 0x007F007F, dtype), dtype)
        values = low_bits - as_floats(_mask_into(spread, 0x00800080, dtype), dtype)
    return values


@jit
def fp4_pair(words: Value, scales: Value, PAIR: gl.constexpr, dtype: gl.constexpr) -> Value:
    """The bits of the two weights in one byte of a word of FP4. `scales` are `fp4_scales`."""
    # Each nibble gets a byte, and the top bit of any such byte supplies the zeros between.
    codes = _permute_bytes(words & 0x0F0F0F0F, (words >> 4) & 0x0F0F0F0F, 0x8480 + 0x101 * PAIR)
    bits = fp4_bits(codes, dtype)
    if dtype == gl.float16:
        bits = _multiply_pairs(bits, 0x74007400, dtype)  # 2**14
    return _multiply_pairs(bits, scales, dtype)


@jit
def fp4_scales(scales: Value, dtype: gl.constexpr) -> Value:
    """Each float32 scale twice in a word. A bfloat16 one also undoes most of `fp4_bits`' bias."""
    if dtype == gl.bfloat16:
        return _permute_bytes((scales * 2.0**94).to(gl.int32, bitcast=True), 0, 0x3232)  # exact
    else:
        return scales.to(gl.float16).to(gl.uint16, bitcast=True).to(gl.int32) * 0x10001


@jit
def fp4_sums(y: Value, dtype: gl.constexpr) -> Value:
    """With the rest of that bias undone."""
    return y * 2.0**32 if dtype == gl.bfloat16 else y


@jit
def as_floats(words: Value, dtype: gl.constexpr) -> Value:
    """Each 32 bits as [..., 2] of `dtype`. It compiles to nothing."""
    low, high = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (gl.int16, gl.int16), is_pure=True, pack=1
    )
    return gl.join(low, high).to(dtype, bitcast=True)


@jit
def prefetch(pointers: Value) -> None:
    """Into the L2 cache: the 32 bytes around each address."""
    gl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;",
        "=r,l",
        [pointers],
        gl.int32,
        is_pure=False,
        pack=1,
    )


@jit
def _mask_into(words: Value, mask: Value, dtype: gl.constexpr) -> Value:
    """(words & mask) | the two floats whose last bit is worth 1, in one instruction."""
    floats = 0x43004300 if dtype == gl.bfloat16 else 0x64006400  # 128 and 1024
    return gl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xea;",
        "=r,r,r,r",
        [words, mask, floats],
        gl.int32,
        is_pure=True,
        pack=1,
    )


@jit
def _permute_bytes(low: Value, high: Value, selector: Value) -> Value:
    """Each digit of the selector picks one of the eight bytes, or with 8 added, its sign."""
    return gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], gl.int32, True, 1
    )


@jit
def _multiply_pairs(left: Value, right: Value, dtype: gl.constexpr) -> Value:
    code: gl.constexpr = (
        "mul.bf16x2 $0, $1, $2;" if dtype == gl.bfloat16 else "mul.f16x2 $0, $1, $2;"
    )
    return gl.inline_asm_elementwise(code, "=r,r,r", [left, right], gl.int32, True, 1)
