"""What a weight format is."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np


class WeightFormat(ABC):
    """A way to store a matrix, in blocks of neighbouring weights along each row.

    Each field of a block, such as its codes or its scale, lies in a *plane*: an array of its own that holds that field
    of every block. So a row's codes are one aligned run, whatever the size of a whole block.
    """

    name: str
    block: int  # weights in a block
    planes: tuple[int, ...]  # a block's bytes in each plane

    def __repr__(self) -> str:
        return self.name

    def plane_shapes(self, rows: int, columns: int) -> list[tuple[int, int]]:
        return [(rows, columns // self.block * size) for size in self.planes]

    def matrix_bytes(self, rows: int, columns: int) -> int:
        return rows * (columns // self.block) * sum(self.planes)

    @abstractmethod
    def decode(self, *planes: np.ndarray) -> np.ndarray:
        """uint8 planes to float32 [rows, columns]. Plain and slow: it says what the format means."""


class Quantized(NamedTuple):
    """A matrix in some format."""

    format: WeightFormat
    planes: tuple[np.ndarray, ...]  # uint8, in the shapes of `format.plane_shapes`

    def decode(self) -> np.ndarray:
        return self.format.decode(*self.planes)
