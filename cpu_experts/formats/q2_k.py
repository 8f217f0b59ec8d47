"""Q2_K: 256 codes of two bits, with a scale and a minimum of four bits for each 16."""

from cpu_experts.formats.compound import Block, CompoundFormat, Index, Words


class Q2K(CompoundFormat):
    """Planes: the codes, four sub-blocks to a run; a byte of scale and minimum for each span; the float16 pair."""

    name = "Q2_K"
    planes = (64, 16, 4)
    gguf_starts = (16, 0, 80)
    gguf_scales = (80, 82)
    values = range(4)
    scale_span = 16
    has_minimums = True

    def codes(self, block: Block, sub_block: Index) -> list[Words]:
        return block.packed_codes(0, sub_block // 4, sub_block % 4 * 2, 2)

    def scale(self, block: Block, span: Index) -> Words:
        return block.bits(1, 8 * span, 4)

    def minimum(self, block: Block, span: Index) -> Words:
        return block.bits(1, 8 * span + 4, 4)


Q2_K = Q2K()
