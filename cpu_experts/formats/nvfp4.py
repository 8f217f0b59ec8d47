"""NVFP4: 16 FP4 codes share an E4M3 scale, and the whole matrix shares a float32."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from llvmlite import ir

from cpu_experts.compiling.simd import F32, I8, I16, I64, Emitter, Value, X86Emitter, like
from cpu_experts.formats.format import Bfloat16Shortcut
from cpu_experts.formats.minifloat import E4M3, WIDENED, MinifloatFormat, look_up_scale
from cpu_experts.formats.mxfp4 import DOUBLED, MXFP4, spread_nibbles


class Nvfp4(MinifloatFormat, Bfloat16Shortcut):
    """A block is two of NVIDIA's, with the codes as in MXFP4. Each row has a copy of the matrix's scale."""

    block = 32
    planes = (16, 2)
    integers = MXFP4.integers
    unit = MXFP4.unit
    scale_span = 16
    has_row_scales = True
    order = tuple(first + weight for first in range(0, 32, 8) for weight in (0, 2, 4, 6, 1, 3, 5, 7))
    bfloat16_order = MXFP4.bfloat16_order

    def __init__(self, name: str, row_scales_divide: bool) -> None:
        self.name = name
        self.row_scales_divide = row_scales_divide

    def decode(self, *planes: np.ndarray) -> np.ndarray:
        codes, scales, row_scales = planes
        combine = np.divide if self.row_scales_divide else np.multiply
        factors = combine(E4M3[scales], row_scales.view(np.float32))
        nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, self.scale_span)
        values = np.array(DOUBLED, np.float32) * self.unit
        return (values[nibbles] * factors[..., None]).reshape(len(codes), -1)

    def widen(self, e: Emitter, codes: Value, count: int) -> Iterator[Value]:
        table = ir.Constant(ir.VectorType(I8, 16), DOUBLED)
        lanes = [weight // 2 + weight % 2 * WIDENED // 2 for weight in self.order[:WIDENED]]
        for first in range(0, count, WIDENED):
            stored = e.read(e.at(codes, first // 2), ir.VectorType(I8, WIDENED // 2))
            doubled = e.look_up_nibbles(table, e.pick(stored, e.lshr(stored, like(stored, 4)), lanes))
            yield e.sitofp(doubled, ir.VectorType(F32, WIDENED))

    def scale(self, e: Emitter, planes: list[Value], span: int) -> Value:
        return look_up_scale(e, "e4m3", E4M3, e.at(planes[1], span))

    def to_bfloat16(self, e: X86Emitter, *planes: Value) -> list[Value]:
        """Each scale has a table of its codes' values, which are exact. An index's fifth bit picks the table."""
        tables = e.constant("nvfp4_tables", _bfloat16_tables())
        scales = (e.zext(e.read(e.at(planes[1], span), I8), I64) for span in range(2))
        table = e.join([e.read(e.at(tables, scale, 32), ir.VectorType(I16, 16)) for scale in scales])
        nibbles = spread_nibbles(e, planes[0])
        spans = ir.Constant(nibbles.type, [weight // self.scale_span << 4 for weight in self.bfloat16_order])
        return [e.look_up_shorts(table, e.or_(e.and_(nibbles, like(nibbles, 15)), spans))]


@cache
def _bfloat16_tables() -> bytes:
    """For each scale, the BF16 of each doubled code."""
    return (E4M3[:, None] * np.array(DOUBLED, np.float32)).view(np.uint16)[:, 1::2].tobytes()


NVFP4 = Nvfp4("NVFP4", row_scales_divide=False)  # ModelOpt's and Quark's
NVFP4_CT = Nvfp4("NVFP4_CT", row_scales_divide=True)  # compressed-tensors'
