"""Finding NaN or infinity in GGUF's blocks without decoding them. Only a block's scales can hold either."""

import numpy as np

from cpu_experts.formats import FORMATS

_EXPONENT = 0x7C00  # of a float16
_NAN_E8M0 = 0xFF
# Where a block's float16 scales lie, in bytes. Any other type has one, at its start.
_OFFSETS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def has_finite_scales(dtype: str, rows: np.ndarray) -> bool:
    blocks = rows.reshape(-1, sum(FORMATS[dtype].planes))
    if dtype == "MXFP4":
        return bool(blocks[:, 0].max() < _NAN_E8M0)
    words = blocks.view(np.uint16)
    scales: list[np.ndarray]
    if dtype == "IQ1_M":  # the top nibbles of its last four words make up the scale, whose exponent is in two of them
        scales = [words[:, -1] & 0xF000 | (words[:, -2] & 0xF000) >> 4]
    else:
        scales = [words[:, offset // 2] for offset in _OFFSETS.get(dtype, (0,))]
    return all((each & _EXPONENT).max() < _EXPONENT for each in scales)
