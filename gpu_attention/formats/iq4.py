"""IQ4_NL and IQ4_XS: nibbles that choose among 16 uneven values. Byte j has those of weights j and j + 16."""

import triton
import triton.language as tl

from gpu_attention.formats.fields import (
    as_float16,
    code_table,
    look_up_nibbles,
    read_float16,
    read_four_words,
    read_two_words,
)
from gpu_attention.formats.format import GpuFormat
from gpu_attention.formats.unpacking import pick_bytes

_OFFSET = 128
_CODES = code_table((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113), _OFFSET)


@triton.jit
def _codes(plane: tl.tuple, groups: tl.tensor) -> tl.tuple:
    words = read_four_words(plane, groups)
    first_half: tl.tuple = ()
    second_half: tl.tuple = ()
    for word in tl.static_range(4):
        low, high = look_up_nibbles(words[word], _CODES)
        first_half += (pick_bytes(low, high, 0x6420),)
        second_half += (pick_bytes(low, high, 0x7531),)
    return first_half + second_half


@triton.jit
def _unpack_iq4_nl(planes: tl.tuple, groups: tl.tensor, grid: None) -> tl.tuple:
    return _codes(planes[0], groups), (read_float16(planes[1], groups),), ()


@triton.jit
def _unpack_iq4_xs(planes: tl.tuple, groups: tl.tensor, grid: None) -> tl.tuple:
    head, nibbles = read_two_words(planes[1], groups // 8)
    six_bits = nibbles >> groups % 8 * 4 & 15 | (head >> 16 + groups % 8 * 2 & 3) << 4
    return _codes(planes[0], groups), (as_float16(head) * (six_bits.to(tl.int32) - 32),), ()


IQ4_NL = GpuFormat("IQ4_NL", 32, (16, 2), _unpack_iq4_nl, _OFFSET)
IQ4_XS = GpuFormat("IQ4_XS", 256, (128, 8), _unpack_iq4_xs, _OFFSET)
