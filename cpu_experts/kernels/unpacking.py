"""The blocks of a compound format as vectors, with a row to each lane."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from cpu_experts.compiling.simd import F32, I8, I32, Emitter, Number, Value, VbmiEmitter, like
from cpu_experts.formats.compound import WORDS, Block, CompoundFormat
from cpu_experts.formats.format import SUB_BLOCK
from cpu_experts.kernels.matrix import Columns, Matrix


class SubBlock(NamedTuple):
    """Of many rows. It has a scale for each span, and a minimum if the format has any."""

    codes: list[Value]  # eight vectors of int32, with a code in each byte
    scales: list[Value]  # float32
    minimums: list[Value]  # float32


@dataclass(frozen=True)
class _Words:
    """A vector of int32 whose operators emit instructions."""

    e: Emitter
    vector: Value

    def __and__(self, other: "_Words | int") -> "_Words":
        return self._apply("and_", other)

    def __or__(self, other: "_Words | int") -> "_Words":
        return self._apply("or_", other)

    def __xor__(self, other: "_Words | int") -> "_Words":
        return self._apply("xor", other)

    def __add__(self, other: "_Words | int") -> "_Words":
        return self._apply("add", other)

    def __sub__(self, other: "_Words | int") -> "_Words":
        return self._apply("sub", other)

    def __mul__(self, other: "_Words | int") -> "_Words":
        return self._apply("mul", other)

    def __lshift__(self, bits: int) -> "_Words":
        return self._apply("shl", bits) if bits else self

    def __rshift__(self, bits: int) -> "_Words":
        return self._apply("lshr", bits) if bits else self

    def _apply(self, instruction: str, other: "_Words | int") -> "_Words":
        operand = other.vector if isinstance(other, _Words) else like(self.vector, other)
        return _Words(self.e, getattr(self.e, instruction)(self.vector, operand))


class VectorBlock(Block):
    """The block at `planes`, and the same block of the next rows."""

    def __init__(self, e: Emitter, matrix: Matrix, planes: list[Value], lanes: int) -> None:
        assert isinstance(matrix.format, CompoundFormat)
        self._e = e
        self._format = matrix.format
        self._columns = Columns(e, matrix, planes, lanes)
        self._block_scale = e.widen_float16(self._format.block_scale(self).vector)
        if self._format.has_minimums:
            self._block_minimum = e.widen_float16(self._format.block_minimum(self).vector)

    def unpack(self, sub_block: int) -> SubBlock:
        count = SUB_BLOCK // self._format.scale_span
        spans = range(count * sub_block, count * (sub_block + 1))
        codes = [words.vector for words in self._format.codes(self, sub_block)]
        scales = [self._times(self._block_scale, self._format.scale(self, span)) for span in spans]
        if not self._format.has_minimums:
            return SubBlock(codes, scales, [])
        return SubBlock(codes, scales, [self._times(self._block_minimum, self._format.minimum(self, i)) for i in spans])

    def bits(self, plane: int, first: int, count: int) -> _Words:
        # No read may pass the matrix's end, so a small field's 16 bytes begin before it, at worst among the codes.
        start = min(first // 128 * 16, self._format.planes[plane] - 16)
        index, shift = divmod(first - 8 * start, 32)
        words = _Words(self._e, self._columns.word(index, plane, start)) >> shift
        return words if shift + count == 32 else words & 2**count - 1

    def gather(self, table: np.ndarray, indexes: _Words) -> _Words:
        address = self._e.constant(f"{self._format}_grid", table.tobytes())
        return _Words(self._e, self._e.gather(address, indexes.vector))

    def gather_bytes(self, tables: np.ndarray, indexes: _Words) -> list[_Words]:
        e = self._e
        if not isinstance(e, VbmiEmitter):
            return super().gather_bytes(tables, indexes)
        found = (e.look_up_bytes(table.tobytes(), e.view(indexes.vector, I8)) for table in tables)
        return [_Words(e, e.view(each, I32)) for each in found]

    def even_bytes(self, words: _Words) -> _Words:
        e = self._e
        if not isinstance(e, VbmiEmitter):
            return super().even_bytes(words)
        table = bytes(run | run.bit_count() % 2 << 7 for run in range(128))
        return _Words(e, e.view(e.look_up_bytes(table, e.cut_bytes(words.vector, range(0, 28, 7))), I32))

    def where(self, condition: bool, if_true: _Words, if_false: _Words) -> _Words:
        return if_true if condition else if_false

    def move(self, words: _Words, source: int, target: int) -> _Words:
        return words >> source - target if source > target else words << target - source

    def _times(self, floats: Value, integers: _Words) -> Value:
        return self._e.fmul(floats, self._e.sitofp(integers.vector, floats.type))


class UnpackedBlock:
    """A block's sub-blocks on the stack. Each unpacks in its own way, but from here one loop can take them all."""

    def __init__(self, e: Emitter, matrix: Matrix, lanes: int) -> None:
        self._e = e
        self._matrix = matrix
        self._lanes = lanes
        self._spans = SUB_BLOCK // matrix.format.scale_span
        self._pitch = 4 * lanes * (len(WORDS) + 2 * self._spans)
        self._start = e.stack(matrix.sub_blocks * self._pitch)

    def fill(self, planes: list[Value]) -> None:
        block = VectorBlock(self._e, self._matrix, planes, self._lanes)
        for sub_block in range(self._matrix.sub_blocks):
            codes, scales, minimums = block.unpack(sub_block)
            for i, vector in enumerate(codes + scales + minimums):
                self._e.write(self._e.at(self._start, sub_block * self._pitch + 4 * self._lanes * i), vector)

    def read(self, sub_block: Number) -> SubBlock:
        def read_all(addresses: list[Value], element: ir.Type) -> list[Value]:
            return [self._e.read(address, ir.VectorType(element, self._lanes)) for address in addresses]

        codes, scales, minimums = self.locate(sub_block)
        return SubBlock(read_all(codes, I32), read_all(scales, F32), read_all(minimums, F32))

    def locate(self, sub_block: Number) -> SubBlock:
        """The address of each of its vectors."""
        start = self._e.at(self._start, sub_block, self._pitch)
        addresses = [self._e.at(start, byte) for byte in range(0, self._pitch, 4 * self._lanes)]
        floats = addresses[len(WORDS) :]
        minimums = floats[self._spans :] if self._matrix.format.has_minimums else []
        return SubBlock(addresses[: len(WORDS)], floats[: self._spans], minimums)


def to_integers(e: Emitter, matrix: Matrix, codes: list[Value], offset: int) -> list[Value]:
    """What the codes mean, plus `offset`, as vectors of bytes."""
    assert isinstance(matrix.format, CompoundFormat)
    values = matrix.format.values
    vectors = [e.view(words, I8) for words in codes]
    if isinstance(values, range):
        return [e.add(vector, like(vector, values.start + offset)) for vector in vectors]
    table = ir.Constant(ir.VectorType(I8, 16), [value + offset for value in values])
    return [e.look_up_nibbles(table, vector) for vector in vectors]
