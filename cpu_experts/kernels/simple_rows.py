"""A tile of rows in a simple format, times the tokens.

A sub-block of weights is transposed and unpacked into registers once, then meets every token. A lone token takes a
shorter way to the same whole numbers.
"""

import math
from functools import partial

from llvmlite import ir

from cpu_experts.compiling.simd import CACHE_LINE, F32, I32, I64, Emitter, Value
from cpu_experts.formats.format import ReadCodes, SimpleFormat
from cpu_experts.kernels.activations import SCALE
from cpu_experts.kernels.arithmetic import ByteArithmetic
from cpu_experts.kernels.matrix import Columns, prefetch_share
from cpu_experts.kernels.rows import Rows, Tile

_SCALE_GROUP = 16  # blocks whose scales are found together: in any plane, they take whole reads of 16 bytes


class SimpleRows(Rows):
    _format: SimpleFormat

    def add_tile(self, e: Emitter, tile: Tile) -> None:
        table = self._tabulate_scales(e, tile.planes, tile.later_planes)
        if not isinstance(self._arithmetic, ByteArithmetic) or self._matrix.blocks % self._arithmetic.span:
            self._add_blocks(e, tile, table)
            return
        with e.if_else(e.icmp_signed("==", tile.count, I64(1))) as (alone, together):
            with alone:
                self._add_spans(e, tile, table, self._arithmetic)
            with together:
                self._add_blocks(e, tile, table)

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
            columns = Columns(e, self._matrix, self._matrix.skip(e, first, group, _SCALE_GROUP), self._lanes)
            targets = e.at(table, group, _SCALE_GROUP * block_bytes)
            for block in range(excess if groups == 1 else 0, _SCALE_GROUP):
                for sub_block in range(self._matrix.sub_blocks):
                    scales = self._format.scale(e, partial(columns.field, block), sub_block)
                    e.write(e.at(targets, block * block_bytes + sub_block * self._vector_bytes), scales)
        return e.at(table, excess, block_bytes)

    def _add_blocks(self, e: Emitter, tile: Tile, table: Value) -> None:
        with e.repeat(self._matrix.blocks) as block:
            self._prefetch_block(e, tile.later_planes, block)
            columns = Columns(e, self._matrix, self._matrix.skip(e, tile.planes, block), self._lanes)
            for sub_block in range(self._matrix.sub_blocks):
                words = [self._unpack(e, partial(columns.word, index), sub_block) for index in range(4)]
                weights = self._arithmetic.prepare(e, [halves[half] for half in range(2) for halves in words])
                position = e.at(I64(sub_block), block, self._matrix.sub_blocks)
                scales = self._read_scales(e, table, position)
                with e.repeat(tile.count) as i:
                    packed = self._packed_block(e, e.read(e.at(tile.sources, i, 8), I64), position)
                    dot = self._arithmetic.dot(e, weights, packed)
                    self._add_scaled(e, dot, scales, packed, e.at(tile.sums, i, self._vector_bytes))

    def _add_spans(self, e: Emitter, tile: Tile, table: Value, arithmetic: ByteArithmetic) -> None:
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
                self._add_scaled(e, dot, self._read_scales(e, table, position), packed[i], tile.sums)

    def _unpack_span(self, e: Emitter, planes: list[Value], span: int, sub_block: int, row: int) -> list[Value]:
        """The same sub-block of `span` neighbouring blocks in one row."""

        def read(plane: int, byte: int) -> Value:
            words = self._format.planes[plane] // 4
            whole = e.read(e.at(planes[plane], row, self._matrix.pitch(plane)), ir.VectorType(I32, span * words))
            return e.pick(whole, whole, [block * words + byte // 4 + i for block in range(span) for i in range(4)])

        return self._unpack(e, read, sub_block)

    def _unpack(self, e: Emitter, read: ReadCodes, sub_block: int) -> list[Value]:
        return self._format.unpack(e, read, sub_block, self._packing.offset)

    def _read_scales(self, e: Emitter, table: Value, position: Value) -> Value:
        return e.read(e.at(table, position, self._vector_bytes), self._vector)

    def _add_scaled(self, e: Emitter, dot: Value, weight_scales: Value, packed: Value, total: Value) -> None:
        scale = e.fmul(weight_scales, e.splat(e.read(e.at(packed, SCALE), F32), self._lanes))
        e.write(total, e.multiply_add(dot, scale, e.read(total, dot.type)))
