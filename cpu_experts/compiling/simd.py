"""A thin layer over llvmlite for writing vector loops. Addresses are plain 64-bit integers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self, TypeAlias

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
CACHE_LINE = 64

Value: TypeAlias = ir.Value
Number: TypeAlias = Value | int


class Emitter(ir.IRBuilder):
    @classmethod
    def define(cls, module: ir.Module, name: str, arguments: int) -> Self:
        """Start a function of int64 arguments that returns nothing."""
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * arguments), name)
        return cls(function.append_basic_block())

    def intrinsic(self, name: str, result: ir.Type, *args: Value) -> Value:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.call(cgutils.get_or_insert_function(self.module, kind, f"llvm.{name}"), args)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.intrinsic(f"fmuladd.v{a.type.count}f32", a.type, a, b, c)

    def at(self, base: Value, index: Number, pitch: int = 1) -> Value:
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

    def pick(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        """Lanes of a and b laid end to end."""
        return self.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))

    def splat(self, value: Value, lanes: int) -> Value:
        one = self.insert_element(ir.Constant(ir.VectorType(value.type, 1), ir.Undefined), value, I32(0))
        return self.pick(one, one, [0] * lanes)

    def view(self, vector: Value, element: ir.Type) -> Value:
        bits = vector.type.count * _width(vector.type.element)
        return self.bitcast(vector, ir.VectorType(element, bits // _width(element)))

    @contextmanager
    def repeat(self, count: Number) -> Iterator[Value]:
        with cgutils.for_range(self, I64(count) if isinstance(count, int) else count) as loop:
            yield loop.index


def like(vector: Value, number: float) -> Value:
    """A constant of the vector's type."""
    return ir.Constant(vector.type, [number] * vector.type.count)


def _width(element: ir.Type) -> int:
    return 32 if element == F32 else element.width
