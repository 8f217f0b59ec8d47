"""IQ1_S and IQ1_M: a grid of 2,048 times eight of -1, 0 and 1, to which all eight add ⅛ or -⅛."""

from functools import partial

import triton
import triton.language as tl

from gpu_attention.formats.fields import (
    as_float16,
    byte_of,
    code_table,
    read_bits,
    read_float16,
    read_two_words,
    read_word,
)
from gpu_attention.formats.format import GpuFormat
from gpu_attention.formats.grid import GRID_OFFSET, SIGN_BITS, grid_of_nibbles, level_codes, look_up_eight

_EIGHTHS = code_table((-7, 1, 9, 0, -9, -1, 7, 0), GRID_OFFSET)


@triton.jit
def _unpack_iq1_s(planes: tl.tuple, groups: tl.tensor, grid: tl.tensor) -> tl.tuple:
    indexes = read_word(planes[0], groups)
    rest = read_bits(planes[1], 16 * groups, 16)  # each index's top bits, a scale and a sign
    levels = level_codes(_EIGHTHS, groups)
    codes: tl.tuple = ()
    for entry in tl.static_range(4):
        index = byte_of(indexes, entry) | rest << 8 >> 3 * entry & 0x700
        codes += look_up_eight(grid, index, (rest >> 15) * SIGN_BITS, levels)
    return codes, (read_float16(planes[2], groups // 8) * 0.125 * (rest >> 11 & 14 | 1),), ()


@triton.jit
def _unpack_iq1_m(planes: tl.tuple, groups: tl.tensor, grid: tl.tensor) -> tl.tuple:
    indexes = read_word(planes[0], groups)
    rest = read_bits(planes[1], 16 * groups, 16)  # each index's top bits and sign
    levels = level_codes(_EIGHTHS, groups)
    codes: tl.tuple = ()
    for entry in tl.static_range(4):
        index = byte_of(indexes, entry) | rest << 8 >> 4 * entry & 0x700
        codes += look_up_eight(grid, index, (rest >> 4 * entry + 3 & 1) * SIGN_BITS, levels)
    # Each 16 bits have four scales, and a nibble of the float16.
    low, high = read_two_words(planes[2], groups // 8)
    scale = as_float16(low >> 12 & 0xF | low >> 24 & 0xF0 | high >> 4 & 0xF00 | high >> 16 & 0xF000) * 0.125
    both = tl.where(groups % 8 < 4, low, high) >> groups % 4 // 2 * 16 + groups % 2 * 6
    return codes, (scale * (both << 1 & 14 | 1), scale * (both >> 2 & 14 | 1)), ()


_iq1 = partial(GpuFormat, offset=GRID_OFFSET, interleaved=True, make_grid=grid_of_nibbles)
IQ1_S = _iq1("IQ1_S", 256, (32, 16, 2), _unpack_iq1_s)
IQ1_M = _iq1("IQ1_M", 256, (32, 16, 8), _unpack_iq1_m)
