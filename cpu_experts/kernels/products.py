"""Rows of an MXFP4 matrix times the packed activations of one token or many.

Each vector lane follows one row. A block of weights is transposed and decoded into registers once, then meets every
token, so a row may have any number of blocks. A lone token takes a shorter way to the same whole numbers. So a token's
result has the same bits whatever else is in the batch. While a tile of rows is multiplied, a later one is prefetched.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from cpu_experts.compiling.simd import CACHE_LINE, F32, I32, I64, Emitter, Value, like
from cpu_experts.kernels import activations
from cpu_experts.kernels.activations import SCALE
from cpu_experts.kernels.arithmetic import ARITHMETIC, Avx2, read_columns
from cpu_experts.layout import BLOCK
from cpu_experts.tiers import Tier

ROW_UNIT = 16  # a product takes a multiple of this many rows
MAX_TOKENS = 32  # and at most this many tokens, whose sums and current blocks then stay in the L1 cache

_PREFETCH_BYTES = 4096  # the least distance that hides the memory's latency
_PREFETCH_STREAMS = 4


def _read_columns(e: Emitter, start: Value, pitch: int, lanes: int) -> list[Value]:
    return read_columns(e, [e.at(start, row, pitch) for row in range(lanes)])


class _Tile(NamedTuple):
    """As many rows as a vector has lanes, and the tokens that they meet. All but `count` are addresses."""

    codes: Value
    scales: Value  # float32 [blocks, lanes]
    later_codes: Value  # to prefetch
    sources: Value  # int64 [count]: each token's packed row
    sums: Value  # float32 [count, lanes]
    count: Value


@dataclass(frozen=True)
class Product:
    """name(codes, scales, next_codes, next_scales, rows, inputs, input_rows, outputs, output_rows, count)

    For i < count, multiplies packed row input_rows[i] of `inputs` into float32 row output_rows[i] of `outputs`;
    both lists are int32. `next_codes` and `next_scales` are what the caller will read next.
    """

    name: str
    tier: Tier
    length: int  # of a row of weights
    output_pitch: int  # in floats
    adds: bool  # to the outputs, rather than replacing them

    @property
    def _lanes(self) -> int:
        return ARITHMETIC[self.tier].lanes

    @property
    def _blocks(self) -> int:
        return self.length // BLOCK

    def define(self, module: ir.Module) -> None:
        e = Emitter.define(module, self.name, 10)
        codes, scales, next_codes, next_scales, rows, inputs, input_rows, outputs, output_rows, count = e.function.args
        vector, vector_bytes = ir.VectorType(F32, self._lanes), 4 * self._lanes
        tile_codes, tile_scales = self._lanes * self.length // 2, self._lanes * self._blocks
        sources, sums = e.stack(8 * MAX_TOKENS), e.stack(vector_bytes * MAX_TOKENS)
        with e.repeat(count) as i:
            row = e.sext(e.read(e.at(input_rows, i, 4), I32), I64)
            e.write(e.at(sources, i, 8), e.at(inputs, row, activations.row_bytes(self.tier, self.length)))
            e.write(e.at(sums, i, vector_bytes), ir.Constant(vector, None))
        tiles = e.udiv(rows, I64(self._lanes))
        lead = e.intrinsic("umin.i64", I64, tiles, I64(math.ceil(_PREFETCH_BYTES / tile_codes)))
        with e.repeat(tiles) as tile:
            later = e.add(tile, lead)
            past = e.icmp_unsigned(">=", later, tiles)
            later = e.select(past, e.sub(later, tiles), later)
            later_codes = e.at(e.select(past, next_codes, codes), later, tile_codes)
            later_scales = e.at(e.select(past, next_scales, scales), later, tile_scales)
            exponents = self._transpose_scales(e, e.at(scales, tile, tile_scales), later_scales)
            self._add_tile(e, _Tile(e.at(codes, tile, tile_codes), exponents, later_codes, sources, sums, count))
            with e.repeat(count) as i:
                row = e.sext(e.read(e.at(output_rows, i, 4), I32), I64)
                target = e.at(e.at(outputs, row, 4 * self.output_pitch), tile, vector_bytes)
                total = e.read(e.at(sums, i, vector_bytes), vector)
                e.write(target, e.fadd(e.read(target, vector), total) if self.adds else total)
                e.write(e.at(sums, i, vector_bytes), ir.Constant(vector, None))
        e.ret_void()

    def _prefetch_codes(self, e: Emitter, codes: Value, block: Value) -> None:
        lines = self._lanes * BLOCK // 2 // CACHE_LINE
        streams = min(_PREFETCH_STREAMS, lines)
        each = lines // streams
        start = e.at(codes, block, each * CACHE_LINE)
        for line in range(lines):
            e.prefetch(e.at(start, line // each * each * self._blocks + line % each, CACHE_LINE))

    def _transpose_scales(self, e: Emitter, scales: Value, later: Value) -> Value:
        """A tile's scales as float32 [blocks, lanes], on the stack.

        They are read 16 at a time. Any excess is taken from before the row, where a slice always has bytes.
        """
        groups, vector_bytes = math.ceil(self._blocks / 16), 4 * self._lanes
        excess = 16 * groups - self._blocks
        table = e.stack(16 * groups * vector_bytes)
        with e.repeat(groups) as group:
            for line in range(0, 16 * self._lanes, CACHE_LINE):
                e.prefetch(e.at(e.at(later, group, 16 * self._lanes), line))
            columns = _read_columns(e, e.at(e.at(scales, -excess), group, 16), self._blocks, self._lanes)
            for i in range(excess if groups == 1 else 0, 16):
                words, shift = columns[i // 4], 23 - 8 * (i % 4)
                moved = e.shl(words, like(words, shift)) if shift > 0 else e.lshr(words, like(words, -shift))
                target = e.at(e.at(table, group, 16 * vector_bytes), i, vector_bytes)
                e.write(target, e.and_(moved, like(moved, 0xFF << 23)))
        return e.at(table, excess, vector_bytes)

    def _add_tile(self, e: Emitter, tile: _Tile) -> None:
        arithmetic = ARITHMETIC[self.tier]
        if not isinstance(arithmetic, Avx2) or self._blocks % arithmetic.span:
            self._add_blocks(e, tile)
            return
        with e.if_else(e.icmp_signed("==", tile.count, I64(1))) as (alone, together):
            with alone:
                self._add_spans(e, tile, arithmetic)
            with together:
                self._add_blocks(e, tile)

    def _add_blocks(self, e: Emitter, tile: _Tile) -> None:
        arithmetic = ARITHMETIC[self.tier]
        with e.repeat(self._blocks) as block:
            self._prefetch_codes(e, tile.later_codes, block)
            columns = _read_columns(e, e.at(tile.codes, block, BLOCK // 2), self.length // 2, self._lanes)
            weights, scales = arithmetic.decode(e, columns), self._read_scales(e, tile, block)
            with e.repeat(tile.count) as i:
                packed = e.at(e.read(e.at(tile.sources, i, 8), I64), block, activations.block_bytes(self.tier))
                dot = arithmetic.dot(e, weights, packed)
                self._add_scaled(e, dot, scales, packed, e.at(tile.sums, i, 4 * self._lanes))

    def _add_spans(self, e: Emitter, tile: _Tile, arithmetic: Avx2) -> None:
        """For a lone token."""
        source = e.read(tile.sources, I64)
        with e.repeat(self._blocks // arithmetic.span) as span:
            blocks = [e.at(I64(i), span, arithmetic.span) for i in range(arithmetic.span)]
            for block in blocks:
                self._prefetch_codes(e, tile.later_codes, block)
            start = e.at(tile.codes, blocks[0], BLOCK // 2)
            rows = [e.at(start, row, self.length // 2) for row in range(self._lanes)]
            packed = [e.at(source, block, activations.block_bytes(self.tier)) for block in blocks]
            for block, values, dot in zip(blocks, packed, arithmetic.dot_span(e, rows, packed), strict=True):
                self._add_scaled(e, dot, self._read_scales(e, tile, block), values, tile.sums)

    def _read_scales(self, e: Emitter, tile: _Tile, block: Value) -> Value:
        return e.read(e.at(tile.scales, block, 4 * self._lanes), ir.VectorType(F32, self._lanes))

    def _add_scaled(self, e: Emitter, dot: Value, weight_scales: Value, packed: Value, total: Value) -> None:
        scale = e.fmul(weight_scales, e.splat(e.read(e.at(packed, SCALE), F32), self._lanes))
        e.write(total, e.multiply_add(dot, scale, e.read(total, dot.type)))
