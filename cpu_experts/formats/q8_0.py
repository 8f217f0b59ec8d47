"""Q8_0: 32 signed bytes that share a float16 scale."""

import numpy as np

from cpu_experts.compiling.simd import I8, Emitter, Value, like
from cpu_experts.formats.format import ReadCodes, ReadField, SimpleFormat


class Q80(SimpleFormat):
    name = "Q8_0"
    block = 32
    planes = (32, 2)
    gguf_starts = (2, 0)
    integers = range(-128, 128)

    def decode(self, *planes: np.ndarray) -> np.ndarray:
        codes = planes[0].view(np.int8)
        scales = planes[1].view(np.float16).astype(np.float32)
        return (codes.reshape(*scales.shape, self.block) * scales[..., None]).reshape(len(codes), -1)

    def unpack(self, e: Emitter, read: ReadCodes, sub_block: int, offset: int) -> list[Value]:
        halves = (e.view(read(0, byte), I8) for byte in (0, 16))
        return [e.add(half, like(half, offset)) for half in halves]

    def scale(self, e: Emitter, read: ReadField, sub_block: int) -> Value:
        return e.widen_float16(read(1, 0, 2))


Q8_0 = Q80()
