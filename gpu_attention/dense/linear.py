"""Products with dense weights, which stay in the type they were stored in."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gpu_attention.checks.inputs import PREFILL_TOKENS, RandomInputs
from gpu_attention.dense import tiles
from gpu_attention.dense.activation import Activation, swiglu
from gpu_attention.dense.fp8_inputs import FP8_STEP, may_round, rounded_to_fp8, rounding_warps
from gpu_attention.dense.fp8_kernels import fp8_product, round_tokens
from gpu_attention.dense.linear_kernels import matrix_product, vector_product
from gpu_attention.dense.quantized import QuantizedMatrix
from gpu_attention.dense.quantized_kernels import quantized_matrix_product, quantized_vector_product
from gpu_attention.formats import gpu_format
from gpu_attention.formats.fp8 import FP8_BLOCK, FP8_ROW
from gpu_attention.formats.numbers import expand_scales
from gpu_attention.kernels import ROUNDING, Arguments, Check, kernel
from gpu_attention.sizes import cdiv, next_power_of_2
from gpu_attention.tokens import FEW_TOKENS

_SLAB_WEIGHTS = 1 << 24  # that the twin expands at a time. A whole head would take gigabytes
# Beyond so many tokens it pays to unpack a quantised matrix just once, if the plan's reserve has room for it.
_MOST_TOKENS_UNPACKING = 512
_MOST_EXPANDED_WEIGHTS = 1 << 26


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


def _suits_fp8(x: Tensor, matrix: AnyMatrix, groups: int) -> bool:
    """Whether many such tokens meet the matrix on the FP8 tensor cores, which needs one scale for each step.

    In groups each input meets so few rows that rounding it would take about as long as it saves.
    """
    rows, width = matrix.shape
    if groups > 1 or not may_round(x) or rows % tiles.fp8_tile().rows or width % FP8_STEP.value:
        return False
    if isinstance(matrix, Matrix):
        block = _scale_block(matrix)
        return block is not None and block[1] % FP8_STEP.value == 0
    return isinstance(matrix, QuantizedMatrix) and gpu_format(matrix.format) in (FP8_BLOCK, FP8_ROW)


def _rounds_to_fp8(x: Tensor, matrix: AnyMatrix, groups: int) -> bool:
    return len(x) > tiles.MOST_UNROUNDED_TOKENS and _suits_fp8(x, matrix, groups)


def linear_twin(x: Tensor, matrix: AnyMatrix, dtype: torch.dtype | None = None, groups: int = 1) -> Tensor:
    """x [T, groups × in] to [T, out]. Each group of inputs meets its own share of the rows."""
    outputs, width = matrix.shape
    share = outputs // groups
    slab = _SLAB_WEIGHTS // width
    y = x.new_empty(len(x), outputs, dtype=dtype)
    x = rounded_to_fp8(x) if _rounds_to_fp8(x, matrix, groups) else x.float()
    for group, inputs in enumerate(x.chunk(groups, 1)):
        for first in range(group * share, (group + 1) * share, slab):
            rows = slice(first, min(first + slab, (group + 1) * share))
            y[:, rows] = inputs @ matrix.expand(rows).T
    return y


def gated_linear_twin(x: Tensor, matrix: AnyMatrix, activation: Activation) -> Tensor:
    """SwiGLU of a matrix that holds the gate's rows and then as many up rows."""
    gate, up = linear_twin(x, matrix, torch.float32).chunk(2, 1)
    return swiglu(gate, up, activation).to(x.dtype)


def _rounds_inputs(x: Tensor, matrix: AnyMatrix) -> bool:
    """To int8, for quantised weights. Beside a model's outliers the others then lose more than any tolerance allows."""
    if x.is_cuda and len(x) > 1:  # the tensor cores take inputs as they are
        return False
    parts = matrix.parts if isinstance(matrix, StackedMatrix) else (matrix,)
    return any(isinstance(part, QuantizedMatrix) for part in parts)


def _only_examples(x: Tensor, matrix: AnyMatrix, _: Any, groups: int = 1) -> bool:
    """The twin gets a sample of a long prompt's rows, which may be too few for it to round them to FP8."""
    return _rounds_inputs(x, matrix) or (len(x) < tiles.LONG_RUN and _rounds_to_fp8(x, matrix, groups))


def _fp8_examples(random: RandomInputs, x: Tensor, matrix: AnyMatrix, groups: int) -> Iterator[Tensor]:
    if len(x) > FEW_TOKENS and _suits_fp8(x, matrix, groups):
        yield random.like(x, tiles.MOST_UNROUNDED_TOKENS + PREFILL_TOKENS)


def _examples(
    random: RandomInputs, x: Tensor, matrix: AnyMatrix, dtype: torch.dtype | None, groups: int
) -> Iterator[Arguments]:
    if _rounds_inputs(x, matrix):
        yield random.exact_in_int8(x), matrix, dtype, groups
    for example in _fp8_examples(random, x, matrix, groups):
        yield example, matrix, dtype, groups


@kernel(linear_twin, Check(by_rows=True, examples=_examples, only_examples=_only_examples, tolerance=ROUNDING))
def linear(x: Tensor, matrix: AnyMatrix, dtype: torch.dtype | None = None, groups: int = 1) -> Tensor:
    """Many bfloat16 tokens are rounded to FP8 for FP8 weights, in the twin too."""
    return _product(x, matrix, dtype or x.dtype, groups, None)


def _gated_examples(random: RandomInputs, x: Tensor, matrix: AnyMatrix, activation: Activation) -> Iterator[Arguments]:
    is_clamped = math.isfinite(activation.limit)
    examples = list(_fp8_examples(random, x, matrix, 1))
    if is_clamped or _rounds_inputs(x, matrix):
        examples.append(random.exact_in_int8(x) if _rounds_inputs(x, matrix) else random.like(x))
    for example in examples:
        if is_clamped:
            # Gate and up come to about the limit. Far beyond it, the clamp would leave mostly their rounding errors.
            size = linear_twin(example[:1], matrix, torch.float32).square().mean().sqrt()
            example *= (activation.limit / size.clamp_min(1e-6)).log2().round().exp2()
        yield example, matrix, activation


@kernel(
    gated_linear_twin, Check(by_rows=True, examples=_gated_examples, only_examples=_only_examples, tolerance=ROUNDING)
)
def gated_linear(x: Tensor, matrix: AnyMatrix, activation: Activation) -> Tensor:
    return _product(x, matrix, x.dtype, 1, activation)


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
    rows, width = matrix.shape
    parts = 1 if activation is None else 2  # a gated matrix has gate and up
    if x.shape[1:] != (groups * width,) or rows % (groups * parts):
        raise ValueError(f"inputs {list(x.shape)} do not fit weights {[rows, width]} in {groups * parts} share(s)")
    if x.stride(1) != 1:
        raise ValueError("a product needs inputs with contiguous rows")
    y = torch.empty(len(x), rows // parts, dtype=dtype, device=x.device)
    if not isinstance(matrix, StackedMatrix) and _rounds_to_fp8(x, matrix, groups):
        _multiply_fp8(x, matrix, y, activation)
    else:
        _multiply(x, matrix, y, groups, activation)
    return y


def _multiply_fp8(x: Tensor, matrix: Matrix | QuantizedMatrix, y: Tensor, activation: Activation | None) -> None:
    rows, width = matrix.shape
    if isinstance(matrix, Matrix):
        _check_floats(matrix)
        weights = matrix.values, matrix.scales
        block = _scale_block(matrix)
    else:
        _check_quantized(matrix)
        values, scales = matrix.memory[: matrix.format.matrix_bytes(rows, width)].tensor_split([rows * width])
        weights = values.view(torch.float8_e4m3fn), scales.view(torch.float32)
        block = 1, width if gpu_format(matrix.format).has_row_scales else matrix.format.block
    tile = tiles.fp8_tile()
    token_tiles = cdiv(len(x), tile.tokens)
    codes = x.new_empty(token_tiles * tile.tokens, width, dtype=torch.float8_e4m3fn)
    token_scales = x.new_empty(len(codes), dtype=torch.float32)
    round_tokens[len(x),](x, codes, token_scales, x.stride(0), width, num_warps=rounding_warps(width))
    fp8_product[token_tiles, rows // tile.rows](
        codes, token_scales, *weights, y, activation, len(x), y.shape[1], width, block, tile.rows, tile.tokens,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def _check_floats(matrix: Matrix) -> None:
    if not matrix.values.is_contiguous():
        raise ValueError("a product needs contiguous weights")


def _check_quantized(matrix: QuantizedMatrix) -> None:
    rows, width = matrix.shape
    weight_format = gpu_format(matrix.format)
    if width % weight_format.block or len(matrix.memory) < matrix.format.matrix_bytes(rows, width):
        raise ValueError(f"{len(matrix.memory)} bytes are not a {weight_format} matrix of {rows} rows of {width}")
    if matrix.memory.data_ptr() % 16:
        raise ValueError("quantised weights must start at a multiple of 16 bytes")


def _multiply(x: Tensor, matrix: AnyMatrix, y: Tensor, groups: int, activation: Activation | None) -> None:
    if isinstance(matrix, Matrix):
        _multiply_floats(x, matrix, y, groups, activation, len(x))
    elif isinstance(matrix, QuantizedMatrix):
        _multiply_quantized(x, matrix, y, groups, activation)
    elif activation is not None:
        gate, up = linear(x, matrix, torch.float32).chunk(2, 1)
        y.copy_(swiglu(gate, up, activation))
    elif groups > 1:  # which no model's stack has, so each group may as well meet all the rows
        for group, (inputs, outputs) in enumerate(zip(x.chunk(groups, 1), y.chunk(groups, 1), strict=True)):
            outputs.copy_(linear(inputs, matrix, y.dtype).chunk(groups, 1)[group])
    else:
        for part, outputs in zip(matrix.parts, y.split([part.shape[0] for part in matrix.parts], 1), strict=True):
            _multiply(x, part, outputs, 1, None)


def _multiply_floats(
    x: Tensor, matrix: Matrix, y: Tensor, groups: int, activation: Activation | None, like_tokens: int
) -> None:
    """In the tile for `like_tokens`."""
    _check_floats(matrix)
    rows, width = matrix.shape
    parts = 1 if activation is None else 2
    outputs = y.shape[1] // groups
    block = _scale_block(matrix)
    tile: tiles.VectorTile | tiles.MatrixTile
    if like_tokens == 1:
        tile = tiles.vector_tile(rows, width, block is not None, parts)
    else:
        tile = tiles.matrix_tile(like_tokens, x.dtype, rows, matrix.values.itemsize)
    programs = cdiv(rows, groups * tile.rows), groups
    operands = x, matrix.values, matrix.scales, y, activation
    alike = math.gcd(block[0], outputs, tile.rows // parts) if block else 1
    shape = outputs, width, block, alike, tile.rows
    if isinstance(tile, tiles.VectorTile):
        step = min(32 * tile.warps * tile.chunk, max(next_power_of_2(width), tile.chunk))
        vector_product[programs](*operands, *shape, step, tile.chunk, num_warps=tile.warps)
    else:
        matrix_product[cdiv(len(x), tile.tokens), *programs](
            *operands, len(x), x.stride(0), y.stride(0), *shape, tile.step, tile.tokens, tile.splits,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip


def _multiply_quantized(
    x: Tensor, matrix: QuantizedMatrix, y: Tensor, groups: int, activation: Activation | None
) -> None:
    """A single bfloat16 token is rounded to int8 for each 32 values, as for the experts."""
    rows, width = matrix.shape
    weight_format = gpu_format(matrix.format)
    _check_quantized(matrix)
    # Row scales must meet the float32 sums: in bfloat16 they would round weights that are exact without them.
    may_expand = rows * width <= _MOST_EXPANDED_WEIGHTS and not weight_format.has_row_scales
    if len(x) > _MOST_TOKENS_UNPACKING and x.dtype == torch.bfloat16 and may_expand:
        expanded = Matrix(matrix.unpack(torch.arange(rows, dtype=torch.int32, device=x.device), x.dtype))
        # Always in the tile that start-up has compiled and checked.
        _multiply_floats(x, expanded, y, groups, activation, tiles.LONG_RUN)
        return
    tile: tiles.VectorTile | tiles.MatrixTile
    if len(x) == 1:
        tile = tiles.quantized_vector_tile(rows, width)
    else:
        tile = tiles.quantized_matrix_tile(len(x), x.dtype, rows, weight_format)
    programs = cdiv(rows, groups * tile.rows), groups
    operands = x, matrix.memory, weight_format.grid_on(x.device), y, activation
    shape = y.shape[1] // groups, width, rows, weight_format, tile.rows
    if isinstance(tile, tiles.VectorTile):
        quantized_vector_product[programs](*operands, *shape, 32 * tile.warps, num_warps=tile.warps)
    else:
        quantized_matrix_product[cdiv(len(x), tile.tokens), *programs](
            *operands, len(x), x.stride(0), y.stride(0), *shape, tile.step, tile.tokens, tile.splits,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
