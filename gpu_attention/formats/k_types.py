"""Q2_K to Q6_K: blocks of eight groups with a float16 scale, which a small integer multiplies for each 16 or 32."""

from functools import partial

import triton
import triton.language as tl

from gpu_attention.formats.fields import (
    EACH_BYTE,
    as_float16,
    merge,
    read_bits,
    read_float16,
    read_four_words,
    read_run,
    read_word,
)
from gpu_attention.formats.format import GpuFormat


@triton.jit
def _unpack_q2_k(planes: tl.tuple, groups: tl.tensor, grid: None) -> tl.tuple:
    nibbles = read_bits(planes[1], 16 * groups, 16)
    floats = read_word(planes[2], groups // 8)
    scale = as_float16(floats)
    minimum = as_float16(floats >> 16)
    scales = scale * (nibbles & 15), scale * (nibbles >> 8 & 15)
    minimums = minimum * (nibbles >> 4 & 15), minimum * (nibbles >> 12)
    return read_run(planes[0], groups // 4, groups % 4 * 2, 2), scales, minimums


@triton.jit
def _unpack_q3_k(planes: tl.tuple, groups: tl.tensor, grid: None) -> tl.tuple:
    blocks = groups // 8
    codes = merge(read_run(planes[0], groups // 4, groups % 4 * 2, 2), read_run(planes[1], blocks, groups % 8, 1, 2))
    # The halves' scales lie in neighbouring bytes.
    low = read_bits(planes[2], 96 * blocks + groups % 4 * 16 + groups % 8 // 4 * 4, 12) & 0x0F0F
    high = read_bits(planes[2], 96 * blocks + 64 + groups % 2 * 16 + groups % 8 // 2 * 2, 10) & 0x0303
    both = (low | high << 4).to(tl.int32)
    scale = read_float16(planes[3], blocks)
    return codes, (scale * ((both & 255) - 32), scale * ((both >> 8) - 32)), ()


@triton.jit
def _six_bits(first_four: tl.tensor, nibbles: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """A block's first four are in a word's bytes. The others have a nibble each, and the bits left over."""
    last_four = nibbles & EACH_BYTE * 0x0F | first_four >> 2 & EACH_BYTE * 0x30
    return tl.where(groups % 8 < 4, first_four, last_four) >> groups % 4 * 8 & 63


@triton.jit
def _unpack_q4_k(planes: tl.tuple, groups: tl.tensor, grid: None) -> tl.tuple:
    floats, scales, minimums, nibbles = read_four_words(planes[1], groups // 8)
    scale = as_float16(floats) * _six_bits(scales, nibbles, groups)
    minimum = as_float16(floats >> 16) * _six_bits(minimums, nibbles >> 4, groups)
    return read_run(planes[0], groups // 2, groups % 2 * 4, 4), (scale,), (minimum,)


@triton.jit
def _unpack_q5_k(planes: tl.tuple, groups: tl.tensor, grid: None) -> tl.tuple:
    low, scales, minimums = _unpack_q4_k((planes[0], planes[2]), groups, grid)
    return merge(low, read_run(planes[1], groups // 8, groups % 8, 1, 4)), scales, minimums


@triton.jit
def _unpack_q6_k(planes: tl.tuple, groups: tl.tensor, grid: None) -> tl.tuple:
    low = read_run(planes[0], groups // 4 * 2 + groups % 2, groups % 4 // 2 * 4, 4)
    high = read_run(planes[1], groups // 4, groups % 4 * 2, 2, 4)
    both = read_bits(planes[2], 16 * groups, 16)
    scale = read_float16(planes[3], groups // 8)
    return merge(low, high), (scale * both.to(tl.int8), scale * (both >> 8).to(tl.int8)), ()


_k_type = partial(GpuFormat, groups_share_bytes=True)
Q2_K = _k_type("Q2_K", 256, (64, 16, 4), _unpack_q2_k, middle=2)
Q3_K = _k_type("Q3_K", 256, (64, 32, 12, 2), _unpack_q3_k, offset=4)
Q4_K = _k_type("Q4_K", 256, (128, 16), _unpack_q4_k, middle=8)
Q5_K = _k_type("Q5_K", 256, (128, 32, 16), _unpack_q5_k, middle=16)
Q6_K = _k_type("Q6_K", 256, (128, 64, 16, 2), _unpack_q6_k, offset=32)
