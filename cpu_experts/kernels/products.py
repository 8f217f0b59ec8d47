"""Rows of a matrix in any format, times the packed activations of one token or many.

Each vector lane follows one row, so a row may have any number of blocks. A token's result has the same bits whatever
else is in the batch. While a tile of rows is multiplied, a later one is prefetched.
"""

import math
from itertools import cycle

from llvmlite import ir

from cpu_experts.compiling.simd import F32, I64, Emitter, Value
from cpu_experts.formats.format import SimpleFormat
from cpu_experts.kernels import activations
from cpu_experts.kernels.activations import Packing
from cpu_experts.kernels.arithmetic import choose_arithmetic
from cpu_experts.kernels.compound_rows import CompoundRows
from cpu_experts.kernels.matrix import Matrix, listed_row
from cpu_experts.kernels.rows import Tile
from cpu_experts.kernels.simple_rows import SimpleRows
from cpu_experts.tiers import Tier

ROW_UNIT = 16  # a product takes a multiple of this many rows
MAX_TOKENS = 32  # and at most this many tokens, whose sums and current blocks then stay in the L1 cache

_PREFETCH_BYTES = 4096  # the least distance that hides the memory's latency


class Product:
    """multiply(matrix, row, next_matrix, next_row, rows, inputs, input_rows, outputs, output_rows, count)

    Takes `rows` rows of the matrix at that address, from `row` on. For i < count, multiplies packed row input_rows[i]
    of `inputs` into float32 row output_rows[i] of `outputs`; both lists are int32. The caller will next read from
    `next_row` of `next_matrix`, which is shaped like `following`.
    """

    def __init__(self, tier: Tier, matrix: Matrix, following: Matrix, output_pitch: int, adds: bool) -> None:
        """`output_pitch` is in floats. The product `adds` to the outputs, or replaces them."""
        self._matrix = matrix
        self._following = following
        self._output_pitch = output_pitch
        self._adds = adds
        self._arithmetic = choose_arithmetic(tier, matrix.format)
        self._lanes = self._arithmetic.lanes
        self._vector = ir.VectorType(F32, self._lanes)
        self._vector_bytes = 4 * self._lanes
        self.packing = Packing(tier, matrix.format, self._arithmetic.offset(matrix.format))
        kind = SimpleRows if isinstance(matrix.format, SimpleFormat) else CompoundRows
        self._rows = kind(matrix, self._arithmetic, self.packing)

    def define(self, module: ir.Module) -> None:
        e = self._arithmetic.emitter.define(module, "multiply", 10)
        start, row, next_start, next_row, rows, inputs, input_rows, outputs, output_rows, count = e.function.args
        planes = self._matrix.locate(e, start, row)
        next_planes = self._following.locate(e, next_start, next_row)
        sources = e.stack(8 * MAX_TOKENS)
        sums = e.stack(self._vector_bytes * MAX_TOKENS)
        input_pitch = activations.row_bytes(self.packing.tier, self._matrix.columns)
        with e.repeat(count) as i:
            e.write(e.at(sources, i, 8), listed_row(e, inputs, input_rows, i, input_pitch))
            e.write(e.at(sums, i, self._vector_bytes), ir.Constant(self._vector, None))
        tiles = e.udiv(rows, I64(self._lanes))
        with e.repeat(tiles) as tile:
            own = self._matrix.skip(e, planes, tile, self._lanes * self._matrix.blocks)
            later = later_tile(e, self._matrix, self._lanes, planes, next_planes, tile, tiles)
            self._rows.add_tile(e, Tile(own, later, sources, sums, count))
            self._flush_sums(e, sums, e.at(outputs, tile, self._vector_bytes), output_rows, count)
        e.ret_void()

    def _flush_sums(self, e: Emitter, sums: Value, outputs: Value, output_rows: Value, count: Value) -> None:
        with e.repeat(count) as i:
            target = listed_row(e, outputs, output_rows, i, 4 * self._output_pitch)
            total = e.read(e.at(sums, i, self._vector_bytes), self._vector)
            e.write(target, e.fadd(e.read(target, self._vector), total) if self._adds else total)
            e.write(e.at(sums, i, self._vector_bytes), ir.Constant(self._vector, None))


def later_tile(
    e: Emitter, matrix: Matrix, rows: int, planes: list[Value], next_planes: list[Value], tile: Value, tiles: Value
) -> list[Value]:
    """The tile of so many rows to prefetch, which may be one of the next call's."""
    lead = math.ceil(_PREFETCH_BYTES / (rows * matrix.pitch(0)))
    later = e.add(tile, e.minimum(tiles, I64(lead)))
    past = e.icmp_unsigned(">=", later, tiles)
    starts = [e.select(past, theirs, ours) for ours, theirs in zip(planes, cycle(next_planes))]
    later = e.select(past, e.sub(later, tiles), later)
    return matrix.skip(e, starts, later, rows * matrix.blocks)
