"""The arithmetic of `RowwiseProduct`: a step along one row of weights, into 16 partial sums for each token.

Every tier has the same 16 sums, whatever the width of its vectors, so that AVX2 and AVX-512 give the same bits.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import TypeAlias

from llvmlite import ir

from cpu_experts.compiling.simd import CACHE_LINE, F32, I8, I32, Emitter, Value, X86Emitter, like
from cpu_experts.formats.format import SUB_BLOCK
from cpu_experts.formats.minifloat import E4M3_IN_FLOAT16, WIDENED, MinifloatFormat, widen_e4m3
from cpu_experts.formats.mxfp4 import DOUBLED
from cpu_experts.formats.nvfp4 import Nvfp4
from cpu_experts.kernels.activations import SCALE, VALUES, Packing, block_bytes
from cpu_experts.kernels.arithmetic import ByteArithmetic, choose_arithmetic
from cpu_experts.kernels.matrix import read_columns
from cpu_experts.tiers import Tier

LANES = WIDENED
SUMS = ir.VectorType(F32, LANES)

Dot: TypeAlias = Callable[[Value, Value], Value]  # (the address of a token's staged step, its sums) to its new sums


class Steps(ABC):
    """In the methods `columns` is less than a step's at the end of a row."""

    columns: int  # in a step
    staged_bytes: int  # of one token's inputs for a step
    packing: Packing
    emitter: type[Emitter]

    @abstractmethod
    def stage(self, e: Emitter, packed: Value, staged: Value, columns: int) -> None:
        """From a token's packed blocks, the vectors that will meet every row."""

    @abstractmethod
    def prepare(self, e: Emitter, planes: list[Value], columns: int) -> Iterator[Dot]:
        """Unpacks the step's weights, in runs that fit the registers. Each run meets all tokens before the next."""


class FloatSteps(Steps):
    """An E4M3 spans 18 bits, so no product of bytes or shorts holds it. The weights are widened to float32 instead."""

    columns = 128
    staged_bytes = 4 * columns
    _RUN = 64

    def __init__(self, tier: Tier, weight_format: MinifloatFormat) -> None:
        self._format = weight_format
        self.packing = Packing(tier, weight_format, offset=0)
        self.emitter = Emitter if tier is Tier.PORTABLE else X86Emitter

    def stage(self, e: Emitter, packed: Value, staged: Value, columns: int) -> None:
        for column in range(0, columns, LANES):
            block = e.at(packed, column // SUB_BLOCK, block_bytes(self.packing.tier))
            place = column % SUB_BLOCK
            if self.packing.tier is Tier.PORTABLE:
                values = e.read(e.at(block, VALUES + 4 * place), SUMS)
            else:
                values = e.sitofp(e.read(e.at(block, VALUES + place), ir.VectorType(I8, LANES)), SUMS)
            e.write(e.at(staged, column, 4), e.fmul(values, e.splat(e.read(e.at(block, SCALE), F32), LANES)))

    def prepare(self, e: Emitter, planes: list[Value], columns: int) -> Iterator[Dot]:
        weights = self._format.widen(e, planes[0], columns)
        span = self._format.scale_span
        for first in range(0, columns, self._RUN):
            run = range(first, min(first + self._RUN, columns))
            vectors = dict(zip(run[::LANES], islice(weights, len(run) // LANES), strict=True))
            scales = {column: e.splat(self._format.scale(e, planes, column // span), LANES) for column in run[::span]}
            yield partial(self._dot, e, vectors, scales)

    def _dot(
        self, e: Emitter, weights: dict[int, Value], scales: dict[int, Value], staged: Value, sums: Value
    ) -> Value:
        """Weights and scales are listed by their first columns."""
        for first, scale in scales.items():
            columns = [column for column in weights if first <= column < first + self._format.scale_span]
            total = e.fmul(weights[first], e.read(e.at(staged, first, 4), SUMS))
            for column in columns[1:]:
                total = e.multiply_add(weights[column], e.read(e.at(staged, column, 4), SUMS), total)
            sums = e.multiply_add(total, scale, sums)
        return sums


class Nvfp4Steps(Steps):
    """A lane takes the 16 weights that share a scale, in whole numbers.

    A staged step is four vectors of inputs, then each lane's bias, then its inputs' scale.
    """

    columns = 16 * LANES
    staged_bytes = 6 * CACHE_LINE

    def __init__(self, tier: Tier, weight_format: Nvfp4) -> None:
        arithmetic = choose_arithmetic(tier, weight_format)
        assert isinstance(arithmetic, ByteArithmetic)
        self._arithmetic = arithmetic
        self.packing = Packing(tier, weight_format, arithmetic.offset(weight_format))
        self.emitter = arithmetic.emitter

    def stage(self, e: Emitter, packed: Value, staged: Value, columns: int) -> None:
        last = columns // SUB_BLOCK - 1  # lanes past the row's end repeat it, and will meet scales of zero
        blocks = [e.at(packed, min(lane // 2, last), block_bytes(self.packing.tier)) for lane in range(LANES)]
        inputs = read_columns(e, [e.at(block, VALUES + lane % 2 * 16) for lane, block in enumerate(blocks)])
        scales, both_sums, *_ = read_columns(e, [e.at(block, SCALE) for block in blocks])
        own_sums = e.ashr(e.shl(both_sums, ir.Constant(both_sums.type, [16, 0] * (LANES // 2))), like(both_sums, 16))
        bias = e.mul(own_sums, like(own_sums, -self.packing.offset))
        scales = e.view(scales, F32)
        for i, vector in enumerate([*inputs, bias, e.fmul(scales, like(scales, E4M3_IN_FLOAT16))]):
            e.write(e.at(staged, i, CACHE_LINE), vector)

    def prepare(self, e: Emitter, planes: list[Value], columns: int) -> Iterator[Dot]:
        codes = _read_padded(e, planes[0], I32, columns // 8, 2 * LANES)
        scales = widen_e4m3(e, _read_padded(e, planes[1], I8, columns // 16, LANES))
        table = ir.Constant(ir.VectorType(I8, 16), [value + self.packing.offset for value in DOUBLED])
        width = self._arithmetic.lanes
        parts = []
        for first in range(0, LANES, width):
            words = [e.pick(codes, codes, range(2 * first + odd, 2 * (first + width), 2)) for odd in (0, 1)]
            nibbles = [side for word in words for side in (word, e.lshr(word, like(word, 4)))]
            parts.append([e.look_up_nibbles(table, e.view(side, I8)) for side in nibbles])
        yield partial(self._dot, e, parts, scales)

    def _dot(self, e: Emitter, parts: list[list[Value]], scales: Value, staged: Value, sums: Value) -> Value:
        """Each part has the weights of as many lanes as the tier's vectors hold."""
        words = ir.VectorType(I32, self._arithmetic.lanes)
        totals = []
        for part, weights in enumerate(parts):
            *inputs, bias = (e.read(e.at(staged, i * CACHE_LINE + part * 4 * words.count), words) for i in range(5))
            pairs = [(weight, e.view(values, I8)) for weight, values in zip(weights, inputs, strict=True)]
            totals.append(self._arithmetic.accumulate(e, bias, pairs))
        factors = e.fmul(scales, e.read(e.at(staged, 5, CACHE_LINE), SUMS))
        return e.multiply_add(e.sitofp(e.join(totals), SUMS), factors, sums)


def choose_steps(tier: Tier, weight_format: MinifloatFormat) -> Steps:
    if isinstance(weight_format, Nvfp4) and tier is not Tier.PORTABLE:
        return Nvfp4Steps(tier, weight_format)
    return FloatSteps(tier, weight_format)


def _read_padded(e: Emitter, address: Value, element: ir.Type, count: int, lanes: int) -> Value:
    """`count` elements, and then zeros."""
    stored = e.read(address, ir.VectorType(element, count))
    return e.pick(stored, like(stored, 0), [min(lane, count) for lane in range(lanes)])
