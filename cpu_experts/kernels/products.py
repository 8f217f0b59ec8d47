"""Rows of a matrix in any format, times the packed activations of one token or many.

Each vector lane follows one row. A sub-block of weights is transposed and unpacked into registers once, then meets
every token, so a row may have any number of blocks. A lone token takes a shorter way to the same whole numbers. So a
token's result has the same bits whatever else is in the batch. While a tile of rows is multiplied, a later one is
prefetched.
"""

import math
from functools import partial
from itertools import cycle
from typing import NamedTuple

from llvmlite import ir

from cpu_experts.compiling.simd import CACHE_LINE, F32, I32, I64, Emitter, Value, like
from cpu_experts.formats.format import ReadCodes
from cpu_experts.kernels import activations
from cpu_experts.kernels.activations import SCALE, Packing
from cpu_experts.kernels.arithmetic import ByteArithmetic, choose_arithmetic
from cpu_experts.kernels.matrix import Matrix, listed_row, prefetch_share, read_columns
from cpu_experts.tiers import Tier

ROW_UNIT = 16  # a product takes a multiple of this many rows
MAX_TOKENS = 32  # and at most this many tokens, whose sums and current blocks then stay in the L1 cache

_PREFETCH_BYTES = 4096  # the least distance that hides the memory's latency
_SCALE_GROUP = 16  # blocks whose scales are found together: in any plane, they take whole reads of 16 bytes


class _Tile(NamedTuple):
    """As many rows as a vector has lanes, and the tokens that they meet. All but `count` are addresses."""

    planes: list[Value]
    later_planes: list[Value]  # to prefetch
    scales: Value  # float32 [a row's sub-blocks, lanes]
    sources: Value  # int64 [count]: each token's packed row
    sums: Value  # float32 [count, lanes]
    count: Value


class _Columns:
    """Reads the same bytes of each of a tile's rows, with a row to each lane."""

    def __init__(self, e: Emitter, matrix: Matrix, planes: list[Value], lanes: int) -> None:
        self._e = e
        self._matrix = matrix
        self._planes = planes
        self._lanes = lanes
        self._transposed: dict[tuple[int, int], list[Value]] = {}

    def word(self, index: int, plane: int, byte: int) -> Value:
        """One of the four words from `byte` on."""
        if (plane, byte) not in self._transposed:
            rows = [byte + row * self._matrix.pitch(plane) for row in range(self._lanes)]
            self._transposed[plane, byte] = read_columns(self._e, [self._e.at(self._planes[plane], at) for at in rows])
        return self._transposed[plane, byte][index]

    def field(self, block: int, plane: int, byte: int, size: int) -> Value:
        byte += block * self._matrix.format.planes[plane]
        word = self.word(byte % 16 // 4, plane, byte // 16 * 16)
        return self._e.and_(self._e.lshr(word, like(word, byte % 4 * 8)), like(word, 256**size - 1))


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
        self._format = matrix.format
        self._arithmetic = choose_arithmetic(tier, matrix.format)
        self._lanes = self._arithmetic.lanes
        self._vector = ir.VectorType(F32, self._lanes)
        self._vector_bytes = 4 * self._lanes
        self.packing = Packing(tier, matrix.format, self._arithmetic.offset(matrix.format))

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
            later = self._later_tile(e, planes, next_planes, tile, tiles)
            self._add_tile(e, _Tile(own, later, self._tabulate_scales(e, own, later), sources, sums, count))
            self._flush_sums(e, sums, e.at(outputs, tile, self._vector_bytes), output_rows, count)
        e.ret_void()

    def _later_tile(
        self, e: Emitter, planes: list[Value], next_planes: list[Value], tile: Value, tiles: Value
    ) -> list[Value]:
        """The tile to prefetch, which may be one of the next call's."""
        lead = math.ceil(_PREFETCH_BYTES / (self._lanes * self._matrix.pitch(0)))
        later = e.add(tile, e.minimum(tiles, I64(lead)))
        past = e.icmp_unsigned(">=", later, tiles)
        starts = [e.select(past, theirs, ours) for ours, theirs in zip(planes, cycle(next_planes))]
        later = e.select(past, e.sub(later, tiles), later)
        return self._matrix.skip(e, starts, later, self._lanes * self._matrix.blocks)

    def _flush_sums(self, e: Emitter, sums: Value, outputs: Value, output_rows: Value, count: Value) -> None:
        with e.repeat(count) as i:
            target = listed_row(e, outputs, output_rows, i, 4 * self._output_pitch)
            total = e.read(e.at(sums, i, self._vector_bytes), self._vector)
            e.write(target, e.fadd(e.read(target, self._vector), total) if self._adds else total)
            e.write(e.at(sums, i, self._vector_bytes), ir.Constant(self._vector, None))

    def _prefetch_block(self, e: Emitter, later: list[Value], block: Value) -> None:
        """One block's worth of a tile, in the planes where that is whole cache lines."""
        for plane, size in zip(later, self._format.planes, strict=True):
            if self._lanes * size % CACHE_LINE == 0:
                prefetch_share(e, plane, self._lanes * size, block, self._matrix.blocks)

    def _prefetch_group(self, e: Emitter, later: list[Value], group: Value) -> None:
        """A group of blocks' worth, in the other planes."""
        for plane, size in zip(later, self._format.planes, strict=True):
            if self._lanes * size % CACHE_LINE:
                group_bytes = _SCALE_GROUP * self._lanes * size
                for byte in range(0, group_bytes, CACHE_LINE):
                    e.prefetch(e.at(e.at(plane, group, group_bytes), byte))

    def _tabulate_scales(self, e: Emitter, planes: list[Value], later: list[Value]) -> Value:
        """A tile's scales as float32 [a row's sub-blocks, lanes], on the stack.

        If a row is not whole groups, the excess is taken from before it, where the matrix's codes lie.
        """
        groups = math.ceil(self._matrix.blocks / _SCALE_GROUP)
        excess = _SCALE_GROUP * groups - self._matrix.blocks
        block_bytes = self._matrix.sub_blocks * self._vector_bytes
        table = e.stack(_SCALE_GROUP * groups * block_bytes)
        first = self._matrix.skip(e, planes, -excess)
        with e.repeat(groups) as group:
            self._prefetch_group(e, later, group)
            columns = _Columns(e, self._matrix, self._matrix.skip(e, first, group, _SCALE_GROUP), self._lanes)
            targets = e.at(table, group, _SCALE_GROUP * block_bytes)
            for block in range(excess if groups == 1 else 0, _SCALE_GROUP):
                for sub_block in range(self._matrix.sub_blocks):
                    scales = self._format.scale(e, partial(columns.field, block), sub_block)
                    e.write(e.at(targets, block * block_bytes + sub_block * self._vector_bytes), scales)
        return e.at(table, excess, block_bytes)

    def _add_tile(self, e: Emitter, tile: _Tile) -> None:
        if not isinstance(self._arithmetic, ByteArithmetic) or self._matrix.blocks % self._arithmetic.span:
            self._add_blocks(e, tile)
            return
        with e.if_else(e.icmp_signed("==", tile.count, I64(1))) as (alone, together):
            with alone:
                self._add_spans(e, tile, self._arithmetic)
            with together:
                self._add_blocks(e, tile)

    def _add_blocks(self, e: Emitter, tile: _Tile) -> None:
        with e.repeat(self._matrix.blocks) as block:
            self._prefetch_block(e, tile.later_planes, block)
            columns = _Columns(e, self._matrix, self._matrix.skip(e, tile.planes, block), self._lanes)
            for sub_block in range(self._matrix.sub_blocks):
                words = [self._unpack(e, partial(columns.word, index), sub_block) for index in range(4)]
                weights = self._arithmetic.prepare(e, [halves[half] for half in range(2) for halves in words])
                position = e.at(I64(sub_block), block, self._matrix.sub_blocks)
                scales = self._read_scales(e, tile, position)
                with e.repeat(tile.count) as i:
                    packed = self._packed_block(e, e.read(e.at(tile.sources, i, 8), I64), position)
                    dot = self._arithmetic.dot(e, weights, packed)
                    self._add_scaled(e, dot, scales, packed, e.at(tile.sums, i, self._vector_bytes))

    def _add_spans(self, e: Emitter, tile: _Tile, arithmetic: ByteArithmetic) -> None:
        """For a lone token."""
        source = e.read(tile.sources, I64)
        sub_blocks = self._matrix.sub_blocks
        with e.repeat(self._matrix.blocks // arithmetic.span) as span:
            blocks = [e.at(I64(i), span, arithmetic.span) for i in range(arithmetic.span)]
            for block in blocks:
                self._prefetch_block(e, tile.later_planes, block)
            planes = self._matrix.skip(e, tile.planes, blocks[0])
            positions = [e.at(I64(sub_block), block, sub_blocks) for block in blocks for sub_block in range(sub_blocks)]
            packed = [self._packed_block(e, source, position) for position in positions]
            dots = []
            for sub_block in range(sub_blocks):
                unpack_row = partial(self._unpack_span, e, planes, arithmetic.span, sub_block)
                dots.append(arithmetic.dot_span(e, unpack_row, packed[sub_block::sub_blocks]))
            for i, position in enumerate(positions):  # in the order of `_add_blocks`, so that they round alike
                dot = dots[i % sub_blocks][i // sub_blocks]
                self._add_scaled(e, dot, self._read_scales(e, tile, position), packed[i], tile.sums)

    def _unpack_span(self, e: Emitter, planes: list[Value], span: int, sub_block: int, row: int) -> list[Value]:
        """The same sub-block of `span` neighbouring blocks in one row."""

        def read(plane: int, byte: int) -> Value:
            words = self._format.planes[plane] // 4
            whole = e.read(e.at(planes[plane], row, self._matrix.pitch(plane)), ir.VectorType(I32, span * words))
            return e.pick(whole, whole, [block * words + byte // 4 + i for block in range(span) for i in range(4)])

        return self._unpack(e, read, sub_block)

    def _unpack(self, e: Emitter, read: ReadCodes, sub_block: int) -> list[Value]:
        return self._format.unpack(e, read, sub_block, self.packing.offset)

    def _packed_block(self, e: Emitter, source: Value, position: Value) -> Value:
        return e.at(source, position, activations.block_bytes(self.packing.tier))

    def _read_scales(self, e: Emitter, tile: _Tile, position: Value) -> Value:
        return e.read(e.at(tile.scales, position, self._vector_bytes), self._vector)

    def _add_scaled(self, e: Emitter, dot: Value, weight_scales: Value, packed: Value, total: Value) -> None:
        scale = e.fmul(weight_scales, e.splat(e.read(e.at(packed, SCALE), F32), self._lanes))
        e.write(total, e.multiply_add(dot, scale, e.read(total, dot.type)))
