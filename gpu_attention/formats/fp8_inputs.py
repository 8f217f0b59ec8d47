"""Inputs rounded to FP8 (E4M3), for the tensor cores that multiply it twice as fast as bfloat16.

A token has one scale, a power of two. Every value down to 2^-13 of the token's largest then keeps all of E4M3's
digits, so it is rounded just as with a scale for each 128 channels, and a product's loop needs no scales of its inputs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.card import capability, is_hopper
from gpu_attention.formats.numbers import pack_fp8, unpack_fp8
from gpu_attention.formats.unpacking import expand_scales
from gpu_attention.sizes import cdiv, next_power_of_2

FP8_STEP = tl.constexpr(128)  # channels. Hopper sums FP8 products in about 14 bits, so longer sums are made in float32
_FIRST_CARD = 89


def has_fp8_cores(device: torch.device) -> bool:
    return device.type != "cpu" and capability() >= _FIRST_CARD


def may_round(x: Tensor) -> bool:
    """The reference precision never does."""
    return x.dtype == torch.bfloat16 and has_fp8_cores(x.device)


def rounded_to_fp8(x: Tensor) -> Tensor:
    """In float32, for the twins."""
    return unpack_fp8(*pack_fp8(x, x.shape[-1]))


def rounding_warps(width: int) -> int:
    """For `round_token`, so that a thread holds about 32 values."""
    return min(next_power_of_2(cdiv(width, 1024)), 16)


@triton.jit
def round_token(source: tl.tensor, D: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The codes of D values, with zeros up to a power of two, and their scale. As `pack_fp8` makes them."""
    columns = tl.arange(0, triton.next_power_of_2(D))
    values = tl.load(source + columns, columns < D, 0.0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(values)), 1e-4)
    exponent = (tl.div_rn(largest, 448.0).to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
    # Infinity gets an infinite scale, and a NaN stays one as a code. So both reach the product.
    return (values * expand_scales(tl.maximum(254 - exponent, 0))).to(tl.float8e4nv), expand_scales(exponent)


@triton.jit
def load_codes(first: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A step of some rows of a matrix, from the address at which it begins in the first row.

    A thread's rows lie multiples of 32 apart. Added last, those become constants, and take no registers.
    """
    near = first + ((rows % 32)[:, None] * WIDTH + tl.arange(0, FP8_STEP)[None, :])
    return tl.load(near + (rows // 32 * 32)[:, None] * WIDTH)


@triton.jit
def add_fp8_product(sums: tl.tensor, weights: tl.tensor, scales: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """Of weights [rows, FP8_STEP], their scales [rows, 1] and inputs [tokens, FP8_STEP].

    Using the product at once also does what `await_product` does.
    """
    return sums + tl.dot(weights, inputs.T) * scales


@triton.jit
def finish_half() -> None:
    """Between the two products of a step. Hopper's assembler would start the second early, and spill registers for it.

    It moves nothing across this instruction, which only counts an event for profilers.
    """
    if is_hopper():
        tl.inline_asm_elementwise("pmevent 0;", "=r", [], tl.int32, is_pure=False, pack=1)
