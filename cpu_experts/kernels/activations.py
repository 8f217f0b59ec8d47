"""Activations in the form that the products read, and the SwiGLU between an expert's two products.

A packed block stands for 32 values: a float32 scale, an int32 bias, then the values. The portable tier keeps them
as float32. The others round them to int8 and order each eight as 0 2 4 6 1 3 5 7, because four bytes of weights
hold the even ones in their low nibbles. A value that is not finite makes the scale NaN, which no clamp can hide.
"""

import math

from llvmlite import ir

from cpu_experts.compiling.simd import CACHE_LINE, F32, I8, I32, Emitter, Value, like
from cpu_experts.layout import BLOCK
from cpu_experts.tiers import Tier

SCALE, BIAS, VALUES = 0, 4, 8  # offsets in a packed block
# Weights are doubled to make them whole. x86's byte products want one side unsigned, so the integer tiers add this
# to each doubled weight, and the bias takes it away again.
WEIGHT_OFFSET = 12
ORDER = [start + i for start in range(0, BLOCK, 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]

_FLOATS = ir.VectorType(F32, BLOCK)
_ROUNDER = 1.5 * 2**23  # adding it leaves a small float's nearest integer in the low bits


def block_bytes(tier: Tier) -> int:
    return VALUES + BLOCK * (4 if tier is Tier.PORTABLE else 1)


def row_bytes(tier: Tier, length: int) -> int:
    """An odd number of cache lines, so that the same block of many rows does not crowd one cache set."""
    return (math.ceil(length // BLOCK * block_bytes(tier) / CACHE_LINE) | 1) * CACHE_LINE


def define_pack(module: ir.Module, tier: Tier, length: int) -> None:
    """pack(floats, packed): one row."""
    e = Emitter.define(module, "pack", 2)
    floats, packed = e.function.args
    with e.repeat(length // BLOCK) as block:
        _pack_block(e, tier, e.read(e.at(floats, block, 4 * BLOCK), _FLOATS), e.at(packed, block, block_bytes(tier)))
    e.ret_void()


def define_activate(module: ir.Module, tier: Tier, width: int, limit: float) -> None:
    """activate(gates, ups, weights, packed, count): float32 [count, 32] twice, to one block of `count` packed rows."""
    e = Emitter.define(module, "activate", 5)
    gates, ups, weights, packed, count = e.function.args
    with e.repeat(count) as row:
        gate = _clamp(e, e.read(e.at(gates, row, 4 * BLOCK), _FLOATS), -math.inf, limit)
        up = _clamp(e, e.read(e.at(ups, row, 4 * BLOCK), _FLOATS), -limit, limit)
        silu = e.fdiv(gate, e.fadd(like(gate, 1.0), exp(e, e.fneg(gate))))
        weight = e.splat(e.read(e.at(weights, row, 4), F32), BLOCK)
        _pack_block(e, tier, e.fmul(e.fmul(silu, up), weight), e.at(packed, row, row_bytes(tier, width)))
    e.ret_void()


def _pack_block(e: Emitter, tier: Tier, values: Value, packed: Value) -> None:
    # As integers, magnitudes keep their order and NaN is the largest.
    bits = e.view(values, I32)
    top = e.bitcast(e.intrinsic(f"vector.reduce.umax.v{BLOCK}i32", I32, e.and_(bits, like(bits, 0x7FFFFFFF))), F32)
    zero_or_nan = e.fsub(top, top)
    if tier is Tier.PORTABLE:
        e.write(e.at(packed, SCALE), e.fadd(F32(0.5), zero_or_nan))
        e.write(e.at(packed, VALUES), values)
        return
    e.write(e.at(packed, SCALE), e.fadd(e.fmul(top, F32(0.5 / 127)), zero_or_nan))
    inverse = e.fdiv(F32(127), e.intrinsic("maxnum.f32", F32, top, F32(1e-36)))
    rounded = e.view(e.multiply_add(values, e.splat(inverse, BLOCK), like(values, _ROUNDER)), I32)
    codes = e.trunc(rounded, ir.VectorType(I8, BLOCK))
    total = e.intrinsic(f"vector.reduce.add.v{BLOCK}i32", I32, e.sext(codes, rounded.type))
    e.write(e.at(packed, BIAS), e.mul(total, I32(-WEIGHT_OFFSET)))
    e.write(e.at(packed, VALUES), e.pick(codes, codes, ORDER))


def _clamp(e: Emitter, values: Value, low: float, high: float) -> Value:
    """NaN stays NaN."""
    for beyond, bound in (("<", like(values, low)), (">", like(values, high))):
        values = e.select(e.fcmp_ordered(beyond, values, bound), bound, values)
    return values


def exp(e: Emitter, x: Value) -> Value:
    """exp(r) × 2ⁿ with |r| ≤ ln(2) / 2, where a short series is as good as float32. Infinite above about 88."""
    x = _clamp(e, x, -87.0, 89.0)
    rounded = e.multiply_add(x, like(x, 1 / math.log(2)), like(x, _ROUNDER))
    n = e.fsub(rounded, like(x, _ROUNDER))
    coarse = 355 / 512  # near ln(2), and so short that its product with n is exact
    r = e.multiply_add(n, like(x, coarse - math.log(2)), e.multiply_add(n, like(x, -coarse), x))
    series = like(x, 1 / math.factorial(7))
    for power in reversed(range(7)):
        series = e.multiply_add(series, r, like(x, 1 / math.factorial(power)))
    bits = e.view(rounded, I32)
    return e.fmul(series, e.view(e.shl(e.add(bits, like(bits, 127)), like(bits, 23)), F32))
