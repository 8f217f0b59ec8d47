"""Random bytes of each type. A random tensor is windows into them, since fresh ones would take longer than writing."""

import math
import threading
from collections.abc import Iterator

import numpy as np

from cpu_experts.formats import GGUF_FORMATS, WeightFormat

FP8_RMS = 0.6  # of random codes
FP4_RMS = 2.9

_DRAWN_WEIGHTS = 1 << 20
_WITHOUT_FLOAT16_SCALE = ("MXFP4", "IQ1_M")


class Noise:
    def __init__(self, size: int, seed: int) -> None:
        """`size` is the number of values in a usual matrix."""
        self._size = size
        self._seed = seed
        self._pools: dict[tuple[str, float], np.ndarray] = {}
        self._lock = threading.Lock()

    def windows(self, dtype: str, rms: float, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """`count` elements or blocks. `rms` means nothing to codes, whose scales lie apart."""
        with self._lock:
            if (dtype, rms) not in self._pools:
                self._pools[dtype, rms] = self._draw(dtype, rms, np.random.default_rng(self._seed))
        pool = self._pools[dtype, rms]
        while count:
            size = min(count, len(pool) // 2)
            start = rng.integers(len(pool) - size)
            yield pool[start : start + size]
            count -= size

    def _draw(self, dtype: str, rms: float, rng: np.random.Generator) -> np.ndarray:
        if dtype in ("I8", "U8", "F8_E4M3"):
            codes = np.frombuffer(rng.bytes(4 * self._size), np.uint8)
            return codes & 0xBF if dtype == "F8_E4M3" else codes  # under 2, and never NaN
        if dtype in GGUF_FORMATS:
            blocks = _random_blocks(GGUF_FORMATS[dtype], rms, rng)
            return blocks[rng.integers(len(blocks), size=4 * self._size // GGUF_FORMATS[dtype].block)]
        return as_floats(rng.standard_normal(self._size, np.float32) * np.float32(rms), dtype)


def as_floats(values: np.ndarray, dtype: str) -> np.ndarray:
    """From float32. NumPy has no BF16, so those are bits."""
    if dtype == "BF16":
        return values.view(np.uint16)[..., 1::2].copy()
    return values.astype(np.float16) if dtype == "F16" else values


def _random_blocks(weight_format: WeightFormat, rms: float, rng: np.random.Generator) -> np.ndarray:
    """uint8 [blocks, bytes], as GGUF holds them. Their weights have about this size, and a mean near zero."""
    blocks = rng.integers(0, 256, (_DRAWN_WEIGHTS // weight_format.block, sum(weight_format.planes)), np.uint8)
    if weight_format.name in _WITHOUT_FLOAT16_SCALE:
        with np.errstate(all="ignore"):
            sizes = np.sqrt(np.square(weight_format.from_gguf(blocks).decode()).mean(1))
        return blocks[(sizes > rms / 2) & (sizes < rms * 2)]

    def decoded_with(scales: list[float]) -> np.ndarray:
        blocks.view(np.float16)[:, [start // 2 for start in weight_format.gguf_scales]] = scales
        return weight_format.from_gguf(blocks).decode()

    scales = [1.0]
    if len(weight_format.gguf_scales) == 2:  # the second scales the minimums
        scales.append(-float(decoded_with([1, 0]).mean() / decoded_with([0, 1]).mean()))
    size = math.sqrt(np.square(decoded_with(scales)).mean())
    decoded_with([scale * rms / size for scale in scales])
    return blocks
