"""Where each byte of an expert lies. The CPU kernels and the GPU's slots read the same bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cpu_experts.activation import Activation
from cpu_experts.formats import WeightFormat


class ExpertFormats(NamedTuple):
    """The format of each of an expert's matrices."""

    gate: WeightFormat
    up: WeightFormat
    down: WeightFormat

    def __str__(self) -> str:
        if len(set(self)) == 1:
            return self.gate.name
        return f"{self.gate.name} gate, {self.up.name} up, {self.down.name} down"

    def expert_bytes(self, hidden: int, inter: int, slices: int = 1) -> int:
        whole = sum(each.matrix_bytes(*shape) for each, shape in zip(self, matrix_shapes(hidden, inter), strict=True))
        row_scales = self.down.matrix_bytes(hidden, 0)  # which each slice has a copy of
        return whole + (slices - 1) * row_scales


def matrix_shapes(hidden: int, width: int) -> list[tuple[int, int]]:
    """Of gate, up and down, in an expert or a slice of this width."""
    return [(width, hidden), (width, hidden), (hidden, width)]


@dataclass(frozen=True)
class ExpertLayout:
    """An expert cut along its intermediate dimension. Each slice is a small expert, and their outputs add up.

    A slice holds the planes of its gate, then those of its up, then those of its down, without padding.
    A GPU slot is the slices end to end.
    """

    hidden: int
    widths: tuple[int, ...]  # one for each pool
    activation: Activation
    formats: ExpertFormats

    def __post_init__(self) -> None:
        gate, up, down = self.formats
        if self.hidden <= 0 or self.hidden % math.lcm(gate.block, up.block):
            raise ValueError(f"a hidden size of {self.hidden} is not whole blocks of {gate} and {up}")
        if not self.widths or any(width <= 0 or width % down.block for width in self.widths):
            raise ValueError(f"slices of {down} must be positive multiples of {down.block} wide, not {self.widths}")
        if not self.activation.limit > 0:
            raise ValueError(f"SwiGLU's limit must be positive, or inf for none, not {self.activation.limit}")

    @property
    def inter(self) -> int:
        return sum(self.widths)

    @property
    def slice_bytes(self) -> tuple[int, ...]:
        return tuple(self.formats.expert_bytes(self.hidden, width) for width in self.widths)

    @property
    def expert_bytes(self) -> int:
        return sum(self.slice_bytes)


def split_width(inter: int, shares: Sequence[float], unit: int) -> tuple[int, ...]:
    """Widths in proportion to the shares, as nearly as whole units allow. Each is at least one unit."""
    if not shares or not all(0 < share < float("inf") for share in shares):
        raise ValueError(f"each pool needs a positive share of an expert's width, not {tuple(shares)}")
    if inter % unit or inter < unit * len(shares):
        raise ValueError(f"experts {inter} wide cannot be cut into {len(shares)} slices that are multiples of {unit}")
    widths = [unit] * len(shares)
    while sum(widths) < inter:
        # The slowest pool sets the pace, so each unit goes to the one that would finish it first.
        quickest = min(range(len(shares)), key=lambda pool: (widths[pool] + unit) / shares[pool])
        widths[quickest] += unit
    return tuple(widths)
