"""MXFP4: 32 FP4 codes that share a power of two."""

import numpy as np

from cpu_experts.formats.format import WeightFormat

DOUBLED = [sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]  # twice each code's value


class Mxfp4(WeightFormat):
    """Byte j of the codes has weight 2j in its low nibble and 2j + 1 in its high one. A scale s means 2^(s - 127)."""

    name = "MXFP4"
    block = 32
    planes = (16, 1)

    def decode(self, *planes: np.ndarray) -> np.ndarray:
        codes, scales = planes
        nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, self.block)
        values = np.ldexp(np.array(DOUBLED, np.float32)[nibbles], scales[..., None].astype(np.int32) - 128)
        return values.reshape(len(codes), -1)


MXFP4 = Mxfp4()
