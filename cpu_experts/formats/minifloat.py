"""Formats whose codes and scales are floats of a byte or less, as quantised safetensors checkpoints hold them."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
from llvmlite import ir

from cpu_experts.compiling.simd import F32, I8, I16, I64, Emitter, Value, like
from cpu_experts.formats.format import WeightFormat

WIDENED = 16  # weights in each vector that `widen` gives

_E4M3_SIZES = [code / 512 if code < 8 else (1 + code % 8 / 8) * 2.0 ** (code // 8 - 7) for code in range(127)]
E4M3 = np.array([sign * size for sign in (1, -1) for size in (*_E4M3_SIZES, np.nan)], np.float32)  # of each byte
E8M0 = np.array([*np.exp2(np.arange(255.0) - 127), np.nan], np.float32)

# An E4M3's fields, moved to their places in a float16, give its value divided by this. That holds for subnormals too.
E4M3_IN_FLOAT16 = 256.0


class MinifloatFormat(WeightFormat):
    """The kernels take its weights along a row, as they are stored. They would read a NaN code as 480."""

    @abstractmethod
    def widen(self, e: Emitter, codes: Value, count: int) -> Iterator[Value]:
        """From the address of some whole sub-blocks' codes: their values over `unit`, in `order`, as float32."""

    @abstractmethod
    def scale(self, e: Emitter, planes: list[Value], span: int) -> Value:
        """One float32. `planes` point at a block, and spans are counted from there."""


def e4m3_as_float16(e: Emitter, shorts: Value) -> Value:
    """From the high byte of each int16 lane, the bits of a float16 that is E4M3_IN_FLOAT16 times smaller."""
    return e.and_(e.ashr(shorts, like(shorts, 1)), like(shorts, 0xBF80 - 2**16))


def widen_e4m3(e: Emitter, codes: Value) -> Value:
    """A vector of 16 bytes to float32 that are E4M3_IN_FLOAT16 times smaller."""
    shorts = e.zext(codes, ir.VectorType(I16, WIDENED))
    return e.widen_finite_float16(e4m3_as_float16(e, e.shl(shorts, like(shorts, 8))))[0]


def look_up_scale(e: Emitter, name: str, table: np.ndarray, address: Value) -> Value:
    """The float32 that the byte at an address stands for. This takes loads only, and no vector arithmetic."""
    return e.read(e.at(e.constant(name, table.tobytes()), e.zext(e.read(address, I8), I64), 4), F32)
