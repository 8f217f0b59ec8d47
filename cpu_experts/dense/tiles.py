"""The inner loops. Each converts a vector of stored numbers once, and uses it for up to six rows of activations.

Rows are given as (address, pitch in bytes). Stored rows add their item size, and the distance at which to prefetch.
A result is the same sequence of operations whatever else is in the batch.
"""

from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from cpu_experts.compiling.intrinsics import emitted
from cpu_experts.compiling.native import inner
from cpu_experts.compiling.simd import F32, I16, I32, I64, Emitter, Value
from cpu_experts.tiers import Tier, best_tier

STEP = 16  # a row's length is a multiple of this

_LANES = 16 if best_tier() in (Tier.AMX, Tier.AVX512) else 8
_MOST_INPUTS = 6  # twelve sums then fill AVX2's registers


class _Rows:
    def __init__(self, e: Emitter, start: Value, pitch: Value, itemsize: int = 4) -> None:
        self._e = e
        self._start = start
        self._pitch = pitch
        self._itemsize = itemsize

    def at(self, row: Value | int, column: Value | int) -> Value:
        e = self._e
        row_start = e.add(self._start, e.mul(I64(row) if isinstance(row, int) else row, self._pitch))
        return e.at(row_start, column, self._itemsize)

    def read(self, row: Value | int, column: Value | int, lanes: int) -> Value:
        e = self._e
        if self._itemsize == 4:
            return e.read(self.at(row, column), ir.VectorType(F32, lanes))
        return e.widen_bfloat16(e.read(self.at(row, column), ir.VectorType(I16, lanes)))


def _for_each_shape(tile: Callable[..., None]) -> Any:
    """A copy of the tile for each item size and number of inputs, and a jump to the right one."""

    def body(e: Emitter, stored: Value, inputs: Value, outputs: Value, rows: Value, width: Value, count: Value) -> None:
        start, pitch, itemsize, ahead = cgutils.unpack_tuple(e, stored)
        floats = [_Rows(e, *cgutils.unpack_tuple(e, each)) for each in (inputs, outputs)]
        end = e.append_basic_block()
        jump = e.switch(e.at(itemsize, count, 8), end)
        for size, number in product((2, 4), range(1, _MOST_INPUTS + 1)):
            e.position_at_end(e.append_basic_block())
            jump.add_case(I64(size + 8 * number), e.block)
            tile(e, _Rows(e, start, pitch, size), ahead, *floats, rows, width, number)
            e.branch(end)
        e.position_at_end(end)

    return emitted(body)


def _add_product(e: Emitter, total: Value, a: Value, b: Value) -> None:
    e.store(e.multiply_add(a, b, e.load(total)), total)


def _lane_sums(e: Emitter, vectors: list[Value]) -> Value:
    """Lane i is the sum of vector i's lanes. Each round adds neighbours, two vectors at a time."""
    count = len(vectors)
    while len(vectors) > 1 or vectors[0].type.count > count:
        pairs = zip(vectors[::2], vectors[1::2], strict=True) if len(vectors) > 1 else [(vectors[0], vectors[0])]
        lanes = vectors[0].type.count * min(len(vectors), 2)
        vectors = [reduce(e.fadd, (e.pick(a, b, range(odd, lanes, 2)) for odd in (0, 1))) for a, b in pairs]
    return vectors[0]


@_for_each_shape
def _dot_tile(
    e: Emitter, stored: _Rows, ahead: Value, x: _Rows, y: _Rows, rows: Value, width: Value, count: int
) -> None:
    height = 4 if count <= 2 else 2
    last = e.sub(rows, I64(1))
    zero = ir.Constant(ir.VectorType(F32, _LANES), None)
    tiles = e.udiv(e.add(last, I64(height)), I64(height))
    with e.repeat(tiles) as tile:
        # A tile's rows lie far apart, so that each goes on with a long stream, which reads 1.6 times as fast.
        # Any beyond the end repeat the last row.
        members = [e.minimum(e.at(tile, tiles, i), last) for i in range(height)]
        sums = [[cgutils.alloca_once_value(e, zero) for _ in members] for _ in range(count)]
        with e.repeat(e.udiv(width, I64(STEP))) as step:
            for row in members:
                e.prefetch(e.add(stored.at(row, e.mul(step, I64(STEP))), ahead))
            for column in [e.at(I64(first), step, STEP) for first in range(0, STEP, _LANES)]:
                weights = [stored.read(row, column, _LANES) for row in members]
                for i, totals in enumerate(sums):
                    values = x.read(i, column, _LANES)
                    for total, weight in zip(totals, weights, strict=True):
                        _add_product(e, total, weight, values)
        for i, totals in enumerate(sums):
            results = _lane_sums(e, [e.load(total) for total in totals])
            for lane, row in enumerate(members):
                e.write(y.at(i, row), e.extract_element(results, I32(lane)))


@_for_each_shape
def _weighted_sum_tile(
    e: Emitter, stored: _Rows, ahead: Value, factors: _Rows, y: _Rows, rows: Value, width: Value, count: int
) -> None:
    with e.repeat(e.udiv(width, I64(STEP))) as step:
        column = e.mul(step, I64(STEP))
        sums = [cgutils.alloca_once_value(e, y.read(i, column, STEP)) for i in range(count)]
        with e.repeat(rows) as row:
            e.prefetch(e.add(stored.at(row, column), ahead))
            values = stored.read(row, column, STEP)
            for i, total in enumerate(sums):
                _add_product(e, total, values, e.splat(e.read(factors.at(i, row), F32), STEP))
        for i, total in enumerate(sums):
            e.write(y.at(i, column), e.load(total))


@inner
def _from_row(rows: tuple[int, int], first: int) -> tuple[int, int]:
    return rows[0] + first * rows[1], rows[1]


@inner
def dot(stored: tuple, x: tuple, y: tuple, rows: int, width: int, count: int) -> None:
    """y [count, rows] = x [count, width] times the transpose of stored [rows, width]."""
    for first in range(0, count, _MOST_INPUTS):
        inputs = min(count - first, _MOST_INPUTS)
        _dot_tile((stored, _from_row(x, first), _from_row(y, first), rows, width, inputs))


@inner
def add_weighted_sum(stored: tuple, factors: tuple, y: tuple, rows: int, width: int, count: int) -> None:
    """y [count, width] += factors [count, rows] times stored [rows, width]."""
    for first in range(0, count, _MOST_INPUTS):
        inputs = min(count - first, _MOST_INPUTS)
        _weighted_sum_tile((stored, _from_row(factors, first), _from_row(y, first), rows, width, inputs))
