"""How the work of a dense product is cut into programs."""

from typing import NamedTuple

import torch

from gpu_attention.card import HOPPER, capability
from gpu_attention.formats.format import GpuFormat
from gpu_attention.tokens import FEW_TOKENS

LONG_RUN = 2048  # tokens. Longer runs get the same tiles
MOST_UNROUNDED_TOKENS = 128  # more are rounded to FP8, where the weights are FP8 too


class VectorTile(NamedTuple):
    rows: int
    warps: int
    chunk: int  # neighbouring weights that a thread reads


class MatrixTile(NamedTuple):
    rows: int
    tokens: int
    step: int
    splits: int
    warps: int
    stages: int


class Fp8Tile(NamedTuple):
    rows: int
    tokens: int
    warps: int
    stages: int


def fp8_tile() -> Fp8Tile:
    """Two such programs share one of Hopper's multiprocessors, so one multiplies while the other adds up its sums."""
    return Fp8Tile(128, 128, 4 if capability() == HOPPER else 8, 3)


def vector_tile(rows: int, width: int, is_fp8: bool, parts: int) -> VectorTile:
    if not is_fp8:
        return VectorTile(rows=parts, warps=4 if width > 1024 else 2, chunk=8)
    if 1024 < width < 2560 and width % 512:  # more warps would mostly idle in their last step
        return VectorTile(rows=4 if width < 2048 else 2, warps=1, chunk=16)
    return VectorTile(rows=4 if rows >= 2048 else 2, warps=_warps_for(width), chunk=16)


def quantized_vector_tile(rows: int, width: int) -> VectorTile:
    """A thread takes two groups of each row, or more. Small matrices get more programs."""
    return VectorTile(rows=4 if rows > 4096 else 2, warps=_warps_for(width // 2), chunk=32)


def _warps_for(width: int) -> int:
    if width <= 1024:
        return 1
    return 2 if width <= 2048 else 4


def matrix_tile(count: int, dtype: torch.dtype, rows: int, size: int) -> MatrixTile:
    """For weights of `size` bytes. Runs of 8, 16, 17, 128 and 2,048 tokens reach every tile that a matrix can get."""
    if dtype == torch.float32:
        return MatrixTile(64, 32, 32, 1, 4, 2)
    if count <= FEW_TOKENS:
        tokens = 8 if count <= 8 else 16
        if rows > 8192:
            return MatrixTile(64, tokens, 256 // size, 1, 4, 3)
        if rows > 4096:
            return MatrixTile(32, tokens, 512 // size, 4, 4, 3)
        return MatrixTile(16, tokens, 512 // size, 4, 4, 5)
    if count <= 64 and rows <= 8192:
        return MatrixTile(32, 32, 512 // size, 4, 4, 3)
    fills_card = count > 128 and min(count, LONG_RUN) * rows >= 90 * 128 * 256  # most of it, with the largest tiles
    if fills_card and size < 4:
        return MatrixTile(128, 256, 64, 1, 8, 3)
    if count > 64 and rows > 2048:
        return MatrixTile(64, 128, 128 // size, 1, 4, 3)
    return MatrixTile(64, 64, 128 // size, 1, 4, 4)


def quantized_matrix_tile(count: int, dtype: torch.dtype, rows: int, weight_format: GpuFormat) -> MatrixTile:
    """Never the largest tile, which a run of 2,048 tokens would not reach where it expands the matrix."""
    tile = matrix_tile(min(count, 128), dtype, rows, 1)
    rows, stages = weight_format.fit(tile.rows, tile.tokens, tile.step, tile.stages)
    return tile._replace(rows=rows, stages=stages)
