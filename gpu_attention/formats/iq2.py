"""IQ2_XXS, IQ2_XS and IQ2_S: grids of 256, 512 and 1,024 times eight weights. A scale s means (2s + 1) / 8."""

from functools import partial

import triton
import triton.language as tl

from gpu_attention.formats.fields import byte_of, code_table, read_bits, read_float16, read_two_words, read_word
from gpu_attention.formats.format import GpuFormat
from gpu_attention.formats.grid import (
    GRID_OFFSET,
    eight_signs,
    grid_of_nibbles,
    level_codes,
    look_up_eight,
    seven_signs,
)

_CODES = code_table((8, 25, 43, 0, -8, -25, -43, 0), GRID_OFFSET)


@triton.jit
def _unpack_iq2_xxs(planes: tl.tuple, groups: tl.tensor, grid: tl.tensor) -> tl.tuple:
    indexes, rest = read_two_words(planes[0], groups)  # four times seven signs, and a scale
    levels = level_codes(_CODES, groups)
    codes: tl.tuple = ()
    for entry in tl.static_range(4):
        codes += look_up_eight(grid, byte_of(indexes, entry), seven_signs(rest >> 7 * entry), levels)
    return codes, (read_float16(planes[1], groups // 8) * 0.125 * (rest >> 27 | 1),), ()


@triton.jit
def _scales_of_halves(nibbles: tl.tuple, floats: tl.tuple, groups: tl.tensor) -> tl.tuple:
    both = read_bits(nibbles, 8 * groups, 8)
    scale = read_float16(floats, groups // 8) * 0.125
    return scale * (both << 1 & 30 | 1), scale * (both >> 3 | 1)


@triton.jit
def _unpack_iq2_xs(planes: tl.tuple, groups: tl.tensor, grid: tl.tensor) -> tl.tuple:
    words = read_two_words(planes[0], groups)
    levels = level_codes(_CODES, groups)
    codes: tl.tuple = ()
    for entry in tl.static_range(4):
        bits = words[entry // 2] >> entry % 2 * 16  # an index and seven signs
        codes += look_up_eight(grid, bits & 511, seven_signs(bits >> 9), levels)
    return codes, _scales_of_halves(planes[1], planes[2], groups), ()


@triton.jit
def _unpack_iq2_s(planes: tl.tuple, groups: tl.tensor, grid: tl.tensor) -> tl.tuple:
    indexes = read_word(planes[0], groups)
    signs = read_word(planes[1], groups)
    top_bits = read_bits(planes[2], 8 * groups, 8)
    levels = level_codes(_CODES, groups)
    codes: tl.tuple = ()
    for entry in tl.static_range(4):
        index = byte_of(indexes, entry) | top_bits << 8 - 2 * entry & 0x300
        codes += look_up_eight(grid, index, eight_signs(signs >> 8 * entry), levels)
    return codes, _scales_of_halves(planes[3], planes[4], groups), ()


_iq2 = partial(GpuFormat, offset=GRID_OFFSET, interleaved=True, make_grid=grid_of_nibbles)
IQ2_XXS = _iq2("IQ2_XXS", 256, (64, 2), _unpack_iq2_xxs)
IQ2_XS = _iq2("IQ2_XS", 256, (64, 8, 2), _unpack_iq2_xs)
IQ2_S = _iq2("IQ2_S", 256, (32, 32, 8, 8, 2), _unpack_iq2_s)
