"""Each tier's instructions for the product of a sub-block's integers with a packed block of activations."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias

from llvmlite import ir

from cpu_experts.compiling.simd import F32, I8, I16, I32, Emitter, Value, X86Emitter, like
from cpu_experts.formats.format import SUB_BLOCK, WeightFormat
from cpu_experts.kernels.activations import BIAS, VALUES
from cpu_experts.kernels.matrix import BY_ONES, BY_TWOS, interleave, read_fours
from cpu_experts.tiers import Tier

_Pairs: TypeAlias = list[tuple[Any, Value]]  # prepared weights, and the bytes of activations that they meet

_NARROW_INTEGERS = 33  # made unsigned, at most 32: eight products with 127 then fit 16 bits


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
        total = self._accumulate(e, bias, [(w, e.view(x, I8)) for w, x in zip(weights, values, strict=True)])
        return e.sitofp(total, ir.VectorType(F32, self.lanes))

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
    def _accumulate(self, e: Emitter, total: Value, pairs: _Pairs) -> Value:
        """Add each pair's four products in each lane to `total`."""

    def _sum_two(self, e: Emitter, *rows: _Pairs) -> Value:
        """Two partial sums of each row for each block, as first, second, first, second."""
        a, b = (self._accumulate(e, ir.Constant(ir.VectorType(I32, self.lanes), None), pairs) for pairs in rows)
        return e.add(*(interleave(e, a, b, pattern) for pattern in BY_ONES))

    def _read_word(self, e: Emitter, packed: Value, byte: int) -> Value:
        return e.splat(e.read(e.at(packed, byte), I32), self.lanes)


class NarrowAvx2(ByteArithmetic):
    """For integers so small that four pairs can be summed in 16 bits."""

    lanes = 8

    def _accumulate(self, e: Emitter, total: Value, pairs: _Pairs) -> Value:
        for four in (pairs[:4], pairs[4:]):
            total = e.add(total, _widened(e, _short_sums(e, four)))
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

    def _accumulate(self, e: Emitter, total: Value, pairs: _Pairs) -> Value:
        for (magnitudes, signs), values in pairs:
            signed_values = e.intrinsic("x86.avx2.psign.b", values.type, values, signs)
            total = e.add(total, _widened(e, _short_sums(e, [(magnitudes, signed_values)])))
        return total


class Avx512(ByteArithmetic):
    lanes = 16

    def _accumulate(self, e: Emitter, total: Value, pairs: _Pairs) -> Value:
        for pair in pairs:
            total = e.intrinsic("x86.avx512.vpdpbusd.512", total.type, total, *(e.view(side, I32) for side in pair))
        return total


def choose_arithmetic(tier: Tier, weight_format: WeightFormat) -> Arithmetic:
    if tier is Tier.PORTABLE:
        return Portable()
    if tier is not Tier.AVX2:
        return Avx512()
    return NarrowAvx2() if len(weight_format.integers) <= _NARROW_INTEGERS else WideAvx2()


def signed_byte(e: Emitter, words: Value, byte: int) -> Value:
    """One byte of each int32 lane, as float32."""
    integers = e.ashr(e.shl(words, like(words, 24 - 8 * byte)), like(words, 24))
    return e.sitofp(integers, ir.VectorType(F32, words.type.count))


def _short_sums(e: Emitter, pairs: _Pairs) -> Value:
    return reduce(e.add, [e.intrinsic("x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), *pair) for pair in pairs])


def _widened(e: Emitter, shorts: Value) -> Value:
    return e.intrinsic("x86.avx2.pmadd.wd", ir.VectorType(I32, 8), shorts, like(shorts, 1))
