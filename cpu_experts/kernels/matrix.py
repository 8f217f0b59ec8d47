"""A matrix as the products see it: where its blocks lie, and how to read many rows side by side."""

import math
from dataclasses import dataclass

from llvmlite import ir

from cpu_experts.compiling.simd import CACHE_LINE, I32, I64, Emitter, Number, Value, like
from cpu_experts.formats.format import ROW_SCALE_BYTES, SUB_BLOCK, WeightFormat

# For `interleave`: two vectors' words one by one, or two by two.
BY_ONES = ((0, 4, 1, 5), (2, 6, 3, 7))
BY_TWOS = ((0, 1, 4, 5), (2, 3, 6, 7))

_PREFETCH_STREAMS = 4
_LEAST_STREAM_BYTES = 4096  # several streams within a page defeat the CPU's own prefetcher


@dataclass(frozen=True)
class Matrix:
    """The gate, up or down of a slice. `planes` point at one of its blocks, with an address in each plane."""

    format: WeightFormat
    rows: int
    columns: int

    @property
    def blocks(self) -> int:
        """In a row."""
        return self.columns // self.format.block

    @property
    def sub_blocks(self) -> int:
        """In a block."""
        return self.format.block // SUB_BLOCK

    def pitch(self, plane: int) -> int:
        return self.blocks * self.format.planes[plane]

    def locate(self, e: Emitter, start: Value, row: Value) -> list[Value]:
        """A row of the matrix that begins at `start`."""
        planes = [e.at(start, self.rows * sum(map(self.pitch, range(i)))) for i in range(len(self.format.planes))]
        return self.skip(e, planes, row, self.blocks)

    def skip(self, e: Emitter, planes: list[Value], count: Number, blocks: int = 1) -> list[Value]:
        """`count` times `blocks` blocks further on. After a row's last block comes the next row."""
        return [e.at(plane, count, blocks * size) for plane, size in zip(planes, self.format.planes, strict=True)]

    def prefetch_row_scales(self, e: Emitter, start: Value, row: Value) -> None:
        if self.format.has_row_scales:
            e.prefetch(self._locate_row_scale(e, start, row))

    def apply_row_scales(self, e: Emitter, start: Value, row: Value, sums: Value) -> Value:
        """To float32 sums of the rows from `row` on, with a row to each lane."""
        if not self.format.has_row_scales:
            return sums
        scales = e.read(self._locate_row_scale(e, start, row), sums.type)
        return e.fdiv(sums, scales) if self.format.row_scales_divide else e.fmul(sums, scales)

    def _locate_row_scale(self, e: Emitter, start: Value, row: Value) -> Value:
        return e.at(e.at(start, self.rows * self.blocks * sum(self.format.planes)), row, ROW_SCALE_BYTES)


class Columns:
    """Reads the same bytes of each of a tile's rows, with a row to each lane."""

    def __init__(self, e: Emitter, matrix: Matrix, planes: list[Value], lanes: int) -> None:
        self._e = e
        self._matrix = matrix
        self._planes = planes
        self._lanes = lanes
        self._transposed: dict[tuple[int, int], list[Value]] = {}

    def word(self, index: int, plane: int, byte: int) -> Value:
        """One of the four words from `byte` on."""
        if (plane, byte) not in self._transposed:
            rows = [byte + row * self._matrix.pitch(plane) for row in range(self._lanes)]
            self._transposed[plane, byte] = read_columns(self._e, [self._e.at(self._planes[plane], at) for at in rows])
        return self._transposed[plane, byte][index]

    def field(self, block: int, plane: int, byte: int, size: int) -> Value:
        byte += block * self._matrix.format.planes[plane]
        word = self.word(byte % 16 // 4, plane, byte // 16 * 16)
        return self._e.and_(self._e.lshr(word, like(word, byte % 4 * 8)), like(word, 256**size - 1))


def prefetch_share(e: Emitter, start: Value, size: int, share: Value, shares: int) -> None:
    """One of `shares` shares, each of `size` bytes, of the memory from `start` on. It is read in several streams."""
    streams = math.gcd(math.ceil(size / CACHE_LINE), _PREFETCH_STREAMS)
    while streams > 1 and shares * size // streams < _LEAST_STREAM_BYTES:
        streams //= 2
    step = size // streams
    first = e.at(start, share, step)
    for stream in range(streams):
        for byte in range(0, step, CACHE_LINE):
            e.prefetch(e.at(first, stream * shares * step + byte))


def listed_row(e: Emitter, rows: Value, listed: Value, index: Value, pitch: int) -> Value:
    """The address of rows[listed[index]], where `listed` is int32."""
    return e.at(rows, e.sext(e.read(e.at(listed, index, 4), I32), I64), pitch)


def read_columns(e: Emitter, rows: list[Value]) -> list[Value]:
    """Four 32-bit words from each address, as four vectors whose lane r is from row r."""
    return transpose_fours(e, [read_fours(e, rows[first::4]) for first in range(4)])


def transpose_fours(e: Emitter, vectors: list[Value]) -> list[Value]:
    """In each group of four lanes, lane i of vector j becomes lane j of vector i."""
    a, b, c, d = vectors
    pairs = [(interleave(e, a, b, pattern), interleave(e, c, d, pattern)) for pattern in BY_ONES]
    return [interleave(e, *pair, pattern) for pair in pairs for pattern in BY_TWOS]


def read_fours(e: Emitter, addresses: list[Value]) -> Value:
    """Four 32-bit words from each address, end to end."""
    return e.join([e.read(address, ir.VectorType(I32, 4)) for address in addresses])


def interleave(e: Emitter, a: Value, b: Value, pattern: tuple[int, ...]) -> Value:
    """In each group of four lanes: 0 to 3 pick from a, and 4 to 7 from b."""
    lanes = a.type.count
    return e.pick(a, b, [group + i % 4 + i // 4 * lanes for group in range(0, lanes, 4) for i in pattern])
