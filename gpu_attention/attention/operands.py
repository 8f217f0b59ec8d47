"""Steering how Triton prepares the operands of `tl.dot`."""

import triton
import triton.language as tl


@triton.jit
def computed_once(x: tl.tensor) -> tl.tensor:
    """x [rows, columns], unchanged.

    Triton moves elementwise work to the tensor cores' side of shared memory, where every warp and every product
    repeats it. It moves nothing past a reduction, not even one of a single value.
    """
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1], 1)), 2)
