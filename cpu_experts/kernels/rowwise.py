"""The product of a matrix in a minifloat format, whose vectors run along the rows.

No weight is transposed. Each row keeps 16 partial sums for each token, which are added up when a tile of rows ends.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from cpu_experts.compiling.simd import CACHE_LINE, I64, Emitter, Value
from cpu_experts.formats.format import SUB_BLOCK
from cpu_experts.formats.minifloat import MinifloatFormat
from cpu_experts.kernels import activations
from cpu_experts.kernels.matrix import Matrix, listed_row, prefetch_share
from cpu_experts.kernels.products import ROW_UNIT, later_tile
from cpu_experts.kernels.steps import SUMS, choose_steps
from cpu_experts.tiers import Tier

_TOKENS = 8  # that are staged together. A step of theirs and their sums stay in the L1 cache
_ROWS_AT_ONCE = 2  # whose share of the prefetches is then enough for several streams
_TOKEN_SUMS_BYTES = ROW_UNIT * CACHE_LINE


class _Tokens(NamedTuple):
    staged: Value  # the address of [steps, _TOKENS, a staged step]
    sums: Value  # the address of float32 [_TOKENS, ROW_UNIT, 16]
    count: Value


class RowwiseProduct:
    """Defines `multiply`, as `Product` does."""

    def __init__(self, tier: Tier, matrix: Matrix, following: Matrix, output_pitch: int, adds: bool) -> None:
        assert isinstance(matrix.format, MinifloatFormat)
        self._matrix = matrix
        self._following = following
        self._output_pitch = output_pitch
        self._adds = adds
        self._steps = choose_steps(tier, matrix.format)
        self._step_count = -(-matrix.columns // self._steps.columns)
        self._step_blocks = self._steps.columns // matrix.format.block
        self.packing = self._steps.packing

    def define(self, module: ir.Module) -> None:
        e = self._steps.emitter.define(module, "multiply", 10)
        start, row, next_start, next_row, rows, inputs, input_rows, outputs, output_rows, count = e.function.args
        planes = self._matrix.locate(e, start, row)
        next_planes = self._following.locate(e, next_start, next_row)
        staged = e.stack(self._step_count * _TOKENS * self._steps.staged_bytes)
        sums = e.stack(_TOKENS * _TOKEN_SUMS_BYTES)
        tiles = e.udiv(rows, I64(ROW_UNIT))
        with e.repeat(e.udiv(e.at(count, _TOKENS - 1), I64(_TOKENS))) as batch:
            tokens = _Tokens(staged, sums, e.minimum(e.at(count, batch, -_TOKENS), I64(_TOKENS)))
            self._stage(e, tokens, inputs, e.at(input_rows, batch, 4 * _TOKENS))
            with e.repeat(tiles) as tile:
                first_row = e.at(row, tile, ROW_UNIT)
                self._matrix.prefetch_row_scales(e, start, first_row)
                own = self._matrix.skip(e, planes, tile, ROW_UNIT * self._matrix.blocks)
                later = later_tile(e, self._matrix, ROW_UNIT, planes, next_planes, tile, tiles)
                self._multiply_tile(e, own, later, tokens)
                finish = partial(self._matrix.apply_row_scales, e, start, first_row)
                targets = e.at(outputs, tile, 4 * ROW_UNIT)
                self._write_sums(e, tokens, finish, targets, e.at(output_rows, batch, 4 * _TOKENS))
        e.ret_void()

    def _for_each_step(self, e: Emitter, body: Callable[[Value, int], None]) -> None:
        """`body` gets the step's number and its columns."""
        whole, rest = divmod(self._matrix.columns, self._steps.columns)
        if whole:
            with e.repeat(whole) as step:
                body(step, self._steps.columns)
        if rest:
            body(I64(whole), rest)

    def _locate_staged(self, e: Emitter, tokens: _Tokens, step: Value, token: Value) -> Value:
        return e.at(tokens.staged, e.at(token, step, _TOKENS), self._steps.staged_bytes)

    def _stage(self, e: Emitter, tokens: _Tokens, inputs: Value, input_rows: Value) -> None:
        tier = self.packing.tier
        step_bytes = self._steps.columns // SUB_BLOCK * activations.block_bytes(tier)
        with e.repeat(tokens.count) as token:
            source = listed_row(e, inputs, input_rows, token, activations.row_bytes(tier, self._matrix.columns))

            def stage(step: Value, columns: int) -> None:
                self._steps.stage(
                    e, e.at(source, step, step_bytes), self._locate_staged(e, tokens, step, token), columns
                )

            self._for_each_step(e, stage)

    def _multiply_tile(self, e: Emitter, planes: list[Value], later: list[Value], tokens: _Tokens) -> None:
        with e.repeat(tokens.count) as token:
            for row in range(ROW_UNIT):
                e.write(e.at(e.at(tokens.sums, token, _TOKEN_SUMS_BYTES), row, CACHE_LINE), ir.Constant(SUMS, None))
        with e.if_else(e.icmp_signed("==", tokens.count, I64(1))) as (alone, together):
            with alone:
                self._for_each_step(e, partial(self._add_step, e, planes, later, tokens, True))
            with together:
                self._for_each_step(e, partial(self._add_step, e, planes, later, tokens, False))

    def _add_step(
        self, e: Emitter, planes: list[Value], later: list[Value], tokens: _Tokens, alone: bool, step: Value,
        columns: int,
    ) -> None:  # fmt: skip
        """A token that is `alone` adds the same numbers in the same order, but without a loop."""
        matrix = self._matrix
        planes = matrix.skip(e, planes, step, self._step_blocks)
        staged = self._locate_staged(e, tokens, step, I64(0))
        turns = ROW_UNIT // _ROWS_AT_ONCE
        with e.repeat(turns) as turn:
            for plane, size in zip(later, matrix.format.planes, strict=True):
                share_bytes = _ROWS_AT_ONCE * min(self._step_blocks, matrix.blocks) * size
                prefetch_share(e, plane, share_bytes, e.at(turn, step, turns), turns * self._step_count)
            for row in (e.at(I64(i), turn, _ROWS_AT_ONCE) for i in range(_ROWS_AT_ONCE)):
                dots = self._steps.prepare(e, matrix.skip(e, planes, row, matrix.blocks), columns)
                sums = e.at(tokens.sums, row, CACHE_LINE)
                if alone:
                    total = e.read(sums, SUMS)
                    for dot in dots:
                        total = dot(staged, total)
                    e.write(sums, total)
                    continue
                for dot in dots:
                    with e.repeat(tokens.count) as token:
                        own = e.at(sums, token, _TOKEN_SUMS_BYTES)
                        e.write(own, dot(e.at(staged, token, self._steps.staged_bytes), e.read(own, SUMS)))

    def _write_sums(
        self, e: Emitter, tokens: _Tokens, finish: Callable[[Value], Value], outputs: Value, output_rows: Value
    ) -> None:
        with e.repeat(tokens.count) as token:
            sums = e.at(tokens.sums, token, _TOKEN_SUMS_BYTES)
            total = finish(_add_lanes(e, [e.read(e.at(sums, row, CACHE_LINE), SUMS) for row in range(ROW_UNIT)]))
            target = listed_row(e, outputs, output_rows, token, 4 * self._output_pitch)
            e.write(target, e.fadd(e.read(target, SUMS), total) if self._adds else total)


def _add_lanes(e: Emitter, vectors: list[Value]) -> Value:
    """Lane i is the sum of vector i's lanes. Each round halves the runs of lanes that belong together."""
    lanes = range(2 * SUMS.count)
    while len(vectors) > 1:
        half = len(vectors) // 2
        sides = [[lane for lane in lanes if lane // half % 2 == side] for side in (0, 1)]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [e.fadd(*(e.pick(a, b, side) for side in sides)) for a, b in pairs]
    return vectors[0]
