"""IQ1_S and IQ1_M: a grid of 2,048 groups of -1, 0 and 1, to which a whole group adds ⅛ or -⅛."""

from functools import reduce
from operator import or_

import numpy as np

from cpu_experts.formats.compound import Block, Index, Words
from cpu_experts.formats.format import are_finite_float16
from cpu_experts.formats.grid import SIGN_BITS, GridFormat


class Iq1(GridFormat):
    """A nibble's sign bit is that of the ⅛. The first plane has the indexes' low bytes."""

    values = (-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0)
    unit = 1 / 8

    def _look_up(self, block: Block, group: Index, top_bits: Words, sign: Words) -> Words:
        return block.gather(self.grid, block.bits(0, 8 * group, 8) | top_bits << 8) | sign * SIGN_BITS


class Iq1S(Iq1):
    """Then 16 bits for each sub-block: four indexes' top three bits, a scale and a sign. Then a float16."""

    name = "IQ1_S"
    planes = (32, 16, 2)
    gguf_starts = (2, 34, 0)

    def nibbles(self, block: Block, group: Index) -> Words:
        first = group // 4 * 16
        return self._look_up(block, group, block.bits(1, first + group % 4 * 3, 3), block.bits(1, first + 15, 1))

    def scale(self, block: Block, span: Index) -> Words:
        return block.bits(1, 16 * span + 12, 3) * 2 + 1


class Iq1M(Iq1):
    """Then each group's top three bits and sign. Then four times 16 bits: four scales, and a nibble of the float16."""

    name = "IQ1_M"
    planes = (32, 16, 8)
    gguf_starts = (0, 32, 48)
    scale_span = 16

    def has_finite_scales(self, rows: np.ndarray) -> bool:
        """The float16's exponent lies in the last two of its four nibbles."""
        shorts = rows.reshape(-1, sum(self.planes)).view(np.uint16)
        return are_finite_float16(shorts[:, -1] & 0xF000 | (shorts[:, -2] & 0xF000) >> 4)

    def nibbles(self, block: Block, group: Index) -> Words:
        return self._look_up(block, group, block.bits(1, 4 * group, 3), block.bits(1, 4 * group + 3, 1))

    def scale(self, block: Block, span: Index) -> Words:
        return block.bits(2, span // 4 * 16 + span % 4 * 3, 3) * 2 + 1

    def block_scale(self, block: Block) -> Words:
        return reduce(or_, (block.bits(2, 16 * i + 12, 4) << 4 * i for i in range(4)))


IQ1_S = Iq1S()
IQ1_M = Iq1M()
