"""FP8: an E4M3 byte for each weight. The formats differ in their scales. Inputs are never rounded."""

import triton
import triton.language as tl

from gpu_attention.formats.fields import split_four
from gpu_attention.formats.format import GpuFormat
from gpu_attention.formats.unpacking import (
    E4M3_MOVED,
    GROUP,
    HEADROOM,
    expand_scales,
    fp8_operand,
    load_flat,
    load_step,
    load_words,
    place_fp8,
    top_e4m3,
)

_WIDEN_FOUR = tl.constexpr("""{
.reg .b16 low, high, first, second;
.reg .b32 pair;
mov.b32 {low, high}, $4;
cvt.rn.f16x2.e4m3x2 pair, low;  mov.b32 {first, second}, pair; cvt.f32.f16 $0, first; cvt.f32.f16 $1, second;
cvt.rn.f16x2.e4m3x2 pair, high; mov.b32 {first, second}, pair; cvt.f32.f16 $2, first; cvt.f32.f16 $3, second;
}""")

# $3 and $4 are the high and the low bits of a float32 scale. So a weight is rounded once, and its scale not at all.
_SCALE_PAIR_FINELY = tl.constexpr("""{
.reg .b32 pair, zeros;
mov.b32 zeros, 0x80008000;
fma.rn.bf16x2 pair, $2, $4, zeros;
fma.rn.bf16x2 pair, $2, $3, pair;
mov.b32 {$0, $1}, pair;
}""")


@triton.jit
def _widen_four(word: tl.tensor) -> tl.tuple:
    """A word's E4M3 values, as float32."""
    if tl.target_info.cuda_capability_geq(8, 9):
        values = tl.inline_asm_elementwise(
            _WIDEN_FOUR, "=f,=f,=f,=f,r", [word], (tl.float32, tl.float32, tl.float32, tl.float32), is_pure=True, pack=1
        )
    else:
        values = ()
        for byte in tl.static_range(4):
            values += (top_e4m3(word.to(tl.int32, bitcast=True) << 24 - 8 * byte),)
    return values


@triton.jit
def _unscaled_dots(planes: tl.tuple, groups: tl.tensor, inputs: tl.tensor, live: tl.tensor) -> tl.tensor:
    sums = tl.zeros((planes[0].shape[0], groups.numel, 4), tl.float32)
    for first in tl.static_range(0, GROUP, 16):
        words = load_words(planes[0] + GROUP * groups[None, :] + first, live[None, :], 4)
        # Loads of eight values leave them in the thread that holds their weights.
        at = inputs[:, None] + first + tl.arange(0, 8)[None, :]
        values = tl.join(tl.load(at, live[:, None], 0.0), tl.load(at + 8, live[:, None], 0.0)).to(tl.float32)
        for_each_byte = split_four(values.permute(0, 2, 1).reshape(groups.numel, 4, 4))
        weights = _widen_four(words)
        for byte in tl.static_range(4):
            sums = tl.fma(weights[byte], for_each_byte[byte][None, :, :], sums)
    return tl.sum(sums, 2)


@triton.jit
def _load_pairs(planes: tl.tuple, start: tl.tensor, end: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    return load_step(planes[0], start, end, STEP, tl.uint16, CHANNELS=2)


@triton.jit
def _mxfp8_operand(
    planes: tl.tuple, start: tl.tensor, end: tl.tensor, STEP: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    exponents = load_step(planes[1], start, end, STEP, tl.uint8, CHANNELS=GROUP)
    return fp8_operand(_load_pairs(planes, start, end, STEP), exponents, DTYPE)


@triton.jit
def _mxfp8_dots(planes: tl.tuple, groups: tl.tensor, inputs: tl.tensor, live: tl.tensor) -> tl.tensor:
    exponents = load_flat(planes[1] + groups[None, :], live[None, :])
    return _unscaled_dots(planes, groups, inputs, live) * expand_scales(exponents)


@triton.jit
def _row_operand(
    planes: tl.tuple, start: tl.tensor, end: tl.tensor, STEP: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    ones = tl.full((planes[0].shape[0], 1), 127, tl.uint8)
    return fp8_operand(_load_pairs(planes, start, end, STEP), ones, DTYPE)


@triton.jit
def _block_operand(
    planes: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    STEP: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr = 128,
) -> tl.tensor:
    ROWS: tl.constexpr = planes[0].shape[0]
    scales = load_step(planes[1], start, end, STEP, tl.float32, CHANNELS=BLOCK)
    factors = (scales * (E4M3_MOVED / HEADROOM))[:, :, None]
    pairs = _load_pairs(planes, start, end, STEP).reshape(ROWS, scales.shape[1], STEP // 2 // scales.shape[1])
    placed = place_fp8(pairs, DTYPE)
    if DTYPE.is_bf16():
        high = factors.to(tl.uint32, bitcast=True) & 0xFFFF0000
        low = (factors - high.to(tl.float32, bitcast=True)).to(tl.uint32, bitcast=True)
        operands = [placed, (high >> 16) * 0x10001, (low >> 16) * 0x10001]
        first, second = tl.inline_asm_elementwise(
            _SCALE_PAIR_FINELY, "=h,=h,r,r,r", operands, (tl.bfloat16, tl.bfloat16), is_pure=True, pack=1
        )
    else:
        first = (placed << 16).to(tl.float32, bitcast=True) * factors
        second = (placed & 0xFFFF0000).to(tl.float32, bitcast=True) * factors
    return tl.join(first, second).reshape(ROWS, STEP)


@triton.jit
def _block_dots(
    planes: tl.tuple, groups: tl.tensor, inputs: tl.tensor, live: tl.tensor, BLOCK: tl.constexpr = 128
) -> tl.tensor:
    scales = load_flat(planes[1].to(tl.pointer_type(tl.float32)) + groups[None, :] // (BLOCK // GROUP), live[None, :])
    return _unscaled_dots(planes, groups, inputs, live) * scales


@triton.jit
def _block32_operand(
    planes: tl.tuple, start: tl.tensor, end: tl.tensor, STEP: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    return _block_operand(planes, start, end, STEP, DTYPE, 32)


@triton.jit
def _block32_dots(planes: tl.tuple, groups: tl.tensor, inputs: tl.tensor, live: tl.tensor) -> tl.tensor:
    return _block_dots(planes, groups, inputs, live, 32)


_HEADROOM = HEADROOM.value
MXFP8 = GpuFormat("MXFP8", 32, (32, 1), operand=_mxfp8_operand, headroom=_HEADROOM, dots=_mxfp8_dots)
FP8_BLOCK = GpuFormat("FP8_BLOCK", 128, (128, 4), operand=_block_operand, headroom=_HEADROOM, dots=_block_dots)
FP8_BLOCK32 = GpuFormat("FP8_BLOCK32", 32, (32, 4), operand=_block32_operand, headroom=_HEADROOM, dots=_block32_dots)
FP8_ROW = GpuFormat(
    "FP8_ROW", 32, (32,), operand=_row_operand, headroom=_HEADROOM, dots=_unscaled_dots, has_row_scales=True
)
