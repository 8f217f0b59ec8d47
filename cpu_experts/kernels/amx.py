"""The product of an expert that many tokens chose, on AMX tiles of BF16.

The tokens' packed rows are gathered once into a panel, as tiles of 16 pairs of values by 16 tokens. Weights are
multiplied by their scales and rounded to BF16, into tiles of 16 rows by one sub-block. A tile of sums is then 16 rows
by 16 tokens, and no token's column meets another's.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle

from llvmlite import ir

from cpu_experts.compiling.simd import CACHE_LINE, F32, I8, I32, I64, Emitter, Number, Value, VbmiEmitter, like
from cpu_experts.formats.compound import CompoundFormat
from cpu_experts.formats.format import SUB_BLOCK, Bfloat16Shortcut, SimpleFormat, WeightFormat
from cpu_experts.formats.minifloat import MinifloatFormat
from cpu_experts.kernels import activations
from cpu_experts.kernels.activations import SCALE, VALUES
from cpu_experts.kernels.arithmetic import signed_byte
from cpu_experts.kernels.matrix import Matrix, listed_row, prefetch_share, read_columns, transpose_fours
from cpu_experts.kernels.unpacking import UnpackedBlock, to_integers
from cpu_experts.tiers import Tier

PANEL_TOKENS = 64  # four tiles of sums, and a panel that stays in the L2 cache

_SIDE = 16
_TILE_BYTES = _SIDE * CACHE_LINE
_FLOATS = ir.VectorType(F32, _SIDE)
_STEP_SUB_BLOCKS = 4  # at least a cache line of each row's codes

# Tile registers. The operands have two each.
_SUMS = range(PANEL_TOKENS // _SIDE)
_WEIGHTS = 4
_TOKENS = 6


class TileEmitter(VbmiEmitter):
    """Every instruction that needs AMX. Tiles are registers 0 to 7, each 16 rows of 64 bytes."""

    def claim_tiles(self) -> None:
        shapes = self.stack(CACHE_LINE)
        palette = [1] + [0] * 15
        widths = [64, 0] * 8 + [0] * 16
        heights = [_SIDE] * 8 + [0] * 8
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

    def _issue(self, name: str, *operands: Value) -> None:
        self.intrinsic(f"x86.{name}", ir.VoidType(), *operands)

    def _pointer(self, address: Value) -> Value:
        return self.inttoptr(address, I8.as_pointer())


def large_group(weight_format: WeightFormat) -> int:
    """The fewest tokens for which tiles beat vectors. A compound format is slow to become a tile."""
    return 20 if isinstance(weight_format, CompoundFormat) else 5


def panel_bytes(length: int) -> int:
    return PANEL_TOKENS * length * 2


def define_gather(module: ir.Module, matrix: Matrix) -> None:
    """gather(inputs, input_rows, count, panel): the last token also fills the columns that are left over."""
    e = Emitter.define(module, "gather", 4)
    inputs, input_rows, count, panel = e.function.args
    length = matrix.columns
    with e.repeat(_divide_up(e, count, _SIDE)) as column:
        tokens = (e.minimum(e.at(I64(i), column, _SIDE), e.at(count, -1)) for i in range(_SIDE))
        rows = [listed_row(e, inputs, input_rows, i, activations.row_bytes(Tier.AMX, length)) for i in tokens]
        with e.repeat(length // SUB_BLOCK) as block:
            blocks = [e.at(row, block, activations.block_bytes(Tier.AMX)) for row in rows]
            for start in blocks:
                e.prefetch(e.at(start, 6, CACHE_LINE))
            _gather_block(e, matrix.format, blocks, e.at(e.at(panel, column, 2 * _SIDE * length), block, _TILE_BYTES))
    e.ret_void()


def _gather_block(e: Emitter, weight_format: WeightFormat, blocks: list[Value], tile: Value) -> None:
    scales, *halves = (read_columns(e, [e.at(start, at) for start in blocks]) for at in (SCALE, VALUES, VALUES + 16))
    words = halves[0] + halves[1]
    scale = e.view(scales[0], F32)
    # Rounding would carry some NaNs over into zero.
    scale = e.select(e.fcmp_unordered("uno", scale, scale), like(scale, math.nan), scale)

    def value(index: int) -> Value:
        word, byte = divmod(weight_format.order.index(index), 4)
        return e.fmul(signed_byte(e, words[word], byte), scale)

    order = _tile_order(weight_format)
    for pair in range(_SIDE):
        e.write(e.at(tile, pair, CACHE_LINE), _bfloat16_pairs(e, value(order[2 * pair]), value(order[2 * pair + 1])))


def _tile_order(weight_format: WeightFormat) -> Sequence[int]:
    """Of a sub-block's weights in a tile's row."""
    if isinstance(weight_format, Bfloat16Shortcut):
        return weight_format.bfloat16_order
    return [weight_format.order[pair + half] for pair in range(_SIDE) for half in (0, _SIDE)]


def _bfloat16_pairs(e: Emitter, *floats: Value) -> Value:
    """Two vectors of float32, rounded into the low and the high halves of the same lanes."""
    low, high = (e.add(bits, like(bits, 0x8000)) for bits in (e.view(each, I32) for each in floats))
    return e.or_(e.lshr(low, like(low, 16)), e.and_(high, like(high, -1 << 16)))


class TileProduct:
    """multiply_tiles(matrix, row, next_matrix, next_row, rows, panel, outputs, output_rows, count)

    As `Product`, for the tokens of one panel. A band is 16 rows, and a step is a few of its blocks. A tile load waits
    for stores that are still on their way, so unpacking runs one step ahead, a share of it after each product.
    """

    def __init__(self, matrix: Matrix, following: Matrix, output_pitch: int, adds: bool) -> None:
        self._matrix = matrix
        self._following = following
        self._output_pitch = output_pitch
        self._adds = adds
        self._step_blocks = math.gcd(matrix.blocks, math.ceil(_STEP_SUB_BLOCKS / matrix.sub_blocks))
        self._step_tiles = self._step_blocks * matrix.sub_blocks
        self._steps = matrix.blocks // self._step_blocks  # in a band
        self._share_rows = _SIDE // self._step_tiles

    def define(self, module: ir.Module) -> None:
        e = TileEmitter.define(module, "multiply_tiles", 9)
        start, row, next_start, next_row, rows, panel, outputs, output_rows, count = e.function.args
        planes = self._matrix.locate(e, start, row)
        next_planes = self._following.locate(e, next_start, next_row)
        buffers = e.stack(2 * self._step_tiles * _TILE_BYTES)
        bands = e.udiv(rows, I64(_SIDE))
        last_step = e.at(I64(-1), bands, self._steps)
        if isinstance(self._matrix.format, CompoundFormat):
            unpack = partial(self._unpack_sub_block, e, UnpackedBlock(e, self._matrix, _SIDE))
        else:
            unpack = partial(self._unpack_rows, e)
        e.claim_tiles()
        with e.repeat(self._step_tiles) as first_share:
            unpack(planes, I64(0), buffers, first_share)
        with e.repeat(bands) as band:
            targets = e.at(outputs, band, 4 * _SIDE)
            later = self._later_band(e, planes, next_planes, band, bands)
            self._start_sums(e, targets, output_rows, count)
            with e.repeat(self._steps) as step:
                now = e.at(step, band, self._steps)
                ahead = e.minimum(e.at(now, 1), last_step)
                ready, filling = (self._buffer(e, buffers, e.at(now, i)) for i in (0, 1))
                for share in range(self._step_tiles):
                    position = e.at(I64(share), step, self._step_tiles)
                    tokens = e.at(panel, position, _TILE_BYTES)
                    self._add_sub_block(e, e.at(ready, share, _TILE_BYTES), tokens, count, share)
                    self._prefetch(e, later, position)
                    unpack(planes, ahead, filling, share)
            finish = partial(self._matrix.apply_row_scales, e, start, e.at(row, band, _SIDE))
            self._write_sums(e, finish, targets, output_rows, count)
        e.release_tiles()
        e.ret_void()

    def _buffer(self, e: Emitter, buffers: Value, step: Value) -> Value:
        return e.at(buffers, e.urem(step, I64(2)), self._step_tiles * _TILE_BYTES)

    def _later_band(
        self, e: Emitter, planes: list[Value], next_planes: list[Value], band: Value, bands: Value
    ) -> list[Value]:
        """The band to prefetch, which may be the next call's first."""
        later = e.at(band, 1)
        past = e.icmp_unsigned("==", later, bands)
        own = self._matrix.skip(e, planes, later, _SIDE * self._matrix.blocks)
        return [e.select(past, theirs, ours) for ours, theirs in zip(own, cycle(next_planes))]

    def _prefetch(self, e: Emitter, band: list[Value], position: Value) -> None:
        """One sub-block's worth of a band."""
        for plane, size in zip(band, self._matrix.format.planes, strict=True):
            prefetch_share(e, plane, _SIDE * size // self._matrix.sub_blocks, position, self._steps * self._step_tiles)

    def _locate_step(self, e: Emitter, planes: list[Value], step: Value) -> list[Value]:
        """Steps are counted across bands."""
        matrix = self._matrix
        band = e.udiv(step, I64(self._steps))
        first_block = e.at(e.mul(e.urem(step, I64(self._steps)), I64(self._step_blocks)), band, _SIDE * matrix.blocks)
        return matrix.skip(e, planes, first_block)

    def _unpack_sub_block(
        self, e: TileEmitter, unpacked: UnpackedBlock, planes: list[Value], step: Value, buffer: Value, share: Number
    ) -> None:
        """For a compound format, a share is one tile. The first of a block unpacks it for the others."""
        matrix = self._matrix
        if isinstance(share, int):
            block, sub_block = divmod(share, matrix.sub_blocks)
            if sub_block == 0:
                unpacked.fill(matrix.skip(e, self._locate_step(e, planes, step), block))
        else:
            block, sub_block = (divide(share, I64(matrix.sub_blocks)) for divide in (e.udiv, e.urem))
            with e.if_then(e.icmp_unsigned("==", sub_block, I64(0))):
                unpacked.fill(matrix.skip(e, self._locate_step(e, planes, step), block))
        _write_tile(e, matrix, unpacked, sub_block, e.at(buffer, share, _TILE_BYTES))

    def _unpack_rows(self, e: TileEmitter, planes: list[Value], step: Value, buffer: Value, share: Number) -> None:
        """For any other format, a share is a few of a step's rows."""
        matrix = self._matrix
        planes = matrix.skip(e, self._locate_step(e, planes, step), share, self._share_rows * matrix.blocks)
        buffer = e.at(buffer, share, self._share_rows * CACHE_LINE)
        for i, weights in enumerate(self._to_bfloat16(e, planes)):
            row, tile = divmod(i, self._step_tiles)
            e.write(e.at(buffer, tile * _SIDE + row, CACHE_LINE), weights)

    def _to_bfloat16(self, e: TileEmitter, planes: list[Value]) -> Iterator[Value]:
        """A share's sub-blocks, row by row."""
        matrix = self._matrix
        blocks = [
            matrix.skip(e, planes, row * matrix.blocks + block)
            for row in range(self._share_rows)
            for block in range(self._step_blocks)
        ]
        if isinstance(matrix.format, Bfloat16Shortcut):
            for block in blocks:
                yield from matrix.format.to_bfloat16(e, *block)
            return
        if isinstance(matrix.format, MinifloatFormat):
            for block in blocks:
                scale = e.splat(matrix.format.scale(e, block, 0), _SIDE)
                floats = [e.fmul(each, scale) for each in matrix.format.widen(e, block[0], matrix.format.block)]
                yield from (_bfloat16_pairs(e, *halves) for halves in zip(floats[::2], floats[1::2], strict=True))
            return
        assert isinstance(matrix.format, SimpleFormat)
        scales = e.stack(CACHE_LINE)  # float32 [sub-blocks, blocks]. From memory, spreading one over a vector is free
        for sub_block in range(matrix.sub_blocks):
            found = matrix.format.scale(e, partial(self._read_field, e, planes), sub_block)
            e.write(e.at(scales, sub_block * len(blocks), 4), found)
        for i, block in enumerate(blocks):
            for sub_block in range(matrix.sub_blocks):
                scale = e.splat(e.read(e.at(scales, sub_block * len(blocks) + i, 4), F32), _SIDE)
                halves = matrix.format.unpack(e, partial(_read_codes, e, block), sub_block, offset=0)
                yield _bfloat16_pairs(e, *(e.fmul(e.sitofp(half, _FLOATS), scale) for half in halves))

    def _read_field(self, e: Emitter, planes: list[Value], plane: int, byte: int, size: int) -> Value:
        """With a lane for each of a share's blocks."""
        fields = self._matrix.format.planes[plane] // size  # in a block
        kind = ir.VectorType(ir.IntType(8 * size), self._step_blocks * fields)
        starts = (e.at(planes[plane], row, self._matrix.pitch(plane)) for row in range(self._share_rows))
        whole = e.join([e.read(start, kind) for start in starts])
        found = e.pick(whole, whole, range(byte // size, whole.type.count, fields))
        return e.zext(found, ir.VectorType(I32, found.type.count))

    def _add_sub_block(self, e: TileEmitter, weights: Value, tokens: Value, count: Value, turn: int) -> None:
        """Registers take turns, since a load must wait for the last product that reads its register."""
        left = _WEIGHTS + turn % 2
        for tile in _SUMS:
            with e.if_then(e.icmp_unsigned(">", count, I64(tile * _SIDE)), likely=True):
                right = _TOKENS + (tile + turn) % 2
                e.load_tile(right, e.at(tokens, tile, 2 * _SIDE * self._matrix.columns))
                if tile == 0:
                    e.load_tile(left, weights)
                e.add_product(tile, left, right)

    def _start_sums(self, e: TileEmitter, targets: Value, listed: Value, count: Value) -> None:
        if self._adds:
            with e.repeat(count) as token:
                e.prefetch(listed_row(e, targets, listed, token, 4 * self._output_pitch))
        for tile in _SUMS:
            e.zero_tile(tile)

    def _write_sums(
        self, e: TileEmitter, finish: Callable[[Value], Value], targets: Value, listed: Value, count: Value
    ) -> None:
        sums = e.stack(len(_SUMS) * _TILE_BYTES)
        for tile in _SUMS:
            with e.if_then(e.icmp_unsigned(">", count, I64(tile * _SIDE))):
                e.store_tile(tile, e.at(sums, tile, _TILE_BYTES))
        with e.repeat(_divide_up(e, count, 4)) as four:
            start = e.at(e.at(sums, e.udiv(four, I64(4)), _TILE_BYTES), e.urem(four, I64(4)), 16)
            for i, column in enumerate(read_columns(e, [e.at(start, row, CACHE_LINE) for row in range(_SIDE)])):
                token = e.at(I64(i), four, 4)
                total = finish(e.view(column, F32))
                with e.if_then(e.icmp_unsigned("<", token, count)):
                    target = listed_row(e, targets, listed, token, 4 * self._output_pitch)
                    e.write(target, e.fadd(e.read(target, _FLOATS), total) if self._adds else total)


def _write_tile(e: Emitter, matrix: Matrix, unpacked: UnpackedBlock, sub_block: Number, tile: Value) -> None:
    """A sub-block has a row to each lane, and a tile wants each row's weights side by side."""
    integers = [e.view(each, I32) for each in to_integers(e, matrix, unpacked.read(sub_block).codes, offset=0)]
    transposed = e.stack(len(integers) * CACHE_LINE)  # int8 [halves of a row, row % 4, row // 4, 16]
    for i, vector in enumerate(transpose_fours(e, integers[:4]) + transpose_fours(e, integers[4:])):
        e.write(e.at(transposed, i, CACHE_LINE), vector)
    _, scales, minimums = unpacked.locate(sub_block)
    with e.repeat(_SIDE) as row:
        start = e.at(e.at(transposed, e.urem(row, I64(4)), CACHE_LINE), e.udiv(row, I64(4)), 16)
        halves = []
        for half in range(2):
            span = half * 16 // matrix.format.scale_span
            floats = e.sitofp(e.read(e.at(start, half, 4 * CACHE_LINE), ir.VectorType(I8, 16)), _FLOATS)
            weights = e.fmul(floats, e.splat(e.read(e.at(scales[span], row, 4), F32), _SIDE))
            if minimums:
                weights = e.fsub(weights, e.splat(e.read(e.at(minimums[span], row, 4), F32), _SIDE))
            halves.append(weights)
        e.write(e.at(tile, row, CACHE_LINE), _bfloat16_pairs(e, *halves))


def _read_codes(e: Emitter, block: list[Value], plane: int, byte: int) -> Value:
    return e.read(e.at(block[plane], byte), ir.VectorType(I32, 4))


def _divide_up(e: Emitter, count: Value, unit: int) -> Value:
    return e.udiv(e.at(count, unit - 1), I64(unit))
