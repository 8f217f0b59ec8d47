"""Q4_0 and Q5_0: 32 codes that share a float16 scale. Byte j has the low four bits of weights j and j + 16."""

import triton
import triton.language as tl

from gpu_attention.formats.fields import BITS_TO_BYTES, EACH_BYTE, merge, read_float16, read_four_words, read_word
from gpu_attention.formats.format import GpuFormat


@triton.jit
def _nibbles(plane: tl.tuple, groups: tl.tensor) -> tl.tuple:
    words = read_four_words(plane, groups)
    codes: tl.tuple = ()
    for word in tl.static_range(8):
        codes += (words[word % 4] >> word // 4 * 4 & EACH_BYTE * 15,)
    return codes


@triton.jit
def _unpack_q4_0(planes: tl.tuple, groups: tl.tensor, grid: None) -> tl.tuple:
    return _nibbles(planes[0], groups), (read_float16(planes[1], groups),), ()


@triton.jit
def _unpack_q5_0(planes: tl.tuple, groups: tl.tensor, grid: None) -> tl.tuple:
    fifth_bits = read_word(planes[1], groups)
    high: tl.tuple = ()
    for word in tl.static_range(8):
        high += ((fifth_bits >> 4 * word & 15) * (BITS_TO_BYTES << 4) & EACH_BYTE << 4,)
    return merge(_nibbles(planes[0], groups), high), (read_float16(planes[2], groups),), ()


Q4_0 = GpuFormat("Q4_0", 32, (16, 2), _unpack_q4_0, offset=8)
Q5_0 = GpuFormat("Q5_0", 32, (16, 4, 2), _unpack_q5_0, offset=16)
