"""Q6_K: 256 codes of six bits, with a signed byte that scales each 16."""

from cpu_experts.formats.compound import Block, CompoundFormat, Index, Words, signed


class Q6K(CompoundFormat):
    """Planes: the codes' low nibbles; their top two bits; the scales; a float16."""

    name = "Q6_K"
    planes = (128, 64, 16, 2)
    gguf_starts = (0, 128, 192, 208)
    gguf_scales = (208,)
    values = range(-32, 32)
    scale_span = 16

    def codes(self, block: Block, sub_block: Index) -> list[Words]:
        half, quarter = divmod(sub_block, 4)
        low = block.packed_codes(0, 2 * half + quarter % 2, quarter // 2 * 4, 4)
        high = block.packed_codes(1, half, 2 * quarter, 2, to=4)
        return [a | b for a, b in zip(low, high, strict=True)]

    def scale(self, block: Block, span: Index) -> Words:
        return signed(block.bits(2, 8 * span, 8), 8)


Q6_K = Q6K()
