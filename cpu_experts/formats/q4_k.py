"""Q4_K and Q5_K: 256 codes of four or five bits, with a scale and a minimum of six bits for each 32."""

from cpu_experts.formats.compound import EACH_BYTE, Block, CompoundFormat, Index, Words


class Q4K(CompoundFormat):
    """Planes: the codes, two sub-blocks to a run; the float16 pair and three words of scales and minimums."""

    name = "Q4_K"
    planes: tuple[int, ...] = (128, 16)
    gguf_starts: tuple[int, ...] = (16, 0)
    gguf_scales = (0, 2)
    values = range(16)
    has_minimums = True

    def codes(self, block: Block, sub_block: Index) -> list[Words]:
        return block.packed_codes(0, sub_block // 2, sub_block % 2 * 4, 4)

    def scale(self, block: Block, span: Index) -> Words:
        return self._six_bits(block, span, word=1, nibble=0)

    def minimum(self, block: Block, span: Index) -> Words:
        return self._six_bits(block, span, word=2, nibble=1)

    def _six_bits(self, block: Block, span: Index, word: int, nibble: int) -> Words:
        """The first four are in the word's bytes. The others have a nibble of the last word, and the bits left over."""
        plane = len(self.planes) - 1
        first_four = block.word(plane, word)
        last_four = block.word(plane, 3) >> 4 * nibble & EACH_BYTE * 0x0F | first_four >> 2 & EACH_BYTE * 0x30
        return block.where(span < 4, first_four, last_four) >> span % 4 * 8 & 63


class Q5K(Q4K):
    """With a plane of fifth bits in between."""

    name = "Q5_K"
    planes = (128, 32, 16)
    gguf_starts = (48, 16, 0)
    values = range(32)

    def codes(self, block: Block, sub_block: Index) -> list[Words]:
        high = block.packed_codes(1, 0, sub_block, 1, to=4)
        return [a | b for a, b in zip(super().codes(block, sub_block), high, strict=True)]


Q4_K = Q4K()
Q5_K = Q5K()
