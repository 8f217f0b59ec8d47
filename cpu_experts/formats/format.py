"""What a weight format is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from cpu_experts.compiling.simd import Emitter, Value, X86Emitter

SUB_BLOCK = 32  # weights that the kernels unpack at a time, and multiply in whole numbers
ROW_SCALE_BYTES = 4
_FLOAT16_EXPONENT = 0x7C00

# How a simple format sees a block. A vector's lanes come from many rows or blocks, so each must be treated on its own.
ReadCodes: TypeAlias = Callable[[int, int], Value]  # (plane, byte): the 16 bytes from there on, as int32 lanes
ReadField: TypeAlias = Callable[[int, int, int], Value]  # (plane, byte, size): an aligned unsigned number, as int32


def are_finite_float16(bits: np.ndarray) -> bool:
    return bool((bits & _FLOAT16_EXPONENT).max() < _FLOAT16_EXPONENT)


class WeightFormat(ABC):
    """A way to store a matrix, in blocks of neighbouring weights along each row.

    Each field of a block, such as its codes or its scale, lies in a *plane*: an array of its own that holds that field
    of every block. So a row's codes are one aligned run, whatever the size of a whole block. Codes come first.
    If the format `has_row_scales`, one more plane follows, with a float32 for each row.

    To the CPU's kernels a weight is a small integer, times a scale, times `unit`, and in some formats less a minimum.
    A format says how to find those as a `SimpleFormat` or as a `CompoundFormat`. The exception is a
    `MinifloatFormat`, which is also the only kind that GGUF files do not hold.
    """

    name: str
    block: int  # weights in a block: one sub-block or several
    planes: tuple[int, ...]  # a block's bytes in each plane
    gguf_starts: tuple[int, ...]  # where each plane's bytes lie in GGUF's block
    gguf_scales: tuple[int, ...] = (0,)  # and where its float16 scales do
    integers: range  # that a weight can unpack to, within int8
    order: Sequence[int] = range(SUB_BLOCK)  # in which a sub-block's weights unpack
    unit = 1.0  # a factor of all weights, which costs nothing because the activations take it
    scale_span = SUB_BLOCK  # weights that share a scale and a minimum: a sub-block or half of one, but more in FP8
    has_minimums = False
    has_row_scales = False  # which are applied to a row's float32 sum
    row_scales_divide = False  # or else they multiply

    def __repr__(self) -> str:
        return self.name

    def plane_shapes(self, rows: int, columns: int) -> list[tuple[int, int]]:
        shapes = [(rows, columns // self.block * size) for size in self.planes]
        return [*shapes, (rows, ROW_SCALE_BYTES)] if self.has_row_scales else shapes

    def matrix_bytes(self, rows: int, columns: int) -> int:
        return sum(height * pitch for height, pitch in self.plane_shapes(rows, columns))

    def split_blocks(self, blocks: np.ndarray) -> tuple[np.ndarray, ...]:
        """GGUF's whole blocks, uint8 [n, bytes of a block], to each plane's part of them, contiguous [n, bytes]."""
        fields = (blocks[:, start : start + size] for start, size in zip(self.gguf_starts, self.planes, strict=True))
        # numpy copies a field several times faster as one item than as a row of bytes.
        return tuple(field.view(f"V{field.shape[1]}").copy().view(np.uint8) for field in fields)

    def from_gguf(self, rows: np.ndarray) -> "Quantized":
        """From uint8 [rows, bytes], as a GGUF file holds them. Releases the GIL."""
        block_bytes = sum(self.planes)
        if rows.dtype != np.uint8 or rows.ndim != 2 or rows.shape[1] % block_bytes:
            raise ValueError(f"{self} needs uint8 rows in blocks of {block_bytes} bytes, not {rows.dtype} {rows.shape}")
        planes = self.split_blocks(np.ascontiguousarray(rows).reshape(-1, block_bytes))
        shapes = self.plane_shapes(len(rows), rows.shape[1] // block_bytes * self.block)
        return Quantized(self, tuple(plane.reshape(shape) for plane, shape in zip(planes, shapes, strict=True)))

    def has_finite_scales(self, rows: np.ndarray) -> bool:
        """Of bytes as a GGUF file holds them. Only a scale can be NaN or infinite, so nothing is decoded."""
        shorts = rows.reshape(-1, sum(self.planes)).view(np.uint16)
        return all(are_finite_float16(shorts[:, start // 2]) for start in self.gguf_scales)

    @abstractmethod
    def decode(self, *planes: np.ndarray) -> np.ndarray:
        """uint8 planes to float32 [rows, columns]. Plain and slow: it says what the format means."""


class SimpleFormat(WeightFormat):
    """Its codes unpack wherever in a vector they lie, so the kernels can take them along a row, as they are stored.

    `unpack` and `scale` emit the vector instructions, and every tier's products are written over them.
    """

    @abstractmethod
    def unpack(self, e: Emitter, read: ReadCodes, sub_block: int, offset: int) -> list[Value]:
        """The sub-block's integers plus `offset`, as two vectors of bytes: the first 16 of `order`, and the last."""

    @abstractmethod
    def scale(self, e: Emitter, read: ReadField, sub_block: int) -> Value:
        """The sub-block's scale, as float32 lanes."""


class Bfloat16Shortcut(WeightFormat):
    """A format that has a quicker way to AMX's operands than through its integers or floats."""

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

    def cut_columns(self, start: int, end: int) -> list[np.ndarray]:
        """The planes of these columns, which are whole blocks. Row scales hold for any columns."""
        block = self.format.block
        sizes = self.format.planes
        cut = [self.planes[i][:, start // block * size : end // block * size] for i, size in enumerate(sizes)]
        return [*cut, *self.planes[len(sizes) :]]
