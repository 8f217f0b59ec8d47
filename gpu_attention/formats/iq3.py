"""IQ3_XXS and IQ3_S: grids of 256 and 512 times four weights."""

import triton
import triton.language as tl

from gpu_attention.formats.fields import EACH_BYTE, byte_of, read_bits, read_float16, read_two_words, read_word
from gpu_attention.formats.format import GpuFormat
from gpu_attention.formats.grid import GRID_OFFSET, eight_signs, grid_of_bytes, look_up, seven_signs


@triton.jit
def _with_signs(codes: tl.tensor, signs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """The first or last four of eight weights. 64 − v is 64 + v with seven bits flipped, plus one."""
    negative = signs >> 2 + 4 * HALF & EACH_BYTE
    return (codes ^ negative * 127) + negative


@triton.jit
def _unpack_iq3_xxs(planes: tl.tuple, groups: tl.tensor, grid: tl.tensor) -> tl.tuple:
    indexes = read_two_words(planes[0], groups)
    rest = read_word(planes[1], groups)  # four times seven signs, and a scale
    codes: tl.tuple = ()
    for word in tl.static_range(8):
        entry = look_up(grid, byte_of(indexes[word // 4], word % 4))
        codes += (_with_signs(entry, seven_signs(rest >> word // 2 * 7), word % 2),)
    return codes, (read_float16(planes[2], groups // 8) * 0.25 * (rest >> 27 | 1),), ()


@triton.jit
def _unpack_iq3_s(planes: tl.tuple, groups: tl.tensor, grid: tl.tensor) -> tl.tuple:
    indexes = read_two_words(planes[0], groups)
    ninth_bits = read_bits(planes[1], 8 * groups, 8)
    signs = read_word(planes[2], groups)
    codes: tl.tuple = ()
    for word in tl.static_range(8):
        entry = look_up(grid, byte_of(indexes[word // 4], word % 4) | ninth_bits << 8 - word & 0x100)
        codes += (_with_signs(entry, eight_signs(signs >> word // 2 * 8), word % 2),)
    return codes, (read_float16(planes[4], groups // 8) * (2 * read_bits(planes[3], 4 * groups, 4) + 1),), ()


IQ3_XXS = GpuFormat("IQ3_XXS", 256, (64, 32, 2), _unpack_iq3_xxs, GRID_OFFSET, make_grid=grid_of_bytes)
IQ3_S = GpuFormat("IQ3_S", 256, (64, 8, 32, 4, 2), _unpack_iq3_s, GRID_OFFSET, make_grid=grid_of_bytes)
