"""FP8: an E4M3 byte for each weight. The formats differ in their scales."""

from collections.abc import Iterator

import numpy as np
from llvmlite import ir

from cpu_experts.compiling.simd import F32, I16, Emitter, Value, like
from cpu_experts.formats.minifloat import E4M3, E4M3_IN_FLOAT16, E8M0, MinifloatFormat, e4m3_as_float16, look_up_scale

# The smallest power is subnormal, and would slow every product that it meets. Only blocks of zeros have it.
_POWERS = np.array([0, *E8M0[1:]], np.float32)


class Fp8(MinifloatFormat):
    unit = E4M3_IN_FLOAT16
    order = (*range(0, 32, 2), *range(1, 32, 2))

    def widen(self, e: Emitter, codes: Value, count: int) -> Iterator[Value]:
        for first in range(0, count, 64):
            pairs = e.read(e.at(codes, first), ir.VectorType(I16, min(count - first, 64) // 2))
            sides = e.shl(pairs, like(pairs, 8)), pairs
            evens, odds = (e.widen_finite_float16(e4m3_as_float16(e, side)) for side in sides)
            for halves in zip(evens, odds, strict=True):
                yield from halves


class Mxfp8(Fp8):
    """32 weights share a power of two: a scale s means 2^(s - 127)."""

    name = "MXFP8"
    block = 32
    planes = (32, 1)

    def decode(self, *planes: np.ndarray) -> np.ndarray:
        return _scaled(planes[0], E8M0[planes[1]])

    def scale(self, e: Emitter, planes: list[Value], span: int) -> Value:
        return look_up_scale(e, "e8m0", _POWERS, e.at(planes[1], span))


class BlockFp8(Fp8):
    """Each block of a row has a float32 scale. A checkpoint has one for 128 rows, which each get a copy here."""

    def __init__(self, name: str, block: int) -> None:
        self.name = name
        self.block = block
        self.scale_span = block
        self.planes = (block, 4)

    def decode(self, *planes: np.ndarray) -> np.ndarray:
        return _scaled(planes[0], planes[1].view(np.float32))

    def scale(self, e: Emitter, planes: list[Value], span: int) -> Value:
        return e.read(e.at(planes[1], span, 4), F32)


class RowFp8(Fp8):
    """One scale for each row, or the same for all of them."""

    name = "FP8_ROW"
    block = 32
    planes = (32,)
    scale_span = 128  # any would do, and a long one costs least
    has_row_scales = True

    def decode(self, *planes: np.ndarray) -> np.ndarray:
        return _scaled(planes[0], planes[1].view(np.float32))

    def scale(self, e: Emitter, planes: list[Value], span: int) -> Value:
        return F32(1)


def _scaled(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return (E4M3[codes].reshape(*scales.shape, -1) * scales[..., None]).reshape(codes.shape)


MXFP8 = Mxfp8()
FP8_BLOCK = BlockFp8("FP8_BLOCK", 128)
FP8_BLOCK32 = BlockFp8("FP8_BLOCK32", 32)  # for rows that end in the middle of a checkpoint's block
FP8_ROW = RowFp8()
