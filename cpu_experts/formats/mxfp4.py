"""MXFP4: 32 FP4 codes that share a power of two."""

from functools import cache

import numpy as np
from llvmlite import ir

from cpu_experts.compiling.simd import CACHE_LINE, F32, I8, I16, I64, Emitter, Value, X86Emitter, like
from cpu_experts.formats.format import Bfloat16Shortcut, ReadCodes, ReadField, SimpleFormat

NAN_SCALE = 0xFF
DOUBLED = [sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]  # twice each code's value

_CACHED_BLOCKS = 1 << 15  # that are rearranged at a time, so that what the steps pass on stays in the cache


class Mxfp4(SimpleFormat, Bfloat16Shortcut):
    """Byte j of the codes has weight 2j in its low nibble and 2j + 1 in its high one. A scale s means 2^(s - 127)."""

    name = "MXFP4"
    block = 32
    planes = (16, 1)
    gguf_starts = (1, 0)
    integers = range(-12, 13)
    unit = 0.5
    order = (*range(0, 32, 2), *range(1, 32, 2))
    bfloat16_order = tuple(4 * short + nibble for nibble in range(4) for short in range(8))

    def split_blocks(self, blocks: np.ndarray) -> tuple[np.ndarray, ...]:
        """There byte j has weights j and j + 16."""
        codes, scales = super().split_blocks(blocks)
        for first in range(0, len(codes), _CACHED_BLOCKS):
            part = codes[first : first + _CACHED_BLOCKS]
            pairs = part.view(np.uint16)  # bytes 2j and 2j + 1
            low = (pairs & 0x0F | pairs >> 4 & 0xF0).astype(np.uint8)
            high = (pairs >> 4 & 0x0F | pairs >> 8 & 0xF0).astype(np.uint8)
            part.view(np.uint64)[:, :1] = low.view(np.uint64)
            part.view(np.uint64)[:, 1:] = high.view(np.uint64)
        return codes, scales

    def has_finite_scales(self, rows: np.ndarray) -> bool:
        return bool(rows.reshape(-1, sum(self.planes))[:, 0].max() < NAN_SCALE)

    def decode(self, *planes: np.ndarray) -> np.ndarray:
        codes, scales = planes
        nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, self.block)
        values = np.ldexp(np.array(DOUBLED, np.float32)[nibbles], scales[..., None].astype(np.int32) - 128)
        return values.reshape(len(codes), -1)

    def unpack(self, e: Emitter, read: ReadCodes, sub_block: int, offset: int) -> list[Value]:
        table = ir.Constant(ir.VectorType(I8, 16), [value + offset for value in DOUBLED])
        codes = read(0, 0)
        halves = (e.view(half, I8) for half in (codes, e.lshr(codes, like(codes, 4))))
        return [e.look_up(table, e.and_(half, like(half, 15))) for half in halves]

    def scale(self, e: Emitter, read: ReadField, sub_block: int) -> Value:
        exponents = read(1, 0, 1)
        return e.view(e.shl(exponents, like(exponents, 23)), F32)

    def to_bfloat16(self, e: X86Emitter, *planes: Value) -> list[Value]:
        """A scale is one byte, so each has a table of its codes' values."""
        scale = e.zext(e.read(planes[1], I8), I64)
        indexes = spread_nibbles(e, planes[0])
        table = e.read(e.at(e.constant("mxfp4_tables", _bfloat16_tables()), scale, CACHE_LINE), indexes.type)
        return [e.look_up_shorts(table, indexes)]


def spread_nibbles(e: Emitter, address: Value) -> Value:
    """32 codes in `bfloat16_order`, each in the low bits of an int16. Other codes fill the bits above."""
    order = Mxfp4.bfloat16_order
    codes = e.read(address, ir.VectorType(I16, 8))
    spread = e.pick(codes, codes, [index // 4 for index in order])
    return e.lshr(spread, ir.Constant(spread.type, [index % 4 * 4 for index in order]))


@cache
def _bfloat16_tables() -> bytes:
    """For each scale, the BF16 of each doubled code, twice over because a look-up sees a fifth bit."""
    scales = (np.arange(256, dtype=np.uint32) << 23).view(np.float32)
    with np.errstate(all="ignore"):
        values = scales[:, None] * np.array(DOUBLED * 2, np.float32)
    return values.view(np.uint16)[:, 1::2].tobytes()


MXFP4 = Mxfp4()
