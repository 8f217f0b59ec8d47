"""The weight formats that the GPU can multiply.

A format's module holds all that the GPU knows of it. `planes` has an item for each of the format's planes.

- `decode(*planes)` turns uint8 tensors into float32 [rows, columns], in plain torch.
- `operand(planes, start, end, STEP, DTYPE)` gives `tl.dot` STEP channels from `start` on: [rows, STEP] in the order of
  `in_operand_order`, and OPERAND_HEADROOM times too small. `planes` point to the starts of the rows, uint8 [rows, 1].
  Channels from `end` on are zeros; it is None where no step passes it.
- `dots(planes, groups, inputs, live)` multiplies groups of 32 channels by one token, to float32 [rows, n]. `planes`
  point to the starts of the rows, [rows, 1] or [rows, n]. The others are [n]: a group's number in its row, a pointer
  to its inputs, and whether it exists. bfloat16 inputs are rounded to int8, and float32 ones are exact.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from torch import Tensor
from triton import JITFunction

from gpu_attention.formats import mxfp4, q8_0

_MODULES = {"MXFP4": mxfp4, "Q8_0": q8_0}


class WeightFormat(Protocol):
    """A way to store a matrix in blocks along its rows. Each field of a block lies in an array of its own, a plane."""

    name: str
    block: int  # weights in a block
    planes: tuple[int, ...]  # a block's bytes in each plane


@dataclass(frozen=True, eq=False, repr=False)
class GpuFormat:
    """A format's sizes and its module's code. A kernel takes it as a constexpr argument of its own."""

    name: str
    block: int
    planes: tuple[int, ...]
    decode: Callable[..., Tensor]
    operand: JITFunction
    dots: JITFunction
    headroom: float

    def __repr__(self) -> str:
        return self.name

    @property
    def cache_key(self) -> str:
        """Triton files a compiled kernel under this. It does not look into an argument to find the code there."""
        return str((self.block, self.planes, self.operand.cache_key, self.dots.cache_key, self.headroom))

    @property
    def bits(self) -> float:
        """For each weight."""
        return 8 * sum(self.planes) / self.block

    def row_bytes(self, columns: int) -> list[int]:
        """In each plane."""
        return [columns // self.block * size for size in self.planes]

    def expand(self, stored: Tensor, rows: int, columns: int) -> Tensor:
        """A matrix's planes, end to end, to float32 [rows, columns]."""
        planes = stored.split([rows * size for size in self.row_bytes(columns)])
        return self.decode(*(plane.view(rows, -1) for plane in planes))


def has_kernels(name: str) -> bool:
    return name in _MODULES


def gpu_format(stored: WeightFormat) -> GpuFormat:
    """Equal formats give the same object."""
    return _gpu_format(stored.name, stored.block, stored.planes)


@cache
def _gpu_format(name: str, block: int, planes: tuple[int, ...]) -> GpuFormat:
    if name not in _MODULES:
        raise ValueError(f"the GPU cannot multiply weights in {name}, only in {', '.join(_MODULES)}")
    module = _MODULES[name]
    return GpuFormat(name, block, planes, module.decode, module.operand, module.dots, module.OPERAND_HEADROOM)
