"""NVFP4: 16 FP4 codes share an E4M3 scale, and their product is exact in bfloat16. A row's scale meets its sum."""

from dataclasses import replace

import triton
import triton.language as tl

from gpu_attention.formats.format import GpuFormat
from gpu_attention.formats.mxfp4 import dots_of_words, fp4_operand
from gpu_attention.formats.unpacking import HEADROOM, load_flat, load_step, load_words, top_e4m3

_SPAN = tl.constexpr(16)
_FP4_IN_BFLOAT16 = tl.constexpr(2.0**126)  # a code's fields in a bfloat16's places give its value divided by this


@triton.jit
def _operand(planes: tl.tuple, start: tl.tensor, end: tl.tensor, STEP: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = planes[0].shape[0]
    words = load_step(planes[0], start, end, STEP, tl.uint32, CHANNELS=8).reshape(ROWS, STEP // _SPAN, 2)
    scales = top_e4m3(load_step(planes[1], start, end, STEP, tl.uint8, CHANNELS=_SPAN).to(tl.int32) << 24)
    factors = (scales * (_FP4_IN_BFLOAT16 / HEADROOM)).to(tl.uint32, bitcast=True) >> 16
    return fp4_operand(words, factors[:, :, None], DTYPE)


@triton.jit
def _dots(planes: tl.tuple, groups: tl.tensor, inputs: tl.tensor, live: tl.tensor) -> tl.tensor:
    words = load_words(planes[0] + 16 * groups[None, :], live[None, :], 4)
    scales = load_flat(planes[1].to(tl.pointer_type(tl.uint16)) + groups[None, :], live[None, :]).to(tl.int32)
    sums, units = dots_of_words(words, inputs, live)
    first, second = tl.sum(sums.reshape(words.shape[0], words.shape[1], 2, 2), 3).split()
    return (first * top_e4m3(scales << 24) + second * top_e4m3(scales << 16)) * units


NVFP4 = GpuFormat("NVFP4", 32, (16, 2), operand=_operand, headroom=HEADROOM.value, dots=_dots, has_row_scales=True)
NVFP4_CT = replace(NVFP4, name="NVFP4_CT", row_scales_divide=True)
