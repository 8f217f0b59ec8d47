"""Random experts in any format, for timing and checking kernels."""

import numpy as np

from cpu_experts.formats import Quantized, WeightFormat
from cpu_experts.layout import ExpertFormats, matrix_shapes

_DRAWN_WEIGHTS = 1 << 20
_LARGEST_WEIGHTS = (2**-7, 2**-2)  # the range in which a block's largest weight must lie
_ROW_SCALE = 2**-12  # which brings the largest FP8 codes into that range


def random_expert(formats: ExpertFormats, hidden: int, inter: int, rng: np.random.Generator) -> list[Quantized]:
    return [random_matrix(each, *shape, rng) for each, shape in zip(formats, matrix_shapes(hidden, inter), strict=True)]


def as_slot(matrices: list[Quantized]) -> np.ndarray:
    """The expert's bytes, as one slice."""
    return np.concatenate([plane.reshape(-1) for matrix in matrices for plane in matrix.planes])


def random_matrix(weight_format: WeightFormat, rows: int, columns: int, rng: np.random.Generator) -> Quantized:
    """Made of those blocks of random bytes that decode to weights of a usual size."""
    count = _DRAWN_WEIGHTS // weight_format.block
    blocks = [rng.integers(0, 256, (count, size), np.uint8) for size in weight_format.planes]
    row_scale = np.float32(1 / _ROW_SCALE if weight_format.row_scales_divide else _ROW_SCALE)
    if weight_format.has_row_scales:
        blocks.append(np.full((count, 1), row_scale).view(np.uint8))
    with np.errstate(all="ignore"):
        largest = np.abs(weight_format.decode(*blocks)).max(1)
    usual = np.flatnonzero((largest >= _LARGEST_WEIGHTS[0]) & (largest <= _LARGEST_WEIGHTS[1]))
    chosen = rng.choice(usual, rows * columns // weight_format.block)
    planes = [plane[chosen].reshape(rows, -1) for plane in blocks[: len(weight_format.planes)]]
    if weight_format.has_row_scales:
        planes.append(np.full((rows, 1), row_scale).view(np.uint8))
    return Quantized(weight_format, tuple(planes))
