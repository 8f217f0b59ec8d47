"""What a weight format is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from cpu_experts.compiling.simd import Emitter, Value, X86Emitter

SUB_BLOCK = 32  # weights that the kernels unpack at a time, and multiply in whole numbers

# How a format sees a block. A vector's lanes come from many rows or blocks, so each lane must be treated on its own.
ReadCodes: TypeAlias = Callable[[int, int], Value]  # (plane, byte): the 16 bytes from there on, as int32 lanes
ReadField: TypeAlias = Callable[[int, int, int], Value]  # (plane, byte, size): an aligned unsigned number, as int32


class WeightFormat(ABC):
    """A way to store a matrix, in blocks of neighbouring weights along each row.

    Each field of a block, such as its codes or its scale, lies in a *plane*: an array of its own that holds that field
    of every block. So a row's codes are one aligned run, whatever the size of a whole block. Codes come first.

    To the CPU's kernels a weight is a small integer, times its sub-block's scale, times `unit`. `unpack` and `scale`
    emit the vector instructions that find those, and every tier's products are written over them.
    """

    name: str
    block: int  # weights in a block: one sub-block or several
    planes: tuple[int, ...]  # a block's bytes in each plane
    integers: range  # that `unpack` can give, within int8
    order: Sequence[int] = range(SUB_BLOCK)  # in which `unpack` gives a sub-block's weights
    unit = 1.0  # a factor of all weights, which costs nothing because the activations take it

    def __repr__(self) -> str:
        return self.name

    def plane_shapes(self, rows: int, columns: int) -> list[tuple[int, int]]:
        return [(rows, columns // self.block * size) for size in self.planes]

    def matrix_bytes(self, rows: int, columns: int) -> int:
        return rows * (columns // self.block) * sum(self.planes)

    @abstractmethod
    def split_blocks(self, blocks: np.ndarray) -> tuple[np.ndarray, ...]:
        """GGUF's whole blocks, uint8 [n, bytes of a block], to each plane's part of them, [n, bytes]."""

    def from_gguf(self, rows: np.ndarray) -> "Quantized":
        """From uint8 [rows, bytes], as a GGUF file holds them."""
        planes = self.split_blocks(rows.reshape(-1, sum(self.planes)))
        return Quantized(self, tuple(np.ascontiguousarray(plane).reshape(len(rows), -1) for plane in planes))

    @abstractmethod
    def decode(self, *planes: np.ndarray) -> np.ndarray:
        """uint8 planes to float32 [rows, columns]. Plain and slow: it says what the format means."""

    @abstractmethod
    def unpack(self, e: Emitter, read: ReadCodes, sub_block: int, offset: int) -> list[Value]:
        """The sub-block's integers plus `offset`, as two vectors of bytes: the first 16 of `order`, and the last."""

    @abstractmethod
    def scale(self, e: Emitter, read: ReadField, sub_block: int) -> Value:
        """The sub-block's scale, as float32 lanes."""


class Bfloat16Shortcut(WeightFormat):
    """A format that has a quicker way to AMX's operands than through `unpack` and `scale`."""

    bfloat16_order: Sequence[int]

    @abstractmethod
    def to_bfloat16(self, e: X86Emitter, *planes: Value) -> list[Value]:
        """From one block's address in each plane, each sub-block's integers times their scale, as 32 BF16."""


class Quantized(NamedTuple):
    """A matrix in some format."""

    format: WeightFormat
    planes: tuple[np.ndarray, ...]  # uint8, in the shapes of `format.plane_shapes`

    def decode(self) -> np.ndarray:
        return self.format.decode(*self.planes)
