"""Q8_0: 32 signed bytes that share a float16 scale."""

import triton
import triton.language as tl

from gpu_attention.formats.fields import read_float16, read_four_words
from gpu_attention.formats.format import GpuFormat
from gpu_attention.formats.unpacking import BYTE_FLOAT, GROUP, load_step

_MASK_AND_FLIP = tl.constexpr("lop3.b32 $0, $1, 0xFF00, 0x47008000, 0x6A;")


@triton.jit
def _unpack(planes: tl.tuple, groups: tl.tensor, grid: None) -> tl.tuple:
    words = read_four_words(planes[0], 2 * groups) + read_four_words(planes[0], 2 * groups + 1)
    codes: tl.tuple = ()
    for word in tl.static_range(8):
        codes += (words[word] ^ 0x80808080,)
    return codes, (read_float16(planes[1], groups),), ()


@triton.jit
def _second_byte_as_float(words: tl.tensor) -> tl.tensor:
    """As `byte_as_float` of the code plus 128, in one instruction."""
    bits = tl.inline_asm_elementwise(_MASK_AND_FLIP, "=r,r", [words], tl.uint32, is_pure=True, pack=1)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _operand(planes: tl.tuple, start: tl.tensor, end: tl.tensor, STEP: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Two codes at a time, as the tensor cores hold them. So dense matrices too are unpacked where they are needed."""
    ROWS: tl.constexpr = planes[0].shape[0]
    pairs = load_step(planes[0], start, end, STEP, tl.int16, CHANNELS=2).to(tl.int32)
    pairs = pairs.reshape(ROWS, STEP // GROUP, GROUP // 2)
    scales = load_step(planes[1], start, end, STEP, tl.float16, CHANNELS=GROUP).to(tl.float32)[:, :, None]
    offsets = -(BYTE_FLOAT + 128) * scales  # this and the sums below are exact in float32
    first = tl.fma(_second_byte_as_float(pairs << 8), scales, offsets)
    second = tl.fma(_second_byte_as_float(pairs), scales, offsets)
    return tl.join(first, second).to(DTYPE).reshape(ROWS, STEP)


Q8_0 = GpuFormat("Q8_0", 32, (32, 2), _unpack, offset=128, operand=_operand)
