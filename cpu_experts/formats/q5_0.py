"""Q5_0: 32 codes of five bits that share a float16 scale."""

from cpu_experts.formats.compound import EACH_BYTE, WORDS, Block, CompoundFormat, Index, Words

_TO_BYTES = 0x00204081  # four bits times this has bit i at the bottom of byte i


class Q50(CompoundFormat):
    """Planes: nibbles as in Q4_0; each weight's fifth bit; the scale."""

    name = "Q5_0"
    block = 32
    planes = (16, 4, 2)
    gguf_starts = (6, 2, 0)
    values = range(-16, 16)

    def codes(self, block: Block, sub_block: Index) -> list[Words]:
        low = [block.word(0, i % 4) >> i // 4 * 4 & EACH_BYTE * 15 for i in WORDS]
        high = [block.bits(1, 4 * i, 4) * (_TO_BYTES << 4) & EACH_BYTE << 4 for i in WORDS]
        return [a | b for a, b in zip(low, high, strict=True)]

    def scale(self, block: Block, span: Index) -> Words:
        """Always 1, since the block's scale is the only one."""
        return self.block_scale(block) & 0 | 1


Q5_0 = Q50()
