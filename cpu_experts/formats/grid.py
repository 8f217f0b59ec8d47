"""What the IQ1, IQ2 and IQ3 types share: a *group* of eight weights is looked up in a grid, and then given signs."""

from abc import abstractmethod
from functools import cached_property

import numpy as np

from cpu_experts.formats.compound import Block, CompoundFormat, Index, Words

SIGN_BITS = 0x88888888  # of a word of nibbles

_EACH_NIBBLE = 0x11111111
_LAST_SIGN = 1 << 31
_TO_SIGN_BITS = 0x00204081 << 3  # seven bits times this has bit i at the top of weight i's nibble


class GridFormat(CompoundFormat):
    """A code is a nibble: three bits that choose one of the grid's few levels, and a sign bit.

    So a group's codes fit one word, which one look-up finds. Byte j has weight j in its low nibble and j + 4 in its
    high one.
    """

    @abstractmethod
    def nibbles(self, block: Block, group: Index) -> Words:
        """Groups are counted through the block."""

    def codes(self, block: Block, sub_block: Index) -> list[Words]:
        groups = [self.nibbles(block, 4 * sub_block + i) for i in range(4)]
        return [nibbles >> shift for nibbles in groups for shift in (0, 4)]

    @cached_property
    def grid(self) -> np.ndarray:
        """A word of nibbles for each entry. Entries of four weights fill only the low nibbles."""
        levels = grid_levels(self.name)
        shifts = np.array([0, 8, 16, 24, 4, 12, 20, 28], np.uint32)[: levels.shape[1]]
        return np.bitwise_or.reduce(levels << shifts, axis=1)


def grid_levels(name: str) -> np.ndarray:
    """uint32 [entries, weights]: which of its type's few levels each weight has."""
    from gguf import quants

    stored = getattr(quants, name)
    stored.init_grid()
    return np.searchsorted(stored.grid_map, stored.grid.reshape(stored.grid_shape)).astype(np.uint32)


def with_signs(*levels: int) -> tuple[int, ...]:
    """The value of each nibble, if its sign bit negates the level."""
    padded = levels + (0,) * (8 - len(levels))
    return padded + tuple(-level for level in padded)


def eight_signs(bits: Words) -> Words:
    """A byte's bits, as the sign bits of a group's nibbles."""
    return (bits & 127) * _TO_SIGN_BITS & SIGN_BITS | bits << 24 & _LAST_SIGN


def seven_signs(bits: Words) -> Words:
    """The same where the eighth is not stored, because an even number of the weights are negative."""
    signs = bits * _TO_SIGN_BITS & SIGN_BITS
    return signs | signs * _EACH_NIBBLE & _LAST_SIGN  # the product adds up all seven there
