"""Rows of an MXFP4 matrix times the packed activations of one token or many.

Each vector lane follows one row. A block of weights is transposed and decoded into registers once, then meets every
token. So no sum runs across lanes, a row may have any number of blocks, and a token's result is the same sequence of
operations whatever else is in the batch. While a tile of rows is multiplied, a later one is prefetched.
"""

import math
from dataclasses import dataclass
from functools import reduce

from llvmlite import ir

from cpu_experts import activations
from cpu_experts.activations import BIAS, SCALE, VALUES, WEIGHT_OFFSET
from cpu_experts.layout import BLOCK
from cpu_experts.simd import CACHE_LINE, F32, I8, I16, I32, I64, Emitter, Value, like
from cpu_experts.tiers import Tier

ROW_UNIT = 16  # a product takes a multiple of this many rows
MAX_TOKENS = 32  # and at most this many tokens, whose sums and current blocks then stay in the L1 cache

_PREFETCH_BYTES = 4096  # the least distance that hides the memory's latency
_PREFETCH_STREAMS = 4
DOUBLED = [sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]


class _Portable:
    lanes = 8

    def decode(self, e: Emitter, words: list[Value]) -> list[Value]:
        """Four vectors of eight codes to a lane become 32 vectors of doubled float32 weights."""
        weights = []
        for word in words:
            halves = [e.view(self._signed_bytes(e, nibbles), I32) for nibbles in _nibbles(e, word)]
            for shift in (24, 16, 8, 0):
                whole = (e.ashr(e.shl(half, like(half, shift)), like(half, 24)) for half in halves)
                weights += [e.sitofp(value, ir.VectorType(F32, self.lanes)) for value in whole]
        return weights

    def dot(self, e: Emitter, weights: list[Value], packed: Value) -> Value:
        sums = [like(weights[0], 0.0)] * 4
        for i, weight in enumerate(weights):
            value = e.splat(e.read(e.at(packed, VALUES + 4 * i), F32), self.lanes)
            sums[i % 4] = e.multiply_add(weight, value, sums[i % 4])
        return reduce(e.fadd, sums)

    def _signed_bytes(self, e: Emitter, codes: Value) -> Value:
        index = size = e.and_(codes, like(codes, 7))
        for above, step in ((4, 1), (5, 1), (6, 3)):
            size = e.add(size, e.select(e.icmp_signed(">", index, like(index, above)), like(size, step), like(size, 0)))
        return e.select(e.icmp_signed(">", codes, like(codes, 7)), e.sub(like(size, 0), size), size)


class _Avx2:
    lanes, shuffle = 8, "x86.avx2.pshuf.b"

    def decode(self, e: Emitter, words: list[Value]) -> list[Value]:
        """Four vectors of eight codes to a lane become eight vectors of four unsigned bytes to a lane."""
        kind = ir.VectorType(I8, 4 * self.lanes)
        table = ir.Constant(kind, [value + WEIGHT_OFFSET for value in DOUBLED] * (self.lanes // 4))
        return [e.intrinsic(self.shuffle, kind, table, nibbles) for word in words for nibbles in _nibbles(e, word)]

    def dot(self, e: Emitter, weights: list[Value], packed: Value) -> Value:
        bias, *values = (e.splat(e.read(e.at(packed, at), I32), self.lanes) for at in range(BIAS, VALUES + BLOCK, 4))
        total = self._accumulate(e, bias, [(w, e.view(x, I8)) for w, x in zip(weights, values, strict=True)])
        return e.sitofp(total, ir.VectorType(F32, self.lanes))

    def _accumulate(self, e: Emitter, total: Value, pairs: list[tuple[Value, Value]]) -> Value:
        products = [e.intrinsic("x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), *pair) for pair in pairs]
        for four in (products[:4], products[4:]):  # each is at most 2 × 24 × 127, so four fit 16 bits
            shorts = reduce(e.add, four)
            total = e.add(total, e.intrinsic("x86.avx2.pmadd.wd", total.type, shorts, like(shorts, 1)))
        return total


class _Avx512(_Avx2):
    lanes, shuffle = 16, "x86.avx512.pshuf.b.512"

    def _accumulate(self, e: Emitter, total: Value, pairs: list[tuple[Value, Value]]) -> Value:
        for pair in pairs:
            total = e.intrinsic("x86.avx512.vpdpbusd.512", total.type, total, *(e.view(side, I32) for side in pair))
        return total


_ARITHMETIC: dict[Tier, _Portable | _Avx2] = {
    Tier.PORTABLE: _Portable(),
    Tier.AVX2: _Avx2(),
    Tier.AVX512: _Avx512(),
    Tier.AMX: _Avx512(),
}


def _nibbles(e: Emitter, words: Value) -> list[Value]:
    halves = (e.view(half, I8) for half in (words, e.lshr(words, like(words, 4))))
    return [e.and_(half, like(half, 15)) for half in halves]


def _read_columns(e: Emitter, start: Value, pitch: int, lanes: int) -> list[Value]:
    return read_columns(e, [e.at(start, row, pitch) for row in range(lanes)])


def read_columns(e: Emitter, rows: list[Value]) -> list[Value]:
    """Four 32-bit words from each address, as four vectors whose lane r is from row r."""
    vectors, lanes = [], len(rows)
    for first in range(4):
        parts = [e.read(row, ir.VectorType(I32, 4)) for row in rows[first::4]]
        while len(parts) > 1:
            parts = [e.pick(a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        vectors += parts

    def mix(a: Value, b: Value, pattern: tuple[int, ...]) -> Value:
        return e.pick(a, b, [group + i % 4 + i // 4 * lanes for group in range(0, lanes, 4) for i in pattern])

    a, b, c, d = vectors
    pairs = [(mix(a, b, pattern), mix(c, d, pattern)) for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(*pair, pattern) for pair in pairs for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]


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
        return _ARITHMETIC[self.tier].lanes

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
            with e.repeat(self._blocks) as block:
                self._prefetch_codes(e, later_codes, block)
                self._add_block(e, e.at(codes, tile, tile_codes), exponents, block, sources, sums, count)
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

    def _add_block(
        self, e: Emitter, codes: Value, scales: Value, block: Value, sources: Value, sums: Value, count: Value
    ) -> None:
        arithmetic, vector = _ARITHMETIC[self.tier], ir.VectorType(F32, self._lanes)
        weights = arithmetic.decode(e, _read_columns(e, e.at(codes, block, BLOCK // 2), self.length // 2, self._lanes))
        weight_scales = e.read(e.at(scales, block, 4 * self._lanes), vector)
        with e.repeat(count) as i:
            packed = e.at(e.read(e.at(sources, i, 8), I64), block, activations.block_bytes(self.tier))
            scale = e.fmul(weight_scales, e.splat(e.read(e.at(packed, SCALE), F32), self._lanes))
            total = e.at(sums, i, 4 * self._lanes)
            e.write(total, e.multiply_add(arithmetic.dot(e, weights, packed), scale, e.read(total, vector)))
