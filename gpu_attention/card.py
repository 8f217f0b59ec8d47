"""What depends on the GPU's generation.

From Hopper on, a kernel can be set up while the one before it still runs, which saves most of the gap between them.
A launch with `launch_pdl=starts_early()` allows that, and its kernel must begin with `await_inputs()`.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gpu_attention.sizes import next_power_of_2

HOPPER = 90
LEAST_SIDE = 16  # of a matrix that tensor cores take


@cache
def capability() -> int:
    """As in sm_120. Without a GPU it is 0."""
    target = tl.target_info.current_target()
    return target.arch if target else 0


@cache
def multiprocessors(device: torch.device) -> int:
    """Triton's interpreter counts as a card with four."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def block_for(size: int) -> int:
    """The side of a `tl.dot`'s operand that holds so many rows or columns."""
    return max(next_power_of_2(size), LEAST_SIDE)


def starts_early() -> bool:
    return capability() >= HOPPER


@triton.jit
def await_inputs() -> None:
    """Wait until the previous kernel has ended and its writes can be seen, then let the next one be set up."""
    if tl.target_info.cuda_capability_geq(9, 0):
        gdc_wait()
        gdc_launch_dependents()


@triton.constexpr_function
def is_hopper() -> bool:
    return tl.target_info.cuda_capability_geq(9, 0) and not tl.target_info.cuda_capability_geq(10, 0)


@triton.jit
def await_product(sums: tl.tensor) -> tl.tensor:
    """For a `tl.dot` in a loop, whose left operand was computed in registers.

    Hopper's tensor cores read those registers later, and Triton lets the next round overwrite them first (its issue
    9433). A few products in a hundred are then slightly wrong. Any use of the sums makes Triton wait for the product.
    """
    if is_hopper():
        sums = tl.inline_asm_elementwise("", "=f,0", [sums], tl.float32, is_pure=True, pack=1)
    return sums
