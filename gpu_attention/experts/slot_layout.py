"""Device code that finds a matrix's codes and scales in a slot, as `ExpertSlots` lays them out."""

import triton
import triton.language as tl

GATE, DOWN = tl.constexpr(0), tl.constexpr(2)  # up lies between them

# Tensor-core kernels pad every width to a multiple of this, so that no tile straddles two slices.
PADDING = tl.constexpr(256)


def padded(width: int) -> int:
    return -(-width // PADDING.value) * PADDING.value


@triton.jit
def find_slice(position: tl.tensor, WIDTHS: tl.constexpr, MULTIPLE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For slices end to end, each padded to a MULTIPLE: the channels before this one, its width, the place in it."""
    before, width, rest = position * 0, position * 0 + WIDTHS[0], position
    for index in tl.static_range(1, len(WIDTHS)):
        room = (width + MULTIPLE - 1) // MULTIPLE * MULTIPLE
        beyond = rest >= room
        before, rest = tl.where(beyond, before + width, before), tl.where(beyond, rest - room, rest)
        width = tl.where(beyond, WIDTHS[index], width)
    return before, width, rest


@triton.jit
def find_matrix(
    slot: tl.tensor, before: tl.tensor, width: tl.tensor, D: tl.constexpr, MATRIX: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A slice's matrix: its codes as words, four to a block of 32 values, and its scales, one to a block."""
    blocks = width * (D // 32)
    start = slot + before * (D // 32 * 3 * 17)
    return (start + MATRIX * 16 * blocks).to(tl.pointer_type(tl.uint32)), start + (3 * 16 + MATRIX) * blocks
