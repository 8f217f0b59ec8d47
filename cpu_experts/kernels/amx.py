"""The product of an expert that many tokens chose, on AMX tiles of BF16.

The tokens' packed rows are gathered once into a panel, as tiles of 16 pairs of values by 16 tokens. Weights are
unpacked with their scales, which is exact, into tiles of 16 rows by one block. A tile of sums is then 16 rows
by 16 tokens, and no token's column meets another's.
"""

import math
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from cpu_experts.compiling.simd import CACHE_LINE, F32, I8, I16, I32, I64, Emitter, Number, Value, like
from cpu_experts.kernels import activations
from cpu_experts.kernels.activations import SCALE, VALUES
from cpu_experts.kernels.arithmetic import DOUBLED, read_columns
from cpu_experts.layout import BLOCK
from cpu_experts.tiers import Tier

CROWD = 5  # the fewest tokens for which tiles beat vectors
PANEL_TOKENS = 64  # four tiles of sums, and a panel that stays in the L2 cache

_SIDE, _TILE_BYTES = 16, 1024
_SUMS, _WEIGHTS, _TOKENS = range(PANEL_TOKENS // _SIDE), 4, 6  # registers; the operands have two each
_FLOATS, _WORDS = ir.VectorType(F32, _SIDE), ir.VectorType(I16, BLOCK)
_ORDER = [4 * word + nibble for nibble in range(4) for word in range(8)]  # of a block's values in a tile


class TileEmitter(Emitter):
    """Every instruction that needs AMX or AVX-512. Tiles are registers 0 to 7, each 16 rows of 64 bytes."""

    def claim_tiles(self) -> None:
        shapes = self.stack(CACHE_LINE)
        palette, widths, heights = [1] + [0] * 15, [64, 0] * 8 + [0] * 16, [_SIDE] * 8 + [0] * 8
        self.write(shapes, ir.Constant(ir.VectorType(I8, CACHE_LINE), palette + widths + heights))
        self._issue("ldtilecfg", self._pointer(shapes))

    def release_tiles(self) -> None:
        self._issue("tilerelease")

    def zero_tile(self, tile: int) -> None:
        self._issue("tilezero", I8(tile))

    def load_tile(self, tile: int, address: Value) -> None:
        self._issue("tileloadd64", I8(tile), self._pointer(address), I64(CACHE_LINE))

    def store_tile(self, tile: int, address: Value) -> None:
        self._issue("tilestored64", I8(tile), self._pointer(address), I64(CACHE_LINE))

    def add_product(self, sums: int, left: int, right: int) -> None:
        self._issue("tdpbf16ps", I8(sums), I8(left), I8(right))

    def look_up(self, table: Value, indexes: Value) -> Value:
        """32 words, by the low five bits of each index."""
        return self.intrinsic("x86.avx512.permvar.hi.512", _WORDS, table, indexes)

    def _issue(self, name: str, *operands: Value) -> None:
        self.intrinsic(f"x86.{name}", ir.VoidType(), *operands)

    def _pointer(self, address: Value) -> Value:
        return self.inttoptr(address, I8.as_pointer())


def panel_bytes(length: int) -> int:
    return PANEL_TOKENS * length * 2


def define_gather(module: ir.Module, name: str, length: int) -> None:
    """name(inputs, input_rows, count, panel): the last token also fills the columns that are left over."""
    e = Emitter.define(module, name, 4)
    inputs, input_rows, count, panel = e.function.args
    with e.repeat(_divide_up(e, count, _SIDE)) as column:
        tokens = (_least(e, e.at(I64(i), column, _SIDE), e.at(count, -1)) for i in range(_SIDE))
        rows = [_listed_row(e, inputs, input_rows, i, activations.row_bytes(Tier.AMX, length)) for i in tokens]
        with e.repeat(length // BLOCK) as block:
            blocks = [e.at(row, block, activations.block_bytes(Tier.AMX)) for row in rows]
            for start in blocks:
                e.prefetch(e.at(start, 6, CACHE_LINE))
            _gather_block(e, blocks, e.at(e.at(panel, column, 2 * _SIDE * length), block, _TILE_BYTES))
    e.ret_void()


def _gather_block(e: Emitter, blocks: list[Value], tile: Value) -> None:
    scales, *halves = (read_columns(e, [e.at(start, at) for start in blocks]) for at in (SCALE, VALUES, VALUES + 16))
    scale, words = e.view(scales[0], F32), halves[0] + halves[1]
    # Rounding would carry some NaNs over into zero.
    scale = e.select(e.fcmp_unordered("uno", scale, scale), like(scale, math.nan), scale)

    def rounded(index: int) -> Value:
        word, byte = divmod(activations.ORDER.index(index), 4)
        code = e.ashr(e.shl(words[word], like(words[0], 24 - 8 * byte)), like(words[0], 24))
        return e.add(e.view(e.fmul(e.sitofp(code, _FLOATS), scale), I32), like(code, 0x8000))

    for pair in range(_SIDE):
        low, high = map(rounded, _ORDER[2 * pair : 2 * pair + 2])
        e.write(e.at(tile, pair, CACHE_LINE), e.or_(e.lshr(low, like(low, 16)), e.and_(high, like(high, -1 << 16))))


@dataclass(frozen=True)
class TileProduct:
    """name(codes, scales, next_codes, next_scales, rows, panel, outputs, output_rows, count)

    As `Product`, for the tokens of one panel. A band is 16 rows, and a step is up to four of its blocks: a cache line
    of each row. A tile load waits for stores that are still on their way, so unpacking runs one step ahead.
    """

    name: str
    length: int
    output_pitch: int
    adds: bool

    @property
    def _blocks(self) -> int:
        return self.length // BLOCK

    @property
    def _step_blocks(self) -> int:
        return math.gcd(self._blocks, 4)

    @property
    def _steps(self) -> int:
        return self._blocks // self._step_blocks

    def define(self, module: ir.Module) -> None:
        e = TileEmitter.define(module, self.name, 9)
        codes, scales, next_codes, next_scales, rows, panel, outputs, output_rows, count = e.function.args
        buffers, bands = e.stack(2 * self._step_blocks * _TILE_BYTES), e.udiv(rows, I64(_SIDE))
        last = e.at(I64(-1), bands, self._steps)
        e.claim_tiles()
        with e.repeat(self._step_blocks) as part:
            self._unpack(e, codes, scales, I64(0), buffers, part)
        with e.repeat(bands) as band:
            targets, later = e.at(outputs, band, 4 * _SIDE), e.at(band, 1)
            past = e.icmp_unsigned("==", later, bands)
            later_codes = e.select(past, next_codes, e.at(codes, later, _SIDE * self.length // 2))
            later_scales = e.select(past, next_scales, e.at(scales, later, _SIDE * self._blocks))
            self._start_sums(e, targets, output_rows, count)
            with e.repeat(self._steps) as step:
                now = e.at(step, band, self._steps)
                ahead = _least(e, e.at(now, 1), last)
                ready, filling = (self._buffer(e, buffers, e.at(now, i)) for i in (0, 1))
                for share in range(self._step_blocks):
                    block = e.at(I64(share), step, self._step_blocks)
                    self._add_block(e, e.at(ready, share, _TILE_BYTES), e.at(panel, block, _TILE_BYTES), count, share)
                    self._prefetch(e, later_codes, later_scales, block)
                    self._unpack(e, codes, scales, ahead, filling, share)
            self._write_sums(e, targets, output_rows, count)
        e.release_tiles()
        e.ret_void()

    def _buffer(self, e: Emitter, buffers: Value, step: Value) -> Value:
        return e.at(buffers, e.urem(step, I64(2)), self._step_blocks * _TILE_BYTES)

    def _prefetch(self, e: Emitter, codes: Value, scales: Value, block: Value) -> None:
        """One block's worth of a band, in four streams."""
        for stream in range(4):
            e.prefetch(e.at(e.at(codes, block, CACHE_LINE), stream * self._blocks, CACHE_LINE))
        e.prefetch(e.at(scales, block, _SIDE))

    def _unpack(self, e: TileEmitter, codes: Value, scales: Value, step: Value, buffer: Value, share: Number) -> None:
        """One share of a step's rows. Steps are counted across bands."""
        band, rows = e.udiv(step, I64(self._steps)), _SIDE // self._step_blocks
        first = e.at(e.mul(e.urem(step, I64(self._steps)), I64(self._step_blocks)), band, _SIDE * self._blocks)
        codes = e.at(e.at(codes, first, BLOCK // 2), share, rows * self.length // 2)
        scales, buffer = e.at(e.at(scales, first), share, rows * self._blocks), e.at(buffer, share, rows * CACHE_LINE)
        shifts, tables = ir.Constant(_WORDS, [index % 4 * 4 for index in _ORDER]), _tables(e)
        for row in range(rows):
            for block in range(self._step_blocks):
                words = e.read(e.at(codes, row * self._blocks + block, BLOCK // 2), ir.VectorType(I16, 8))
                scale = e.zext(e.read(e.at(scales, row * self._blocks + block), I8), I64)
                indexes = e.lshr(e.pick(words, words, [index // 4 for index in _ORDER]), shifts)
                weights = e.look_up(e.read(e.at(tables, scale, CACHE_LINE), _WORDS), indexes)
                e.write(e.at(buffer, block * _SIDE + row, CACHE_LINE), weights)

    def _add_block(self, e: TileEmitter, weights: Value, tokens: Value, count: Value, turn: int) -> None:
        """Registers take turns, since a load must wait for the last product that reads its register."""
        left = _WEIGHTS + turn % 2
        for tile in _SUMS:
            with e.if_then(e.icmp_unsigned(">", count, I64(tile * _SIDE)), likely=True):
                right = _TOKENS + (tile + turn) % 2
                e.load_tile(right, e.at(tokens, tile, 2 * _SIDE * self.length))
                if tile == 0:
                    e.load_tile(left, weights)
                e.add_product(tile, left, right)

    def _start_sums(self, e: TileEmitter, targets: Value, listed: Value, count: Value) -> None:
        if self.adds:
            with e.repeat(count) as token:
                e.prefetch(_listed_row(e, targets, listed, token, 4 * self.output_pitch))
        for tile in _SUMS:
            e.zero_tile(tile)

    def _write_sums(self, e: TileEmitter, targets: Value, listed: Value, count: Value) -> None:
        sums = e.stack(len(_SUMS) * _TILE_BYTES)
        for tile in _SUMS:
            with e.if_then(e.icmp_unsigned(">", count, I64(tile * _SIDE))):
                e.store_tile(tile, e.at(sums, tile, _TILE_BYTES))
        with e.repeat(_divide_up(e, count, 4)) as four:
            start = e.at(e.at(sums, e.udiv(four, I64(4)), _TILE_BYTES), e.urem(four, I64(4)), 16)
            for i, column in enumerate(read_columns(e, [e.at(start, row, CACHE_LINE) for row in range(_SIDE)])):
                token, total = e.at(I64(i), four, 4), e.view(column, F32)
                with e.if_then(e.icmp_unsigned("<", token, count)):
                    target = _listed_row(e, targets, listed, token, 4 * self.output_pitch)
                    e.write(target, e.fadd(e.read(target, _FLOATS), total) if self.adds else total)


def _tables(e: Emitter) -> Value:
    """For each scale, the BF16 of each doubled code, twice over because a look-up sees a fifth bit."""
    if "tables" not in e.module.globals:
        with np.errstate(all="ignore"):
            values = (np.arange(256, dtype=np.uint32) << 23).view(np.float32)[:, None] * np.array(DOUBLED * 2, "f4")
        data = bytearray(values.view(np.uint16)[:, 1::2].tobytes())
        tables = ir.GlobalVariable(e.module, ir.ArrayType(I8, len(data)), "tables")
        tables.initializer, tables.align = ir.Constant(tables.value_type, data), CACHE_LINE
        tables.global_constant, tables.linkage = True, "internal"
    return e.ptrtoint(e.module.globals["tables"], I64)


def _listed_row(e: Emitter, rows: Value, listed: Value, index: Value, pitch: int) -> Value:
    return e.at(rows, e.sext(e.read(e.at(listed, index, 4), I32), I64), pitch)


def _least(e: Emitter, a: Value, b: Value) -> Value:
    return e.intrinsic("umin.i64", I64, a, b)


def _divide_up(e: Emitter, count: Value, unit: int) -> Value:
    return e.udiv(e.at(count, unit - 1), I64(unit))
