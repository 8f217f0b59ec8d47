"""IQ4_XS: 256 of IQ4_NL's nibbles, with a scale of six bits for each 32."""

from cpu_experts.formats.compound import WORDS, Block, CompoundFormat, Index, Words
from cpu_experts.formats.q4_0 import NON_LINEAR


class Iq4Xs(CompoundFormat):
    """Planes: the nibbles; a float16, the scales' top two bits, and their nibbles."""

    name = "IQ4_XS"
    planes = (128, 8)
    gguf_starts = (8, 0)
    values = NON_LINEAR

    def codes(self, block: Block, sub_block: Index) -> list[Words]:
        return [block.word(0, 4 * sub_block + i % 4) >> i // 4 * 4 for i in WORDS]

    def scale(self, block: Block, span: Index) -> Words:
        return (block.bits(1, 32 + 4 * span, 4) | block.bits(1, 16 + 2 * span, 2) << 4) - 32


IQ4_XS = Iq4Xs()
