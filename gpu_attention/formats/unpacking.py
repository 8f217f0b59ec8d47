"""Device code that turns FP8 and FP4 weights into operands of `tl.dot`.

Moving a code's sign, exponent and mantissa to their places in a bfloat16 gives its value times a tiny power of two,
subnormals included. One multiplication undoes that and applies the block's scale. So that this factor cannot overflow,
operands come out HEADROOM times too small, and the caller multiplies its sums by HEADROOM.

Triton unpacks an operand in the registers that the tensor cores read only if it depends on nothing but loads and
constants. Any index or loop variable in that chain sends it through shared memory a second time.
"""

import triton
import triton.language as tl

HEADROOM = tl.constexpr(2.0**64)

# In an mma instruction each of four lanes has eight of every 32 columns. Here a lane fills its columns from one block
# of 32 channels, so FP4 operands come out shuffled within each run of 128, and inputs are stored in the same order.
FP4_RUN = tl.constexpr(128)

_TAKE_SIGNS = tl.constexpr("lop3.b32 $0, 0x88008800, $1, $2, 0xCA;")
_SCALE_PAIR = tl.constexpr("""{
.reg .b32 pair, zeros;
mov.b32 zeros, 0x80008000;
fma.rn.bf16x2 pair, $2, $3, zeros;
mov.b32 {$0, $1}, pair;
}""")


@triton.jit
def expand_scales(exponents: tl.tensor) -> tl.tensor:
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def load_columns(pointers: tl.tensor, columns: tl.tensor, END: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Zeros from column END on, at no cost when the steps end there."""
    return tl.load(pointers) if END % STEP == 0 else tl.load(pointers, columns < END, 0.0)


@triton.jit
def load_flat(pointers: tl.tensor, mask: tl.tensor, RUN: tl.constexpr = 1) -> tl.tensor:
    """Spreads threads over the last axis, where Triton's own choice for scattered items varies with its version."""
    flat = pointers.reshape(pointers.numel)
    mask = mask.broadcast_to(pointers.shape).reshape(pointers.numel)
    if RUN > 1:
        flat, mask = tl.max_contiguous(tl.multiple_of(flat, 16), RUN), tl.max_constancy(mask, RUN)
    return tl.load(flat, mask, 0).reshape(pointers.shape)


@triton.jit
def _factor_bits(exponents: tl.tensor, BIAS: tl.constexpr) -> tl.tensor:
    """The bfloat16 that scales a code whose exponent has this bias. A scale beyond its range becomes infinite."""
    return tl.minimum(exponents.to(tl.int32) + (127 - BIAS - 64), 255) << 7


@triton.jit
def _scale_pair(pair: tl.tensor, factors: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A word of two bfloat16 to a new last axis."""
    if DTYPE.is_bf16():
        low, high = tl.inline_asm_elementwise(
            _SCALE_PAIR, "=h,=h,r,r", [pair, factors * 0x10001], (tl.bfloat16, tl.bfloat16), is_pure=True, pack=1
        )
    else:
        factor = (factors << 16).to(tl.float32, bitcast=True)
        low = (pair << 16).to(tl.float32, bitcast=True) * factor
        high = (pair & 0xFFFF0000).to(tl.float32, bitcast=True) * factor
    return tl.join(low, high)


@triton.jit
def fp8_operand(pairs: tl.tensor, exponents: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Pairs of E4M3 codes, uint16 [rows, n / 2], and their scales [rows, blocks] to [rows, n]."""
    ROWS: tl.constexpr = pairs.shape[0]
    BLOCKS: tl.constexpr = exponents.shape[1]
    word = pairs.to(tl.uint32).reshape(ROWS, BLOCKS, pairs.shape[1] // BLOCKS)
    # Each code goes to a half of its own, below eight copies of its sign.
    if DTYPE.is_bf16():
        word = tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x9180;", "=r,r", [word], tl.uint32, is_pure=True, pack=1)
    else:
        word = (word | (word << 8)) & 0x00FF00FF
        word |= (word & 0x00800080) * 0x1FE
    operand = _scale_pair((word << 4) & 0x87F087F0, _factor_bits(exponents, 7)[:, :, None], DTYPE)
    return operand.reshape(ROWS, 2 * pairs.shape[1])


@triton.jit
def _take_signs(signs: tl.tensor, rest: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE.is_bf16():  # the same in one instruction
        merged = tl.inline_asm_elementwise(_TAKE_SIGNS, "=r,r,r", [signs, rest], tl.uint32, is_pure=True, pack=1)
    else:
        merged = (signs & 0x88008800) | (rest & 0x77FF77FF)
    return merged


@triton.jit
def _fp4_pairs(spread: tl.tensor, factors: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    first, second = (spread << 4) & 0x81C081C0, spread & 0x81C081C0
    return tl.join(_scale_pair(first, factors, DTYPE), _scale_pair(second, factors, DTYPE))


@triton.jit
def fp4_operand(words: tl.tensor, exponents: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Eight codes a word, uint32 [rows, n / 8], and scales [rows, n / 32] to [rows, n] in `fp4_channel` order."""
    ROWS: tl.constexpr = words.shape[0]
    RUNS: tl.constexpr = words.shape[1] * 8 // FP4_RUN
    words = words.reshape(ROWS, RUNS, 4, 4)
    factors = _factor_bits(exponents, 1).reshape(ROWS, RUNS, 4, 1)
    # Each half of a word has four codes. Two at a time get their signs seven bits above their magnitudes.
    lower, upper = _take_signs(words << 8, words << 2, DTYPE), _take_signs(words, words >> 6, DTYPE)
    operand = tl.join(_fp4_pairs(lower, factors, DTYPE), _fp4_pairs(upper, factors, DTYPE))
    # From [row, run, lane, word, half, second, upper] to [row, run, upper, second, lane, word, half].
    return operand.permute(0, 1, 6, 5, 2, 3, 4).reshape(ROWS, RUNS * FP4_RUN)


@triton.jit
def fp4_channel(column: tl.tensor) -> tl.tensor:
    """The channel that stands in a column of `fp4_operand`."""
    half, word, lane, code = column & 1, (column >> 1) & 3, (column >> 3) & 3, (column >> 5) & 3
    return column // FP4_RUN * FP4_RUN + lane * 32 + word * 8 + half * 4 + code


@triton.jit
def in_fp4_order(values: tl.tensor) -> tl.tensor:
    # From [row, run, lane, word, half, code] to [row, run, code, lane, word, half].
    runs = values.reshape(values.shape[0], values.shape[1] // FP4_RUN, 4, 4, 2, 4)
    return runs.permute(0, 1, 5, 2, 3, 4).reshape(values.shape)
