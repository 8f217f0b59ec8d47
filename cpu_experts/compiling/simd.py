"""A thin layer over llvmlite for writing vector loops. Addresses are plain 64-bit integers.

The weight formats import it, and every process imports them, so it does without numba.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar, Self, TypeAlias

from llvmlite import ir

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32 = ir.FloatType()
CACHE_LINE = 64
_HALVES = ir.VectorType(ir.HalfType(), 16)

Value: TypeAlias = ir.Value
Number: TypeAlias = Value | int


class Emitter(ir.IRBuilder):
    """Writes instructions that any CPU can run. An emitter is always called `e`."""

    @classmethod
    def define(cls, module: ir.Module, name: str, arguments: int) -> Self:
        """Start a function of int64 arguments that returns nothing."""
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * arguments), name)
        return cls(function.append_basic_block())

    def intrinsic(self, name: str, result: ir.Type, *args: Value) -> Value:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.call(self.module.declare_intrinsic(f"llvm.{name}", fnty=kind), args)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.intrinsic(f"fmuladd.v{a.type.count}f32", a.type, a, b, c)

    def minimum(self, a: Value, b: Value) -> Value:
        return self.intrinsic("umin.i64", I64, a, b)

    def at(self, base: Value, index: Number, pitch: int = 1) -> Value:
        """base + index × pitch."""
        return self.add(base, I64(index * pitch) if isinstance(index, int) else self.mul(index, I64(pitch)))

    def read(self, address: Value, kind: ir.Type) -> Value:
        return self.load(self.inttoptr(address, kind.as_pointer()), align=1)

    def write(self, address: Value, value: Value) -> None:
        self.store(value, self.inttoptr(address, value.type.as_pointer()), align=1)

    def prefetch(self, address: Value) -> None:
        """Into the L2 cache. A bad address is harmless."""
        self.intrinsic("prefetch.p0", ir.VoidType(), self.inttoptr(address, I8.as_pointer()), I32(0), I32(2), I32(1))

    def stack(self, size: int) -> Value:
        with self.goto_entry_block():
            space = self.alloca(ir.ArrayType(I8, size))
            space.align = CACHE_LINE
        return self.ptrtoint(space, I64)

    def constant(self, name: str, data: bytes) -> Value:
        """The address of some bytes, which the module holds once."""
        if name not in self.module.globals:
            variable = ir.GlobalVariable(self.module, ir.ArrayType(I8, len(data)), name)
            variable.initializer = ir.Constant(variable.value_type, bytearray(data))
            variable.align = CACHE_LINE
            variable.global_constant = True
            variable.linkage = "internal"
        return self.ptrtoint(self.module.globals[name], I64)

    def pick(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        """Lanes of a and b laid end to end."""
        return self.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))

    def join(self, parts: Sequence[Value]) -> Value:
        """One vector of several that are alike. Their number is a power of two."""
        while len(parts) > 1:
            parts = [self.pick(a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def look_up(self, table: Value, indexes: Value) -> Value:
        """table[index] in each lane, for a table of 16 bytes."""
        parts = []
        for first in range(0, indexes.type.count, table.type.count):
            # LLVM knows this pattern, and makes one shuffle of it where the CPU has one.
            found = ir.Constant(table.type, ir.Undefined)
            for lane in range(table.type.count):
                index = self.zext(self.extract_element(indexes, I32(first + lane)), I64)
                found = self.insert_element(found, self.extract_element(table, index), I32(lane))
            parts.append(found)
        return self.join(parts)

    def look_up_nibbles(self, table: Value, indexes: Value) -> Value:
        """The same by the low four bits of each byte, whatever the others are."""
        return self.look_up(table, self.and_(indexes, like(indexes, 15)))

    def gather(self, table: Value, indexes: Value) -> Value:
        """table[index] in each int32 lane, for the address of a table of int32."""
        lanes = indexes.type.count
        offsets = self.zext(self.shl(indexes, like(indexes, 2)), ir.VectorType(I64, lanes))
        pointers = self.inttoptr(self.add(self.splat(table, lanes), offsets), ir.VectorType(I32.as_pointer(), lanes))
        name = f"masked.gather.v{lanes}i32.v{lanes}p0"
        return self.intrinsic(name, indexes.type, pointers, I32(4), _every_lane(lanes), like(indexes, 0))

    def splat(self, value: Value, lanes: int) -> Value:
        one = self.insert_element(ir.Constant(ir.VectorType(value.type, 1), ir.Undefined), value, I32(0))
        return self.pick(one, one, [0] * lanes)

    def view(self, vector: Value, element: ir.Type) -> Value:
        bits = vector.type.count * _width(vector.type.element)
        return self.bitcast(vector, ir.VectorType(element, bits // _width(element)))

    def widen_float16(self, bits: Value) -> Value:
        """int32 lanes of float16 bits to float32, on a CPU with or without F16C. What is not finite becomes NaN."""
        floats = ir.VectorType(F32, bits.type.count)
        size = self.and_(bits, like(bits, 0x7FFF))
        normal = self.view(self.add(self.shl(size, like(size, 13)), like(size, (127 - 15) << 23)), F32)
        subnormal = self.fmul(self.sitofp(size, floats), like(normal, 2.0**-24))
        value = self.select(self.icmp_signed("<", size, like(size, 0x0400)), subnormal, normal)
        value = self.select(self.icmp_signed("<", size, like(size, 0x7C00)), value, like(value, float("nan")))
        sign = self.shl(self.xor(bits, size), like(bits, 16))
        return self.view(self.or_(self.view(value, I32), sign), F32)

    def widen_finite_float16(self, bits: Value) -> list[Value]:
        """int16 lanes of float16 bits to float32, in vectors of 16."""
        parts = (self.pick(bits, bits, range(first, first + 16)) for first in range(0, bits.type.count, 16))
        return [self.widen_float16(self.zext(part, ir.VectorType(I32, 16))) for part in parts]

    def widen_bfloat16(self, bits: Value) -> Value:
        """int16 lanes of BF16 bits to float32."""
        words = self.zext(bits, ir.VectorType(I32, bits.type.count))
        return self.view(self.shl(words, like(words, 16)), F32)

    def largest_magnitude(self, floats: Value) -> Value:
        """NaN if any lane is: as integers, magnitudes keep their order and NaN is the largest."""
        bits = self.view(floats, I32)
        sizes = self.and_(bits, like(bits, 0x7FFFFFFF))
        return self.bitcast(self.intrinsic(f"vector.reduce.umax.v{sizes.type.count}i32", I32, sizes), F32)

    @contextmanager
    def repeat(self, count: Number) -> Iterator[Value]:
        """What the `with` block emits runs `count` times. Yields the loop's index."""
        before = self.block
        test, body, after = (self.append_basic_block(name) for name in ("test", "body", "after"))
        self.branch(test)
        self.position_at_end(test)
        index = self.phi(I64)
        index.add_incoming(I64(0), before)
        self.cbranch(self.icmp_signed("<", index, I64(count) if isinstance(count, int) else count), body, after)
        self.position_at_end(body)
        yield index
        index.add_incoming(self.add(index, I64(1), flags=["nsw"]), self.block)
        self.branch(test)
        self.position_at_end(after)


class X86Emitter(Emitter):
    """For the tiers from AVX2 on, whose speed must not depend on a pattern that LLVM may miss."""

    _BYTE_SHUFFLES: ClassVar = {16: "x86.ssse3.pshuf.b.128", 32: "x86.avx2.pshuf.b", 64: "x86.avx512.pshuf.b.512"}

    def look_up(self, table: Value, indexes: Value) -> Value:
        lanes = indexes.type.count
        tables = self.pick(table, table, [lane % table.type.count for lane in range(lanes)])
        return self.intrinsic(self._BYTE_SHUFFLES[lanes], indexes.type, tables, indexes)

    def gather(self, table: Value, indexes: Value) -> Value:
        operands = like(indexes, 0), self.inttoptr(table, I8.as_pointer()), indexes
        if indexes.type.count == 8:
            return self.intrinsic("x86.avx2.gather.d.d.256", indexes.type, *operands, like(indexes, -1), I8(4))
        return self.intrinsic("x86.avx512.mask.gather.dpi.512", indexes.type, *operands, _every_lane(16), I32(4))

    def widen_finite_float16(self, bits: Value) -> list[Value]:
        """By way of the stack, since converting from memory takes less than half the vector instructions."""
        stored = self.stack(2 * bits.type.count)
        self.write(stored, bits)
        self.fence("seq_cst", "singlethread")  # no instruction: it only keeps LLVM from undoing that
        halves = (self.read(self.at(stored, first, 2), _HALVES) for first in range(0, bits.type.count, 16))
        return [self.fpext(each, ir.VectorType(F32, 16)) for each in halves]

    def look_up_shorts(self, table: Value, indexes: Value) -> Value:
        """The same for 32 int16, by the low five bits of each index. Needs AVX-512."""
        return self.intrinsic("x86.avx512.permvar.hi.512", table.type, table, indexes)


class VbmiEmitter(X86Emitter):
    """For AVX-512 from Ice Lake and Zen 4 on, which can permute all 64 bytes of a vector."""

    def look_up_nibbles(self, table: Value, indexes: Value) -> Value:
        tables = self.pick(table, table, [lane % table.type.count for lane in range(64)])
        return self.intrinsic("x86.avx512.permvar.qi.512", indexes.type, tables, indexes)

    def look_up_bytes(self, table: bytes, indexes: Value) -> Value:
        """For a table of 256, or for one of 128 by the low seven bits of each index."""
        if len(table) > 128:
            low, high = (self.look_up_bytes(half, indexes) for half in (table[:128], table[128:]))
            return self.select(self.icmp_signed("<", indexes, like(indexes, 0)), high, low)
        first, second = (ir.Constant(indexes.type, list(half)) for half in (table[:64], table[64:]))
        return self.intrinsic("x86.avx512.vpermi2var.qi.512", indexes.type, first, indexes, second)

    def cut_bytes(self, words: Value, starts: Sequence[int]) -> Value:
        """Four bytes from each int32 lane, which begin at these bits."""
        controls = ir.Constant(ir.VectorType(I8, 64), [word + start for word in (0, 32) for start in starts] * 8)
        return self.intrinsic("x86.avx512.pmultishift.qb.512", controls.type, controls, self.view(words, I8))


def like(vector: Value, number: float) -> Value:
    """A constant of the vector's type."""
    return ir.Constant(vector.type, [number] * vector.type.count)


def _every_lane(lanes: int) -> Value:
    return ir.Constant(ir.VectorType(ir.IntType(1), lanes), [1] * lanes)


def _width(element: ir.Type) -> int:
    return 32 if element == F32 else element.width
