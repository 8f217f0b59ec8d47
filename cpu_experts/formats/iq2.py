"""IQ2_XXS, IQ2_XS and IQ2_S: grids of 256, 512 and 1,024 groups. Each type's last plane is a float16."""

from cpu_experts.formats.compound import Block, Index, Words
from cpu_experts.formats.grid import GridFormat, eight_signs, seven_signs, with_signs


class Iq2(GridFormat):
    values = with_signs(8, 25, 43)
    unit = 1 / 8


class Iq2Xxs(Iq2):
    """Two words for each sub-block: four indexes; four times seven signs, and a scale."""

    name = "IQ2_XXS"
    planes = (64, 2)
    gguf_starts = (2, 0)

    def nibbles(self, block: Block, group: Index) -> Words:
        sub_block, i = divmod(group, 4)
        index = block.bits(0, 64 * sub_block + 8 * i, 8)
        return block.gather(self.grid, index) | seven_signs(block.bits(0, 64 * sub_block + 32 + 7 * i, 7))

    def scale(self, block: Block, span: Index) -> Words:
        return block.bits(0, 64 * span + 60, 4) * 2 + 1


class Iq2Xs(Iq2):
    """Planes: an index of nine bits and seven signs for each group; the scales."""

    name = "IQ2_XS"
    planes = (64, 8, 2)
    gguf_starts = (2, 66, 0)
    scale_span = 16

    def nibbles(self, block: Block, group: Index) -> Words:
        return block.gather(self.grid, block.bits(0, 16 * group, 9)) | seven_signs(block.bits(0, 16 * group + 9, 7))

    def scale(self, block: Block, span: Index) -> Words:
        return block.bits(1, 4 * span, 4) * 2 + 1


class Iq2S(Iq2):
    """Planes: the indexes' low bytes; the signs; the indexes' top two bits; the scales."""

    name = "IQ2_S"
    planes = (32, 32, 8, 8, 2)
    gguf_starts = (2, 34, 66, 74, 0)
    scale_span = 16

    def nibbles(self, block: Block, group: Index) -> Words:
        index = block.bits(0, 8 * group, 8) | block.bits(2, 2 * group, 2) << 8
        return block.gather(self.grid, index) | eight_signs(block.bits(1, 8 * group, 8))

    def scale(self, block: Block, span: Index) -> Words:
        return block.bits(3, 4 * span, 4) * 2 + 1


IQ2_XXS = Iq2Xxs()
IQ2_XS = Iq2Xs()
IQ2_S = Iq2S()
