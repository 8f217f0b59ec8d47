"""Each tier's instructions for the products of MXFP4 blocks, with one row of weights to a vector's lane."""

from functools import reduce

from llvmlite import ir

from cpu_experts.compiling.simd import F32, I8, I16, I32, Emitter, Value, like
from cpu_experts.kernels.activations import BIAS, VALUES, WEIGHT_OFFSET
from cpu_experts.layout import BLOCK
from cpu_experts.tiers import Tier

DOUBLED = [sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]
_BY_ONES, _BY_TWOS = ((0, 4, 1, 5), (2, 6, 3, 7)), ((0, 1, 4, 5), (2, 3, 6, 7))  # two vectors' words, interleaved


class Portable:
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


class Avx2:
    lanes, shuffle = 8, "x86.avx2.pshuf.b"
    span = 2  # blocks of one row that a vector holds

    def decode(self, e: Emitter, words: list[Value]) -> list[Value]:
        """Four vectors of eight codes to a lane become eight vectors of four unsigned bytes to a lane."""
        kind = ir.VectorType(I8, 4 * self.lanes)
        table = ir.Constant(kind, [value + WEIGHT_OFFSET for value in DOUBLED] * (self.lanes // 4))
        return [e.intrinsic(self.shuffle, kind, table, nibbles) for word in words for nibbles in _nibbles(e, word)]

    def dot(self, e: Emitter, weights: list[Value], packed: Value) -> Value:
        bias, *values = (e.splat(e.read(e.at(packed, at), I32), self.lanes) for at in range(BIAS, VALUES + BLOCK, 4))
        total = self._accumulate(e, bias, [(w, e.view(x, I8)) for w, x in zip(weights, values, strict=True)])
        return e.sitofp(total, ir.VectorType(F32, self.lanes))

    def dot_span(self, e: Emitter, rows: list[Value], packed: list[Value]) -> list[Value]:
        """What `dot` gives for each of a span's blocks, from the address of its codes in each row.

        The sums are transposed rather than the weights, which takes fewer instructions if only one token meets them.
        """
        early, late = (_read_fours(e, [e.at(block, VALUES + at) for block in packed]) for at in (0, BLOCK // 2))
        values = [e.view(_mix(e, early, late, pattern), I8) for pattern in ((0, 2, 4, 6), (1, 3, 5, 7))]

        def products(row: Value) -> list[tuple[Value, Value]]:
            return list(zip(self.decode(e, [e.read(row, ir.VectorType(I32, self.lanes))]), values, strict=True))

        def sum_four(first: int) -> Value:
            a, b = (self._sum_two(e, products(rows[row]), products(rows[row + 1])) for row in (first, first + 2))
            return e.add(*(_mix(e, a, b, pattern) for pattern in _BY_TWOS))

        sums = _joined(e, [sum_four(first) for first in range(0, self.lanes, 4)])  # [fours of rows, blocks, 4]
        totals = []
        for i, block in enumerate(packed):
            total = e.pick(sums, sums, [row // 4 * self.lanes + 4 * i + row % 4 for row in range(self.lanes)])
            bias = e.splat(e.read(e.at(block, BIAS), I32), self.lanes)
            totals.append(e.sitofp(e.add(total, bias), ir.VectorType(F32, self.lanes)))
        return totals

    def _accumulate(self, e: Emitter, total: Value, pairs: list[tuple[Value, Value]]) -> Value:
        for four in (pairs[:4], pairs[4:]):
            total = e.add(total, _widened(e, _short_sums(e, four)))
        return total

    def _sum_two(self, e: Emitter, *rows: list[tuple[Value, Value]]) -> Value:
        """Two partial sums of each row for each block, as first, second, first, second."""
        a, b = (e.view(_short_sums(e, pairs), I32) for pairs in rows)
        return _widened(e, e.add(*(e.view(_mix(e, a, b, pattern), I16) for pattern in _BY_ONES)))


class Avx512(Avx2):
    lanes, shuffle = 16, "x86.avx512.pshuf.b.512"
    span = 4

    def _accumulate(self, e: Emitter, total: Value, pairs: list[tuple[Value, Value]]) -> Value:
        for pair in pairs:
            total = e.intrinsic("x86.avx512.vpdpbusd.512", total.type, total, *(e.view(side, I32) for side in pair))
        return total

    def _sum_two(self, e: Emitter, *rows: list[tuple[Value, Value]]) -> Value:
        a, b = (self._accumulate(e, ir.Constant(ir.VectorType(I32, self.lanes), None), pairs) for pairs in rows)
        return e.add(*(_mix(e, a, b, pattern) for pattern in _BY_ONES))


ARITHMETIC: dict[Tier, Portable | Avx2] = {
    Tier.PORTABLE: Portable(),
    Tier.AVX2: Avx2(),
    Tier.AVX512: Avx512(),
    Tier.AMX: Avx512(),
}


def _nibbles(e: Emitter, words: Value) -> list[Value]:
    halves = (e.view(half, I8) for half in (words, e.lshr(words, like(words, 4))))
    return [e.and_(half, like(half, 15)) for half in halves]


def _short_sums(e: Emitter, pairs: list[tuple[Value, Value]]) -> Value:
    """Each pair adds at most 2 × 24 × 127, so four fit 16 bits."""
    return reduce(e.add, [e.intrinsic("x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), *pair) for pair in pairs])


def _widened(e: Emitter, shorts: Value) -> Value:
    return e.intrinsic("x86.avx2.pmadd.wd", ir.VectorType(I32, 8), shorts, like(shorts, 1))


def read_columns(e: Emitter, rows: list[Value]) -> list[Value]:
    """Four 32-bit words from each address, as four vectors whose lane r is from row r."""
    a, b, c, d = (_read_fours(e, rows[first::4]) for first in range(4))
    pairs = [(_mix(e, a, b, pattern), _mix(e, c, d, pattern)) for pattern in _BY_ONES]
    return [_mix(e, *pair, pattern) for pair in pairs for pattern in _BY_TWOS]


def _read_fours(e: Emitter, addresses: list[Value]) -> Value:
    return _joined(e, [e.read(address, ir.VectorType(I32, 4)) for address in addresses])


def _joined(e: Emitter, parts: list[Value]) -> Value:
    while len(parts) > 1:
        parts = [e.pick(a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _mix(e: Emitter, a: Value, b: Value, pattern: tuple[int, ...]) -> Value:
    """In each group of four lanes: 0 to 3 pick from a, and 4 to 7 from b."""
    lanes = a.type.count
    return e.pick(a, b, [group + i % 4 + i // 4 * lanes for group in range(0, lanes, 4) for i in pattern])
