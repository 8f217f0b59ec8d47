"""Inputs rounded to FP8 (E4M3), for the tensor cores that multiply it twice as fast as bfloat16.

A token has one scale, a power of two. Every value down to 2^-13 of the token's largest then keeps all of E4M3's
digits, so it is rounded just as with a scale for each 128 channels, and a product's loop needs no scales of its inputs.
"""

import torch
import triton.language as tl
from torch import Tensor

from gpu_attention.card import capability
from gpu_attention.formats.numbers import pack_fp8, unpack_fp8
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
    """For `round_tokens`, so that a thread holds about 32 values."""
    return min(next_power_of_2(cdiv(width, 1024)), 16)
