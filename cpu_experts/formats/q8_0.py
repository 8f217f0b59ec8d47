"""Q8_0: 32 signed bytes that share a float16 scale."""

import numpy as np

from cpu_experts.formats.format import WeightFormat


class Q80(WeightFormat):
    name = "Q8_0"
    block = 32
    planes = (32, 2)

    def decode(self, *planes: np.ndarray) -> np.ndarray:
        codes, scales = planes[0].view(np.int8), planes[1].view(np.float16).astype(np.float32)
        return (codes.reshape(*scales.shape, self.block) * scales[..., None]).reshape(len(codes), -1)


Q8_0 = Q80()
