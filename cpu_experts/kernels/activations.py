"""Activations in the form that the products read, and the SwiGLU between an expert's two products.

A packed block stands for the 32 values that meet one sub-block of weights: a float32 scale, an int32 bias, then the
values, in the order in which the weights' format unpacks. The portable tier keeps them as float32, and the others
round them to int8. A value that is not finite makes the scale NaN, which no clamp can hide.

For a format with minimums or with two scales to a sub-block, the bias gives way to the sum of the values that meet
each scale: one int32, or two int16.
"""

import math
from typing import NamedTuple

from llvmlite import ir

from cpu_experts.activation import Activation
from cpu_experts.compiling.simd import CACHE_LINE, F32, I8, I16, I32, Emitter, Value, like
from cpu_experts.formats.format import SUB_BLOCK, WeightFormat
from cpu_experts.tiers import Tier

SCALE, BIAS, VALUES = 0, 4, 8  # offsets in a packed block

_FLOATS = ir.VectorType(F32, SUB_BLOCK)
_FLOAT_BYTES = 4 * SUB_BLOCK
_ROUNDER = 1.5 * 2**23  # adding it leaves a small float's nearest integer in the low bits


class Packing(NamedTuple):
    """Who will read the packed blocks."""

    tier: Tier
    format: WeightFormat
    offset: int  # that the tier adds to each of the format's integers. The bias takes it away again

    @property
    def has_sums(self) -> bool:
        """In place of the bias."""
        return self.format.has_minimums or self.format.scale_span < SUB_BLOCK


def block_bytes(tier: Tier) -> int:
    return VALUES + (_FLOAT_BYTES if tier is Tier.PORTABLE else SUB_BLOCK)


def row_bytes(tier: Tier, length: int) -> int:
    """An odd number of cache lines, so that the same block of many rows does not crowd one cache set."""
    return (math.ceil(length // SUB_BLOCK * block_bytes(tier) / CACHE_LINE) | 1) * CACHE_LINE


def define_pack(module: ir.Module, packing: Packing, length: int) -> None:
    """pack(floats, packed): one row."""
    e = Emitter.define(module, "pack", 2)
    floats, packed = e.function.args
    with e.repeat(length // SUB_BLOCK) as block:
        values = e.read(e.at(floats, block, _FLOAT_BYTES), _FLOATS)
        _pack_block(e, packing, values, e.at(packed, block, block_bytes(packing.tier)))
    e.ret_void()


def define_activate(module: ir.Module, packing: Packing, width: int, activation: Activation) -> None:
    """activate(gates, ups, weights, packed, count): float32 [count, 32] twice, to one block of `count` packed rows."""
    e = Emitter.define(module, "activate", 5)
    gates, ups, weights, packed, count = e.function.args
    limit, alpha, up_offset = activation
    with e.repeat(count) as row:
        gate = _clamp(e, e.read(e.at(gates, row, _FLOAT_BYTES), _FLOATS), -math.inf, limit)
        up = _clamp(e, e.read(e.at(ups, row, _FLOAT_BYTES), _FLOATS), -limit, limit)
        if up_offset != 0:
            up = e.fadd(up, like(up, float(up_offset)))
        exponent = e.fneg(gate) if alpha == 1 else e.fmul(gate, like(gate, -float(alpha)))
        silu = e.fdiv(gate, e.fadd(like(gate, 1.0), exp(e, exponent)))
        weight = e.splat(e.read(e.at(weights, row, 4), F32), SUB_BLOCK)
        _pack_block(e, packing, e.fmul(e.fmul(silu, up), weight), e.at(packed, row, row_bytes(packing.tier, width)))
    e.ret_void()


def _pack_block(e: Emitter, packing: Packing, values: Value, packed: Value) -> None:
    top = e.largest_magnitude(values)
    zero_or_nan = e.fsub(top, top)
    if packing.tier is Tier.PORTABLE:
        e.write(e.at(packed, SCALE), e.fadd(F32(packing.format.unit), zero_or_nan))
        e.write(e.at(packed, VALUES), e.pick(values, values, packing.format.order))
        return
    e.write(e.at(packed, SCALE), e.fadd(e.fmul(top, F32(packing.format.unit / 127)), zero_or_nan))
    inverse = e.fdiv(F32(127), e.intrinsic("maxnum.f32", F32, top, F32(1e-36)))
    rounded = e.view(e.multiply_add(values, e.splat(inverse, SUB_BLOCK), like(values, _ROUNDER)), I32)
    codes = e.trunc(rounded, ir.VectorType(I8, SUB_BLOCK))
    if not packing.has_sums:
        total = _sum_bytes(e, codes, I32)
        e.write(e.at(packed, BIAS), e.mul(total, I32(-packing.offset)))
    else:
        span = packing.format.scale_span
        kind = I32 if span == SUB_BLOCK else I16
        for i in range(SUB_BLOCK // span):
            part = e.pick(codes, codes, packing.format.order[i * span : (i + 1) * span])
            e.write(e.at(packed, BIAS + 2 * i), _sum_bytes(e, part, kind))
    e.write(e.at(packed, VALUES), e.pick(codes, codes, packing.format.order))


def _sum_bytes(e: Emitter, codes: Value, kind: ir.Type) -> Value:
    count = codes.type.count
    return e.intrinsic(f"vector.reduce.add.v{count}{kind}", kind, e.sext(codes, ir.VectorType(kind, count)))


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
