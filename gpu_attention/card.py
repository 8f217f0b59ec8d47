"""What depends on the GPU's generation.

From Hopper on, a kernel can be set up while the one before it still runs, which saves most of the gap between them.
A launch with `launch_pdl=starts_early()` allows that, and its kernel must begin with `await_inputs()`.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

HOPPER = 90


@cache
def capability() -> int:
    """As in sm_120. Without a GPU it is 0."""
    target = tl.target_info.current_target()
    return target.arch if target else 0


@cache
def multiprocessors(device: torch.device) -> int:
    """Triton's interpreter counts as a card with four."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def starts_early() -> bool:
    return capability() >= HOPPER


@triton.jit
def await_inputs() -> None:
    """Wait until the previous kernel has ended and its writes can be seen, then let the next one be set up."""
    if tl.target_info.cuda_capability_geq(9, 0):
        gdc_wait()
        gdc_launch_dependents()
