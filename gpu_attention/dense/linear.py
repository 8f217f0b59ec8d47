"""Products with dense weights, which stay in the type they were stored in."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import embedding

from gpu_attention.checks.inputs import CLAMPED_GAIN, RandomInputs
from gpu_attention.dense.activation import Activation, swiglu
from gpu_attention.dense.linear_kernels import matrix_product, vector_product
from gpu_attention.dense.quantized import QuantizedMatrix
from gpu_attention.formats.numbers import expand_scales
from gpu_attention.kernels import ROUNDING, Arguments, Check, kernel
from gpu_attention.tokens import FEW_TOKENS

_SLAB_WEIGHTS = 1 << 24  # that the twin expands at a time. A whole head would take gigabytes


@dataclass(frozen=True)
class Matrix:
    values: Tensor  # [out, in]: float8_e4m3fn, bfloat16, float16 or float32
    scales: Tensor | None = None  # for FP8, E8M0 bytes [out / block, in / block]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def expand(self, rows: slice = slice(None)) -> Tensor:
        values = self.values[rows].float()
        if self.scales is None:
            return values
        scales = expand_scales(self.scales).repeat_interleave(len(self.values) // len(self.scales), 0)[rows]
        return (values.view(*scales.shape, -1) * scales[:, :, None]).flatten(1)

    def look_up(self, ids: Tensor) -> Tensor:
        """An embedding's rows, in any type of float."""
        return embedding(ids, self.values)


@dataclass(frozen=True)
class StackedMatrix:
    """The rows of several matrices whose types differ."""

    parts: tuple[Matrix | QuantizedMatrix, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    def expand(self, rows: slice = slice(None)) -> Tensor:
        start, stop, _ = rows.indices(self.shape[0])
        pieces = []
        for part in self.parts:
            if start < part.shape[0] and stop > 0:
                pieces.append(part.expand(slice(max(start, 0), stop)))
            start -= part.shape[0]
            stop -= part.shape[0]
        return torch.cat(pieces)


AnyMatrix: TypeAlias = Matrix | QuantizedMatrix | StackedMatrix


def linear_twin(x: Tensor, matrix: AnyMatrix, dtype: torch.dtype | None = None, groups: int = 1) -> Tensor:
    """x [T, groups × in] to [T, out]. Each group of inputs meets its own share of the rows."""
    outputs, width = matrix.shape
    share = outputs // groups
    slab = _SLAB_WEIGHTS // width
    y = x.new_empty(len(x), outputs, dtype=dtype)
    for group, inputs in enumerate(x.float().chunk(groups, 1)):
        for first in range(group * share, (group + 1) * share, slab):
            rows = slice(first, min(first + slab, (group + 1) * share))
            y[:, rows] = inputs @ matrix.expand(rows).T
    return y


def gated_linear_twin(x: Tensor, matrix: AnyMatrix, activation: Activation) -> Tensor:
    """SwiGLU of a matrix that holds the gate's rows and then as many up rows."""
    gate, up = linear_twin(x, matrix, torch.float32).chunk(2, 1)
    return swiglu(gate, up, activation).to(x.dtype)


def _rounds_inputs(x: Tensor, matrix: AnyMatrix, *_: Any) -> bool:
    """Quantised weights meet int8 inputs. Beside a model's outliers the others lose more than any tolerance allows."""
    parts = matrix.parts if isinstance(matrix, StackedMatrix) else (matrix,)
    return any(isinstance(part, QuantizedMatrix) for part in parts)


def _examples(
    random: RandomInputs, x: Tensor, matrix: AnyMatrix, dtype: torch.dtype | None, groups: int
) -> Iterator[Arguments]:
    if _rounds_inputs(x, matrix):
        yield random.exact_in_int8(x), matrix, dtype, groups


@kernel(linear_twin, Check(by_rows=True, examples=_examples, only_examples=_rounds_inputs, tolerance=ROUNDING))
def linear(x: Tensor, matrix: AnyMatrix, dtype: torch.dtype | None = None, groups: int = 1) -> Tensor:
    return _product(x, matrix, dtype or x.dtype, groups, None)


def _gated_examples(random: RandomInputs, x: Tensor, matrix: AnyMatrix, activation: Activation) -> Iterator[Arguments]:
    if _rounds_inputs(x, matrix):
        yield random.exact_in_int8(x).mul_(CLAMPED_GAIN), matrix, activation
    elif math.isfinite(activation.limit):
        yield random.like(x).mul_(CLAMPED_GAIN), matrix, activation


@kernel(
    gated_linear_twin, Check(by_rows=True, examples=_gated_examples, only_examples=_rounds_inputs, tolerance=ROUNDING)
)
def gated_linear(x: Tensor, matrix: AnyMatrix, activation: Activation) -> Tensor:
    return _product(x, matrix, x.dtype, 1, activation)


class VectorTile(NamedTuple):
    rows: int
    warps: int
    chunk: int


class MatrixTile(NamedTuple):
    rows: int
    tokens: int
    step: int
    splits: int
    warps: int
    stages: int


def _vector_tile(matrix: Matrix, parts: int) -> VectorTile:
    rows, width = matrix.values.shape
    if matrix.scales is None:
        return VectorTile(rows=parts, warps=4 if width > 1024 else 2, chunk=8)
    if width <= 1024:
        warps = 1
    elif width <= 2048:
        warps = 2
    else:
        warps = 4
    return VectorTile(rows=4 if rows >= 2048 else 2, warps=warps, chunk=16)


def _matrix_tile(x: Tensor, matrix: Matrix) -> MatrixTile:
    """Runs of 8, 16, 17, 128 and 2,048 tokens reach every tile that a matrix can get."""
    count = len(x)
    rows = len(matrix.values)
    size = matrix.values.itemsize
    if x.dtype == torch.float32 or size == 4:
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
    if count > 128 and min(count, 2048) * rows >= 90 * 128 * 256:  # enough large tiles to occupy most of a card
        return MatrixTile(128, 256, 64, 1, 8, 3)
    if count > 64 and rows > 2048:
        return MatrixTile(64, 128, 128 // size, 1, 4, 3)
    return MatrixTile(64, 64, 128 // size, 1, 4, 4)


def _scale_block(matrix: Matrix) -> tuple[int, int] | None:
    if (matrix.values.dtype == torch.float8_e4m3fn) != (matrix.scales is not None):
        raise ValueError("FP8 weights need scales, and no other weights have them")
    if matrix.scales is None:
        return None
    rows, spare_rows = divmod(matrix.values.shape[0], matrix.scales.shape[0])
    columns, spare_columns = divmod(matrix.values.shape[1], matrix.scales.shape[1])
    if spare_rows or spare_columns or columns < 16 or columns.bit_count() != 1 or not matrix.scales.is_contiguous():
        raise ValueError(
            f"scales {list(matrix.scales.shape)} must be contiguous and cut weights {list(matrix.values.shape)} "
            "into equal blocks whose width is a power of two from 16 on"
        )
    return rows, columns


def _product(x: Tensor, matrix: AnyMatrix, dtype: torch.dtype, groups: int, activation: Activation | None) -> Tensor:
    if not isinstance(matrix, Matrix):
        raise NotImplementedError("The GPU has no kernels for dense matrices in GGUF's types. Use --device cpu.")
    rows, width = matrix.values.shape
    count = len(x)
    parts = 1 if activation is None else 2  # a gated matrix has gate and up
    if x.shape[1:] != (groups * width,) or rows % (groups * parts):
        raise ValueError(f"inputs {list(x.shape)} do not fit weights {[rows, width]} in {groups * parts} share(s)")
    if x.stride(1) != 1 or not matrix.values.is_contiguous():
        raise ValueError("a product needs contiguous weights, and inputs with contiguous rows")
    outputs = rows // (groups * parts)
    block = _scale_block(matrix)
    y = torch.empty(count, groups * outputs, dtype=dtype, device=x.device)
    tile = _vector_tile(matrix, parts) if count == 1 else _matrix_tile(x, matrix)
    tiles = -(-outputs * parts // tile.rows)
    operands = x, matrix.values, matrix.scales, y, activation
    alike = math.gcd(block[0], outputs, tile.rows // parts) if block else 1
    shape = outputs, width, block, alike, tile.rows
    if isinstance(tile, VectorTile):
        step = min(32 * tile.warps * tile.chunk, max(1 << (width - 1).bit_length(), tile.chunk))
        vector_product[tiles, groups](*operands, *shape, step, tile.chunk, num_warps=tile.warps)
    else:
        matrix_product[-(-count // tile.tokens), tiles, groups](
            *operands, count, x.stride(0), *shape, tile.step, tile.tokens, tile.splits,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    return y
