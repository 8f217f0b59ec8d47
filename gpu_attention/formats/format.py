"""What the GPU knows of a weight format.

Most formats give one function, over which `products.py` writes the rest:

- `unpack(planes, groups, grid)` reads *groups* of 32 channels, counted along their rows, with the helpers in
  `fields.py`. It gives three tuples of tensors [rows, groups]: eight words with a code in each byte; one float32 scale,
  or one for each half; and as many minimums, or none. A weight is scale × (code − `offset`) − minimum.

A format whose weights are no small integers, or that has a quicker way, gives either product's part itself. There
`planes` point to the starts of some rows in each plane, uint8 [rows, 1].

- `operand(planes, start, end, STEP, DTYPE)` gives `tl.dot` STEP channels from `start` on: [rows, STEP], and `headroom`
  times too small. In float32 they are exact. Channels from `end` on are zeros; it is None where no step passes it.
- `dots(planes, groups, inputs, live)` multiplies groups by one token, to float32 [rows, n]. `planes` may also be
  [rows, n]. The others are [n]: a group's number, a pointer to its inputs, and whether it exists. bfloat16 inputs may
  be rounded to int8, and float32 ones are exact.

If a format `has_row_scales`, a last plane has a float32 for each row. These functions leave it out, and the kernels
apply `row_factors` to their float32 sums.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from triton import JITFunction

_SHARED_BYTES = 99 << 10  # that a program may have on any card
_MOST_GROUP_BYTES = 24  # that `unpack` reads, unless groups share them


class WeightFormat(Protocol):
    """A way to store a matrix in blocks along its rows. Each field of a block lies in an array of its own, a plane."""

    name: str
    block: int  # weights in a block

    def plane_shapes(self, rows: int, columns: int) -> list[tuple[int, int]]: ...

    def matrix_bytes(self, rows: int, columns: int) -> int: ...

    def decode(self, *planes: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True, eq=False, repr=False)
class GpuFormat:
    """A format's sizes and its device code. A kernel takes it as a constexpr argument of its own."""

    name: str
    block: int  # weights in a block
    planes: tuple[int, ...]  # a block's bytes in each plane
    unpack: JITFunction | None = None
    offset: int = 0  # codes are below 128, unless this is 128
    middle: int = 0  # a code whose weight is near zero, in a format with minimums and no offset
    interleaved: bool = False  # two words hold eight channels as 0, 4, 1, 5 and 2, 6, 3, 7
    groups_share_bytes: bool = False  # a byte of codes has bits of several groups, so several threads read it
    make_grid: Callable[[str], np.ndarray] | None = None  # from the name, the words that `unpack` looks up
    operand: JITFunction | None = None
    headroom: float = 1.0
    dots: JITFunction | None = None
    has_row_scales: bool = False
    row_scales_divide: bool = False  # or else they multiply
    _grids: dict[torch.device, Tensor] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return self.name

    @property
    def cache_key(self) -> str:
        """Triton files a compiled kernel under this. It does not look into an argument to find the code there."""
        code = [each and each.cache_key for each in (self.unpack, self.operand, self.dots)]
        row_scales = self.has_row_scales, self.row_scales_divide
        codes = self.offset, self.middle, self.interleaved
        return str((self.block, self.planes, codes, self.headroom, row_scales, code))

    @property
    def bits(self) -> float:
        """For each weight."""
        return 8 * sum(self.planes) / self.block

    def row_bytes(self, columns: int) -> list[int]:
        """In each plane."""
        return [columns // self.block * size for size in self.planes]

    def fit(self, rows: int, tokens: int, step: int, stages: int) -> tuple[int, int]:
        """The rows and stages of a bfloat16 tile, with fewer if it would overfill shared memory."""
        if self.groups_share_bytes:
            return rows, 1  # fetching ahead passes the L1 cache by, so each thread's copy would come from further away
        if self.operand is None:
            fetched = _MOST_GROUP_BYTES / 32
            unpacked = 2 * rows * step
        else:
            fetched = self.bits / 8
            unpacked = 0
        if (stages - 1) * step * (2 * tokens + rows * fetched) + unpacked <= _SHARED_BYTES:
            return rows, stages
        return self.fit(rows, tokens, step, stages - 1) if stages > 2 else self.fit(rows // 2, tokens, step, stages)

    def grid_on(self, device: torch.device) -> Tensor | None:
        """Uploaded by the launch that compiles a kernel, which no CUDA graph captures, and kept for the graphs."""
        if self.make_grid is not None and device not in self._grids:
            self._grids[device] = torch.tensor(self.make_grid(self.name).view(np.int32), device=device)
        return self._grids.get(device)
