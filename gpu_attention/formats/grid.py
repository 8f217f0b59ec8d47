"""What the IQ1, IQ2 and IQ3 types share: four or eight weights are looked up in a grid, and then given signs.

Eight weights' signs are bit 2 of a word's nibbles. Byte j has weight j in its low nibble and j + 4 in its high one.
"""

import numpy as np
import triton
import triton.language as tl

from gpu_attention.formats.fields import BITS_TO_BYTES
from gpu_attention.formats.unpacking import in_register, pick_bytes

GRID_OFFSET = 64
SIGN_BITS = tl.constexpr(0x44444444)

_LAST_SIGN = tl.constexpr(0x40000000)
# As assembly, because Triton would copy a plain load's results through shared memory to fetch them ahead.
_LOAD_WORD = tl.constexpr("ld.global.nc.u32 $0, [$1];")


def _entries(name: str) -> np.ndarray:
    from gguf import quants

    stored = getattr(quants, name)
    stored.init_grid()
    return stored.grid.reshape(stored.grid_shape)


def grid_of_nibbles(name: str) -> np.ndarray:
    """For entries of eight weights with three levels: a word with each one's level in its nibble."""
    entries = _entries(name)
    levels = np.searchsorted(np.unique(entries), entries).astype(np.uint8)
    return (levels[:, :4] | levels[:, 4:] << 4).view(np.uint32)[:, 0]


def grid_of_bytes(name: str) -> np.ndarray:
    """For entries of four weights: a word of their codes."""
    return (_entries(name) + GRID_OFFSET).astype(np.uint8).view(np.uint32)[:, 0]


@triton.jit
def look_up(grid: tl.tensor, index: tl.tensor) -> tl.tensor:
    addresses = (grid + index).to(tl.int64)
    return tl.inline_asm_elementwise(_LOAD_WORD, "=r,l", [addresses], tl.uint32, is_pure=True, pack=1)


@triton.jit
def eight_signs(bits: tl.tensor) -> tl.tensor:
    """From the low byte."""
    return (bits & 127) * (BITS_TO_BYTES << 2) & SIGN_BITS | bits << 23 & _LAST_SIGN


@triton.jit
def seven_signs(bits: tl.tensor) -> tl.tensor:
    """The same where the eighth is not stored, because an even number of the weights are negative."""
    signs = (bits & 127) * (BITS_TO_BYTES << 2) & SIGN_BITS
    return signs | signs * 0x11111111 & _LAST_SIGN  # the product adds up all seven there


@triton.jit
def level_codes(CODES: tl.constexpr, groups: tl.tensor) -> tl.tuple:
    """CODES has a word for the three levels with each sign, so a byte of each is spare."""
    return in_register(CODES[0], groups), tl.full(groups.shape, CODES[1], tl.uint32)


@triton.jit
def look_up_eight(grid: tl.tensor, index: tl.tensor, signs: tl.tensor, levels: tl.tuple) -> tl.tuple:
    """In a grid of nibbles, to two interleaved words. `levels` come from `level_codes`."""
    nibbles = look_up(grid, index) | signs
    return pick_bytes(levels[0], levels[1], nibbles), pick_bytes(levels[0], levels[1], nibbles >> 16)
