"""Device code that finds a matrix in a slot, as `ExpertSlots` lays them out.

WIDTHS are the slices' widths, and STARTS say at which byte of the slot a matrix begins in each slice.
"""

import triton
import triton.language as tl

from gpu_attention.formats.products import ROW_SCALE_BYTES

# Tensor-core kernels pad every width to a multiple of this, so that no tile straddles two slices.
PADDING = tl.constexpr(256)


def padded(width: int) -> int:
    return -(-width // PADDING.value) * PADDING.value


@triton.jit
def find_slice(
    position: tl.tensor, WIDTHS: tl.constexpr, STARTS: tl.constexpr, MULTIPLE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """For slices end to end, each padded to a MULTIPLE: the start and width of this position's, and its place there."""
    start = position * 0 + STARTS[0]
    width = position * 0 + WIDTHS[0]
    for index in tl.static_range(1, len(WIDTHS)):
        room = (width + MULTIPLE - 1) // MULTIPLE * MULTIPLE
        beyond = position >= room
        position = tl.where(beyond, position - room, position)
        start = tl.where(beyond, STARTS[index], start)
        width = tl.where(beyond, WIDTHS[index], width)
    return start, width, position


@triton.jit
def matrix_bytes(height: tl.tensor, length: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    size = 0
    for plane in tl.static_range(len(FORMAT.planes)):
        size += length // FORMAT.block * FORMAT.planes[plane]
    if FORMAT.has_row_scales:
        size += ROW_SCALE_BYTES
    return height * size
