"""Float matrices to Q8_0, for checkpoints whose experts are not quantized."""

import numpy as np
from llvmlite import ir

from cpu_experts.compiling.intrinsics import emitted
from cpu_experts.compiling.native import entry
from cpu_experts.compiling.simd import F32, I8, I16, I32, I64, Emitter, Value, like
from cpu_experts.formats import Q8_0, Quantized

_BLOCK = Q8_0.block
_FLOATS = ir.VectorType(F32, _BLOCK)
_UNDER_A_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))  # adding it, then truncating, rounds ties outwards
_SMALLEST_SCALE = float(np.finfo(np.float32).smallest_normal)  # that has an inverse. As float16 it is zero


def quantize_q8_0(weights: np.ndarray) -> Quantized:
    """float32, or BF16 bits as uint16, [rows, columns], to the bytes that llama.cpp would give. Releases the GIL."""
    if weights.dtype not in (np.float32, np.uint16) or weights.ndim != 2 or weights.shape[1] % _BLOCK:
        raise ValueError(f"Q8_0 needs float32 or BF16 rows in blocks of {_BLOCK}, not {weights.dtype} {weights.shape}")
    weights = np.ascontiguousarray(weights)
    codes = np.empty(weights.shape, np.uint8)
    scales = np.empty((len(weights), weights.shape[1] // _BLOCK), np.float32)
    _quantize(weights.ctypes.data, weights.itemsize, codes.ctypes.data, scales.ctypes.data, scales.size)
    largest = scales.max(initial=0)
    if not np.isfinite(largest):
        raise ValueError("the weights hold NaN or infinity")
    if largest > np.finfo(np.float16).max:
        raise ValueError(f"a weight of {float(largest) * 127:.3g} is too large for Q8_0, whose scales are float16")
    return Quantized(Q8_0, (codes, scales.astype(np.float16).view(np.uint8)))


def _emit_blocks(e: Emitter, weights: Value, itemsize: Value, codes: Value, scales: Value, blocks: Value) -> None:
    with e.if_else(e.icmp_signed("==", itemsize, I64(4))) as (float32, bfloat16):
        with float32, e.repeat(blocks) as block:
            values = e.read(e.at(weights, block, 4 * _BLOCK), _FLOATS)
            _emit_block(e, values, e.at(codes, block, _BLOCK), e.at(scales, block, 4))
        with bfloat16, e.repeat(blocks) as block:
            values = e.widen_bfloat16(e.read(e.at(weights, block, 2 * _BLOCK), ir.VectorType(I16, _BLOCK)))
            _emit_block(e, values, e.at(codes, block, _BLOCK), e.at(scales, block, 4))


def _emit_block(e: Emitter, values: Value, codes: Value, scale_address: Value) -> None:
    scale = e.fdiv(e.largest_magnitude(values), F32(127))
    e.write(scale_address, scale)
    inverse = e.fdiv(F32(1), e.intrinsic("maxnum.f32", F32, scale, F32(_SMALLEST_SCALE)))
    scaled = e.fmul(values, e.splat(inverse, _BLOCK))
    nudge = e.intrinsic(f"copysign.v{_BLOCK}f32", _FLOATS, like(scaled, _UNDER_A_HALF), scaled)
    rounded = e.fptosi(e.fadd(scaled, nudge), ir.VectorType(I32, _BLOCK))
    e.write(codes, e.trunc(rounded, ir.VectorType(I8, _BLOCK)))


_quantize_blocks = emitted(_emit_blocks)


@entry
def _quantize(weights: int, itemsize: int, codes: int, scales: int, blocks: int) -> None:
    """It takes addresses, so that one compiled version serves weights that are mapped, read-only or unaligned."""
    _quantize_blocks((weights, itemsize, codes, scales, blocks))
