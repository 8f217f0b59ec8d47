"""Formats whose weights are put together from several bit fields: GGUF's K types and most of its IQ types.

Such a format is written once, as arithmetic on 32-bit words. On numpy's arrays that is its decoder, and on the
kernels' vectors it emits their instructions.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from cpu_experts.formats.format import SUB_BLOCK, WeightFormat

Words: TypeAlias = Any  # a uint32 for each of many blocks, with the operators & | ^ << >> + - *
Index: TypeAlias = Any  # an int in the kernels. The decoder takes all sub-blocks at once, so there it is an array

WORDS = range(SUB_BLOCK // 4)  # of a sub-block's codes, a byte each
EACH_BYTE = 0x01010101


class Block(ABC):
    """What a format can do with a block."""

    @abstractmethod
    def bits(self, plane: int, first: Index, count: int) -> Words:
        """`count` bits of the block's part of a plane, from bit `first` on. They lie within one aligned word."""

    @abstractmethod
    def gather(self, table: np.ndarray, indexes: Words) -> Words:
        """table[indexes], for a table of uint32."""

    @abstractmethod
    def where(self, condition: Index, if_true: Words, if_false: Words) -> Words:
        """The condition depends only on the sub-block's number."""

    @abstractmethod
    def move(self, words: Words, source: Index, target: int) -> Words:
        """Shifted either way, so that bit `source` of each byte comes to bit `target`."""

    def word(self, plane: int, index: Index) -> Words:
        return self.bits(plane, 32 * index, 32)

    def packed_codes(self, plane: int, run: Index, first: Index, count: int, to: int = 0) -> list[Words]:
        """From each of a run of 32 bytes, `count` bits from bit `first` on, moved to bit `to`."""
        mask = EACH_BYTE * (2**count - 1) << to
        return [self.move(self.word(plane, 8 * run + i), first, to) & mask for i in WORDS]

    def gather_bytes(self, tables: np.ndarray, indexes: Words) -> list[Words]:
        """Each byte of a word, looked up in both tables of uint8 [2, 256]."""
        both = tables[0] | tables[1].astype(np.uint32) << 16
        found = [self.gather(both, indexes >> 8 * byte & 255) for byte in range(4)]
        low = found[0] | found[1] << 8
        high = found[2] | found[3] << 8
        return [low & 0xFFFF | high << 16, low >> 16 | high & 0xFFFF0000]

    def even_bytes(self, words: Words) -> Words:
        """Four runs of seven bits, each in a byte of its own, with an eighth that makes the count of ones even."""
        runs = words & 0x7F | words << 1 & 0x7F00 | words << 2 & 0x7F0000 | words << 3 & 0x7F000000
        parities = runs
        for shift in (4, 2, 1):
            parities = parities ^ parities << shift
        return runs | parities & EACH_BYTE * 0x80


class CompoundFormat(WeightFormat):
    """A weight is (block scale × scale × values[code] − block minimum × minimum) × unit.

    The block's scale and minimum are float16, and the others small integers, one for each `scale_span` weights.
    """

    block = 256
    values: Sequence[int]  # of each code: a range, or a table of 16, for which only a code's low four bits count

    def __init__(self) -> None:
        self.integers = range(min(self.values), max(self.values) + 1)

    @abstractmethod
    def codes(self, block: Block, sub_block: Index) -> list[Words]:
        """Eight words, with a code in each byte, in the format's `order`."""

    @abstractmethod
    def scale(self, block: Block, span: Index) -> Words:
        """As int32. Spans are counted through the block."""

    def minimum(self, block: Block, span: Index) -> Words:
        """Only if the format `has_minimums`."""
        raise NotImplementedError

    def block_scale(self, block: Block) -> Words:
        """The bits of a float16."""
        return block.bits(len(self.planes) - 1, 0, 16)

    def block_minimum(self, block: Block) -> Words:
        return block.bits(len(self.planes) - 1, 16, 16)

    def decode(self, *planes: np.ndarray) -> np.ndarray:
        rows = len(planes[0])
        columns = planes[0].shape[1] // self.planes[0] * self.block
        block = _ArrayBlock([plane.reshape(-1, size) for plane, size in zip(planes, self.planes, strict=True)])
        sub_blocks = np.arange(self.block // SUB_BLOCK, dtype=np.uint32)
        spans = np.arange(self.block // self.scale_span, dtype=np.uint32)
        codes = np.ascontiguousarray(np.stack(self.codes(block, sub_blocks), -1)).view(np.uint8)
        codes = codes.take(np.argsort(self.order), -1)
        weights = np.resize(np.array(self.values, np.float32), 256)[codes].reshape(-1, len(spans), self.scale_span)
        weights *= self._factors(self.block_scale(block), self.scale(block, spans))
        if self.has_minimums:
            weights -= self._factors(self.block_minimum(block), self.minimum(block, spans))
        return weights.reshape(rows, columns)

    def _factors(self, float16_bits: np.ndarray, integers: np.ndarray) -> np.ndarray:
        floats = float16_bits.astype(np.uint16).view(np.float16).astype(np.float32)
        return (floats * integers.view(np.int32).astype(np.float32) * self.unit)[..., None]


def signed(bits: Words, count: int) -> Words:
    """A number of `count` bits in two's complement, as int32."""
    sign = 1 << count - 1
    return (bits ^ sign) - sign


class _ArrayBlock(Block):
    """Words are uint32 [blocks, sub-blocks or spans or 1]."""

    def __init__(self, planes: list[np.ndarray]) -> None:
        self._planes = [np.ascontiguousarray(each).view("u2" if each.shape[1] == 2 else "u4") for each in planes]

    def bits(self, plane: int, first: Index, count: int) -> Words:
        words = self._planes[plane].take(np.atleast_1d(first // 32), 1).astype(np.uint32, copy=False)
        return words >> first % 32 & 2**count - 1

    def word(self, plane: int, index: Index) -> Words:
        return self._planes[plane].take(np.atleast_1d(index), 1)  # `bits` in fewer steps

    def gather(self, table: np.ndarray, indexes: Words) -> Words:
        return table.take(indexes)

    def where(self, condition: Index, if_true: Words, if_false: Words) -> Words:
        return np.where(condition, if_true, if_false)

    def move(self, words: Words, source: Index, target: int) -> Words:
        return words >> source << target
