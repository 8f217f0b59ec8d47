"""Each tier's instructions for the product of a sub-block's integers with a packed block of activations."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeAlias

from llvmlite import ir

from cpu_experts.compiling.simd import F32, I8, I16, I32, Emitter, Value, VbmiEmitter, X86Emitter, like
from cpu_experts.formats.format import SUB_BLOCK, SimpleFormat, WeightFormat
from cpu_experts.kernels.activations import BIAS, VALUES, Packing
from cpu_experts.kernels.matrix import BY_ONES, BY_TWOS, interleave, read_fours
from cpu_experts.tiers import Tier, has_vbmi

_Pairs: TypeAlias = list[tuple[Any, Value]]  # prepared weights, and the bytes of activations that they meet
ScaledDot: TypeAlias = Callable[[Value], Value]  # from a packed block's address: float32, without the block's own scale


class Arithmetic(ABC):
    """One row of weights goes to each of a vector's 32-bit lanes."""

    lanes: int
    emitter = Emitter

    def offset(self, weight_format: WeightFormat) -> int:
        """What to add to each integer as it is unpacked."""
        return 0

    @abstractmethod
    def prepare(self, e: Emitter, integers: list[Value]) -> list[Any]:
        """From vectors of bytes, the weights that `dot` takes. Many tokens share them."""

    @abstractmethod
    def dot(self, e: Emitter, weights: list[Any], packed: Value) -> Value:
        """A sub-block, prepared from eight vectors of four bytes to a lane, times a packed block. float32, unscaled."""

    @abstractmethod
    def prepare_scaled(
        self, e: Emitter, packing: Packing, integers: list[Value], scales: list[Value], minimums: list[Value]
    ) -> ScaledDot:
        """`prepare` and `dot` for weights that have a scale, and perhaps a minimum, for each span."""


class Portable(Arithmetic):
    lanes = 8

    def prepare(self, e: Emitter, integers: list[Value]) -> list[Value]:
        return [signed_byte(e, e.view(vector, I32), byte) for vector in integers for byte in range(4)]

    def dot(self, e: Emitter, weights: list[Value], packed: Value) -> Value:
        sums = [like(weights[0], 0.0)] * 4
        for i, weight in enumerate(weights):
            value = e.splat(e.read(e.at(packed, VALUES + 4 * i), F32), self.lanes)
            sums[i % 4] = e.multiply_add(weight, value, sums[i % 4])
        return reduce(e.fadd, sums)

    def prepare_scaled(
        self, e: Emitter, packing: Packing, integers: list[Value], scales: list[Value], minimums: list[Value]
    ) -> ScaledDot:
        span = packing.format.scale_span
        weights = [e.fmul(weight, scales[i // span]) for i, weight in enumerate(self.prepare(e, integers))]
        if minimums:
            weights = [e.fsub(weight, minimums[i // span]) for i, weight in enumerate(weights)]
        return partial(self.dot, e, weights)


class ByteArithmetic(Arithmetic):
    """Exact sums of byte products, so every subclass gives the same bits."""

    emitter = X86Emitter

    @property
    def span(self) -> int:
        """Blocks of one row that a vector holds 16 bytes of."""
        return self.lanes // 4

    def offset(self, weight_format: WeightFormat) -> int:
        """x86's byte products want one side unsigned."""
        return -weight_format.integers.start

    def prepare(self, e: Emitter, integers: list[Value]) -> list[Any]:
        return integers

    def dot(self, e: Emitter, weights: list[Any], packed: Value) -> Value:
        bias, *values = (self._read_word(e, packed, byte) for byte in range(BIAS, VALUES + SUB_BLOCK, 4))
        total = self.accumulate(e, bias, [(w, e.view(x, I8)) for w, x in zip(weights, values, strict=True)])
        return e.sitofp(total, ir.VectorType(F32, self.lanes))

    def prepare_scaled(
        self, e: Emitter, packing: Packing, integers: list[Value], scales: list[Value], minimums: list[Value]
    ) -> ScaledDot:
        weights = self.prepare(e, integers)
        words = packing.format.scale_span // 4

        def dot(packed: Value) -> Value:
            if not packing.has_sums:
                return e.fmul(self.dot(e, weights, packed), scales[0])
            values = [e.view(self._read_word(e, packed, VALUES + byte), I8) for byte in range(0, SUB_BLOCK, 4)]
            pairs = list(zip(weights, values, strict=True))
            sums = self._read_word(e, packed, BIAS)
            terms = []
            for i, scale in enumerate(scales):
                bias = _times_short(e, sums, i, -packing.offset)
                terms.append((self.accumulate(e, bias, pairs[i * words : (i + 1) * words]), scale))
                if minimums:
                    terms.append((sums if len(scales) == 1 else _times_short(e, sums, i, 1), e.fneg(minimums[i])))
            return _weighted_sum(e, terms)

        return dot

    def dot_span(self, e: Emitter, unpack_row: Callable[[int], list[Value]], packed: list[Value]) -> list[Value]:
        """What `dot` gives for each of a span's blocks. `unpack_row(row)` has 16 bytes of each block in each vector.

        The sums are transposed rather than the weights, which takes fewer instructions if only one token meets them.
        """
        halves = ([e.at(block, VALUES + byte) for block in packed] for byte in (0, SUB_BLOCK // 2))
        values = [e.view(read_fours(e, half), I8) for half in halves]

        def pairs(row: int) -> _Pairs:
            return list(zip(self.prepare(e, unpack_row(row)), values, strict=True))

        def sum_four(first: int) -> Value:
            a, b = (self._sum_two(e, pairs(row), pairs(row + 1)) for row in (first, first + 2))
            return e.add(*(interleave(e, a, b, pattern) for pattern in BY_TWOS))

        sums = e.join([sum_four(first) for first in range(0, self.lanes, 4)])  # [fours of rows, blocks, 4]
        totals = []
        for i, block in enumerate(packed):
            total = e.pick(sums, sums, [row // 4 * self.lanes + 4 * i + row % 4 for row in range(self.lanes)])
            totals.append(e.sitofp(e.add(total, self._read_word(e, block, BIAS)), ir.VectorType(F32, self.lanes)))
        return totals

    @abstractmethod
    def accumulate(self, e: Emitter, total: Value, pairs: _Pairs) -> Value:
        """Add each pair's four products in each lane to `total`."""

    def _sum_two(self, e: Emitter, *rows: _Pairs) -> Value:
        """Two partial sums of each row for each block, as first, second, first, second."""
        a, b = (self.accumulate(e, ir.Constant(ir.VectorType(I32, self.lanes), None), pairs) for pairs in rows)
        return e.add(*(interleave(e, a, b, pattern) for pattern in BY_ONES))

    def _read_word(self, e: Emitter, packed: Value, byte: int) -> Value:
        return e.splat(e.read(e.at(packed, byte), I32), self.lanes)


class NarrowAvx2(ByteArithmetic):
    """For integers so small that the products of `run` vectors can be summed in 16 bits. `dot_span` needs four."""

    lanes = 8

    def __init__(self, run: int) -> None:
        self._run = run

    def accumulate(self, e: Emitter, total: Value, pairs: _Pairs) -> Value:
        for first in range(0, len(pairs), self._run):
            total = e.add(total, _widened(e, _short_sums(e, pairs[first : first + self._run])))
        return total

    def _sum_two(self, e: Emitter, *rows: _Pairs) -> Value:
        a, b = (e.view(_short_sums(e, pairs), I32) for pairs in rows)
        return _widened(e, e.add(*(e.view(interleave(e, a, b, pattern), I16) for pattern in BY_ONES)))


class WideAvx2(ByteArithmetic):
    """For any int8. With an offset, even one pair would saturate, so each weight's sign moves to its activation.

    A magnitude is then at most 128, which is right as an unsigned byte. No activation is -128, so all can flip.
    """

    lanes = 8

    def offset(self, weight_format: WeightFormat) -> int:
        return 0

    def prepare(self, e: Emitter, integers: list[Value]) -> list[tuple[Value, Value]]:
        return [(e.intrinsic("abs.v32i8", each.type, each, ir.IntType(1)(0)), each) for each in integers]

    def accumulate(self, e: Emitter, total: Value, pairs: _Pairs) -> Value:
        for (magnitudes, signs), values in pairs:
            signed_values = e.intrinsic("x86.avx2.psign.b", values.type, values, signs)
            total = e.add(total, _widened(e, _short_sums(e, [(magnitudes, signed_values)])))
        return total


class Avx512(ByteArithmetic):
    lanes = 16
    emitter = VbmiEmitter if has_vbmi() else X86Emitter

    def accumulate(self, e: Emitter, total: Value, pairs: _Pairs) -> Value:
        for pair in pairs:
            total = e.intrinsic("x86.avx512.vpdpbusd.512", total.type, total, *(e.view(side, I32) for side in pair))
        return total


def choose_arithmetic(tier: Tier, weight_format: WeightFormat) -> Arithmetic:
    if tier is Tier.PORTABLE:
        return Portable()
    if tier is not Tier.AVX2:
        return Avx512()
    largest_pair = 2 * 127 * (len(weight_format.integers) - 1)  # of products, with the integers made unsigned
    usable = (8, 4) if isinstance(weight_format, SimpleFormat) else (8, 4, 2, 1)
    runs = [run for run in usable if run * largest_pair < 2**15]
    return NarrowAvx2(runs[0]) if runs else WideAvx2()


def signed_byte(e: Emitter, words: Value, byte: int) -> Value:
    """One byte of each int32 lane, as float32."""
    integers = e.ashr(e.shl(words, like(words, 24 - 8 * byte)), like(words, 24))
    return e.sitofp(integers, ir.VectorType(F32, words.type.count))


def _times_short(e: Emitter, words: Value, short: int, factor: int) -> Value:
    """The first or second int16 of each int32 lane, times a constant."""
    if factor == 0:
        return like(words, 0)
    name = "x86.avx2.pmadd.wd" if words.type.count == 8 else "x86.avx512.pmaddw.d.512"
    factors = like(words, factor % 2**16 << 16 * short)
    return e.intrinsic(name, words.type, e.view(words, I16), e.view(factors, I16))


def _weighted_sum(e: Emitter, terms: list[tuple[Value, Value]]) -> Value:
    """Of int32 vectors, each with its float32 factor."""
    (first, factor), *others = terms
    total = e.fmul(e.sitofp(first, factor.type), factor)
    for integers, factor in others:
        total = e.multiply_add(e.sitofp(integers, factor.type), factor, total)
    return total


def _short_sums(e: Emitter, pairs: _Pairs) -> Value:
    return reduce(e.add, [e.intrinsic("x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), *pair) for pair in pairs])


def _widened(e: Emitter, shorts: Value) -> Value:
    return e.intrinsic("x86.avx2.pmadd.wd", ir.VectorType(I32, 8), shorts, like(shorts, 1))
