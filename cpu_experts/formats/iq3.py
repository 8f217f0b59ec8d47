"""IQ3_XXS and IQ3_S: grids of 256 and 512 half groups. Each type's last plane is a float16."""

from cpu_experts.formats.compound import Block, Index, Words
from cpu_experts.formats.grid import GridFormat, eight_signs, seven_signs, with_signs


class Iq3Xxs(GridFormat):
    """Planes: the indexes; for each sub-block a word of four times seven signs, and a scale."""

    name = "IQ3_XXS"
    planes = (64, 32, 2)
    gguf_starts = (2, 66, 0)
    values = with_signs(4, 12, 20, 28, 36, 44, 52, 62)
    unit = 1 / 4

    def nibbles(self, block: Block, group: Index) -> Words:
        low, high = (block.gather(self.grid, block.bits(0, 8 * half, 8)) for half in (2 * group, 2 * group + 1))
        return low | high << 4 | seven_signs(block.bits(1, group // 4 * 32 + group % 4 * 7, 7))

    def scale(self, block: Block, span: Index) -> Words:
        return block.bits(1, 32 * span + 28, 4) * 2 + 1


class Iq3S(GridFormat):
    """Planes: the indexes' low bytes; their ninth bits; the signs; the scales."""

    name = "IQ3_S"
    planes = (64, 8, 32, 4, 2)
    gguf_starts = (2, 66, 74, 106, 0)
    values = with_signs(*range(1, 16, 2))

    def nibbles(self, block: Block, group: Index) -> Words:
        indexes = (block.bits(0, 8 * half, 8) | block.bits(1, half, 1) << 8 for half in (2 * group, 2 * group + 1))
        low, high = (block.gather(self.grid, index) for index in indexes)
        return low | high << 4 | eight_signs(block.bits(2, 8 * group, 8))

    def scale(self, block: Block, span: Index) -> Words:
        return block.bits(3, 4 * span, 4) * 2 + 1


IQ3_XXS = Iq3Xxs()
IQ3_S = Iq3S()
