"""IQ2_XXS, IQ2_XS and IQ2_S: grids of 256, 512 and 1,024 groups. Each type's last plane is a float16."""

from functools import cached_property

import numpy as np

from cpu_experts.formats.compound import EACH_BYTE, Block, CompoundFormat, Index, Words
from cpu_experts.formats.grid import GridFormat, eight_signs, grid_levels, seven_signs, with_signs

_LEVELS = (8, 25, 43)
_UNIT = 1 / 8
_LEVEL_BITS = EACH_BYTE * 0x33
_SIGN_BITS = EACH_BYTE * 0xCC


class Iq2Xxs(CompoundFormat):
    """Two words for each sub-block: four indexes; four times seven signs, and a scale.

    Its grid is small enough for vector registers, so a sub-block's four groups are looked up at once, a byte each. A
    code is two bits of level, the sign, and a bit that does not count.
    """

    name = "IQ2_XXS"
    planes = (64, 2)
    gguf_starts = (2, 0)
    values = (*_LEVELS, 0, *(-level for level in _LEVELS), 0) * 2
    unit = _UNIT
    order = tuple(8 * group + weight for weight in range(8) for group in range(4))

    @cached_property
    def _tables(self) -> np.ndarray:
        """An entry's levels in two bytes: those of weights 0, 1, 4 and 5, and those of 2, 3, 6 and 7."""
        levels = grid_levels(self.name)[:, [[0, 1, 4, 5], [2, 3, 6, 7]]]
        return (levels << np.arange(0, 8, 2)).sum(2).T.astype(np.uint8)

    def codes(self, block: Block, sub_block: Index) -> list[Words]:
        levels = block.gather_bytes(self._tables, block.word(0, 2 * sub_block))
        signs = block.even_bytes(block.word(0, 2 * sub_block + 1))
        moved = [signs << 2, signs << 1, signs, signs >> 1]
        # Each byte gets the codes of its group's weights i and i + 4.
        pairs = [levels[i // 2] >> i % 2 * 2 & _LEVEL_BITS | moved[i] & _SIGN_BITS for i in range(4)]
        return pairs + [each >> 4 for each in pairs]

    def scale(self, block: Block, span: Index) -> Words:
        return block.bits(0, 64 * span + 60, 4) * 2 + 1


class Iq2(GridFormat):
    values = with_signs(*_LEVELS)
    unit = _UNIT
    scale_span = 16


class Iq2Xs(Iq2):
    """Planes: an index of nine bits and seven signs for each group; the scales."""

    name = "IQ2_XS"
    planes = (64, 8, 2)
    gguf_starts = (2, 66, 0)

    def nibbles(self, block: Block, group: Index) -> Words:
        return block.gather(self.grid, block.bits(0, 16 * group, 9)) | seven_signs(block.bits(0, 16 * group + 9, 7))

    def scale(self, block: Block, span: Index) -> Words:
        return block.bits(1, 4 * span, 4) * 2 + 1


class Iq2S(Iq2):
    """Planes: the indexes' low bytes; the signs; the indexes' top two bits; the scales."""

    name = "IQ2_S"
    planes = (32, 32, 8, 8, 2)
    gguf_starts = (2, 34, 66, 74, 0)

    def nibbles(self, block: Block, group: Index) -> Words:
        index = block.bits(0, 8 * group, 8) | block.bits(2, 2 * group, 2) << 8
        return block.gather(self.grid, index) | eight_signs(block.bits(1, 8 * group, 8))

    def scale(self, block: Block, span: Index) -> Words:
        return block.bits(3, 4 * span, 4) * 2 + 1


IQ2_XXS = Iq2Xxs()
IQ2_XS = Iq2Xs()
IQ2_S = Iq2S()
