"""MXFP4: 32 FP4 codes that share a power of two."""

import triton
import triton.language as tl

from gpu_attention.formats.format import GpuFormat
from gpu_attention.formats.rounding import round_to_int8
from gpu_attention.formats.unpacking import (
    GROUP,
    HEADROOM,
    expand_scales,
    factor_bits,
    load_flat,
    load_step,
    load_words,
    scale_pair,
)

_TAKE_SIGNS = tl.constexpr("lop3.b32 $0, 0x88008800, $1, $2, 0xCA;")
# Eight codes against eight int8 values. prmt looks up twice the magnitude, and gives 0 where a code's sign bit is set;
# flipping the sign bits picks out the negative weights instead. The table takes in the sign bit of $4, which is 0,
# because a plain constant is moved into a register again before each look-up.
_DOT_OF_EIGHT = tl.constexpr("""{
.reg .b32 table, flipped, w, plus, minus;
shr.u32 table, $4, 31;
or.b32 table, table, 0x03020100;
xor.b32 flipped, $1, 0x88888888;
prmt.b32 w, table, 0x0C080604, $1;      dp4a.s32.s32 plus, w, $2, 0;
prmt.b32 w, table, 0x0C080604, flipped; dp4a.s32.s32 minus, w, $2, 0;
shr.u32 w, $1, 16;      prmt.b32 w, table, 0x0C080604, w; dp4a.s32.s32 plus, w, $3, plus;
shr.u32 w, flipped, 16; prmt.b32 w, table, 0x0C080604, w; dp4a.s32.s32 minus, w, $3, minus;
sub.s32 $0, plus, minus;
}""")


@triton.jit
def _take_signs(signs: tl.tensor, rest: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE.is_bf16():  # the same in one instruction
        merged = tl.inline_asm_elementwise(_TAKE_SIGNS, "=r,r,r", [signs, rest], tl.uint32, is_pure=True, pack=1)
    else:
        merged = (signs & 0x88008800) | (rest & 0x77FF77FF)
    return merged


@triton.jit
def _scale_pairs(spread: tl.tensor, factors: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    first = scale_pair((spread << 4) & 0x81C081C0, factors, DTYPE)
    second = scale_pair(spread & 0x81C081C0, factors, DTYPE)
    return tl.join(first, second)


@triton.jit
def fp4_operand(words: tl.tensor, factors: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Codes [rows, blocks, words] and the bits of their bfloat16 factors [rows, blocks, 1] to [rows, channels]."""
    # Each half of a word has four codes. Two at a time get their signs seven bits above their magnitudes.
    lower = _take_signs(words << 8, words << 2, DTYPE)
    upper = _take_signs(words, words >> 6, DTYPE)
    weights = tl.join(_scale_pairs(lower, factors, DTYPE), _scale_pairs(upper, factors, DTYPE))
    # From [row, block, word, half, second, upper] to [row, block, word, half, upper, second].
    return weights.permute(0, 1, 2, 3, 5, 4).reshape(words.shape[0], 8 * words.shape[1] * words.shape[2])


@triton.jit
def _operand(planes: tl.tuple, start: tl.tensor, end: tl.tensor, STEP: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = planes[0].shape[0]
    words = load_step(planes[0], start, end, STEP, tl.uint32, CHANNELS=8).reshape(ROWS, STEP // GROUP, 4)
    exponents = load_step(planes[1], start, end, STEP, tl.uint8, CHANNELS=GROUP)
    return fp4_operand(words, factor_bits(exponents, 1)[:, :, None], DTYPE)


@triton.jit
def _rounded_dots(words: tl.tensor, inputs: tl.tensor, live: tl.tensor) -> tl.tuple:
    rounded, steps = round_to_int8(inputs, live)
    low, high = rounded.split()
    operands = [words, low[None, :, :], high[None, :, :], steps.to(tl.int32, bitcast=True)[None, :, None]]
    doubled = tl.inline_asm_elementwise(_DOT_OF_EIGHT, "=r,r,r,r,r", operands, tl.int32, is_pure=True, pack=1)
    return doubled, (0.5 * steps)[None, :]


@triton.jit
def _exact_dots(words: tl.tensor, inputs: tl.tensor, live: tl.tensor) -> tl.tuple:
    sums = tl.zeros(words.shape, tl.float32)
    for nibble in range(8):
        codes = words >> 4 * nibble
        doubled = ((0xC8643210 >> 4 * (codes & 7)) & 15).to(tl.float32)
        values = tl.load(inputs[:, None] + 8 * tl.arange(0, 4)[None, :] + nibble, live[:, None], 0.0)
        sums += tl.where((codes & 8) != 0, -doubled, doubled) * values[None, :, :]
    return sums, 0.5


@triton.jit
def dots_of_words(words: tl.tensor, inputs: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The sum of each word's eight products, [rows, n, 4], and the unit in which each group's are counted."""
    if inputs.dtype.element_ty == tl.bfloat16:
        sums, units = _rounded_dots(words, inputs, live)
    else:
        sums, units = _exact_dots(words, inputs, live)
    return sums, units


@triton.jit
def _dots(planes: tl.tuple, groups: tl.tensor, inputs: tl.tensor, live: tl.tensor) -> tl.tensor:
    words = load_words(planes[0] + 16 * groups[None, :], live[None, :], 4)
    exponents = load_flat(planes[1] + groups[None, :], live[None, :])
    sums, units = dots_of_words(words, inputs, live)
    return tl.sum(sums, 2) * units * expand_scales(exponents)


MXFP4 = GpuFormat("MXFP4", 32, (16, 1), operand=_operand, headroom=HEADROOM.value, dots=_dots)
