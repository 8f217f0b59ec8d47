"""Q4_0 and IQ4_NL: 32 nibbles that share a float16 scale. They differ in what a nibble means."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from cpu_experts.compiling.simd import I8, Emitter, Value, like
from cpu_experts.formats.format import ReadCodes, ReadField, SimpleFormat

NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Nibbles(SimpleFormat):
    """Byte j of the codes has weight j in its low nibble and j + 16 in its high one."""

    block = 32
    planes = (16, 2)
    gguf_starts = (2, 0)

    def __init__(self, name: str, values: Sequence[int]) -> None:
        self.name = name
        self.integers = range(min(values), max(values) + 1)
        self._values = values

    def decode(self, *planes: np.ndarray) -> np.ndarray:
        scales = planes[1].view(np.float16).astype(np.float32)
        codes = planes[0].reshape(*scales.shape, 16)
        values = np.array(self._values, np.float32)[np.concatenate([codes & 15, codes >> 4], -1)]
        return (values * scales[..., None]).reshape(len(codes), -1)

    def unpack(self, e: Emitter, read: ReadCodes, sub_block: int, offset: int) -> list[Value]:
        codes = read(0, 0)
        halves = [e.view(half, I8) for half in (codes, e.lshr(codes, like(codes, 4)))]
        nibbles = [e.and_(half, like(half, 15)) for half in halves]
        if isinstance(self._values, range):
            return [e.add(half, like(half, self._values.start + offset)) for half in nibbles]
        table = ir.Constant(ir.VectorType(I8, 16), [value + offset for value in self._values])
        return [e.look_up(table, half) for half in nibbles]

    def scale(self, e: Emitter, read: ReadField, sub_block: int) -> Value:
        return e.widen_float16(read(1, 0, 2))


Q4_0 = Nibbles("Q4_0", range(-8, 8))
IQ4_NL = Nibbles("IQ4_NL", NON_LINEAR)
