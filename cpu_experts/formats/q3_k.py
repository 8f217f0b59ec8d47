"""Q3_K: 256 codes of three bits, with a scale of six bits for each 16."""

from cpu_experts.formats.compound import Block, CompoundFormat, Index, Words


class Q3K(CompoundFormat):
    """Planes: the codes' low two bits; their third bits; the scales' nibbles and then their top bits; a float16."""

    name = "Q3_K"
    planes = (64, 32, 12, 2)
    gguf_starts = (32, 0, 96, 108)
    gguf_scales = (108,)
    values = range(-4, 4)
    scale_span = 16

    def codes(self, block: Block, sub_block: Index) -> list[Words]:
        low = block.packed_codes(0, sub_block // 4, sub_block % 4 * 2, 2)
        high = block.packed_codes(1, 0, sub_block, 1, to=2)
        return [a | b for a, b in zip(low, high, strict=True)]

    def scale(self, block: Block, span: Index) -> Words:
        low = block.bits(2, span % 8 * 8 + span // 8 * 4, 4)
        high = block.bits(2, 64 + span % 4 * 8 + span // 4 * 2, 2)
        return (low | high << 4) - 32


Q3_K = Q3K()
