"""Where each byte of an expert lies. The CPU kernels and the GPU's slots read the same bytes."""

from collections.abc import Sequence
from dataclasses import dataclass

BLOCK = 32  # weights that share one scale


@dataclass(frozen=True)
class ExpertLayout:
    """An expert cut along its intermediate dimension. Each slice is a small expert, and their outputs add up.

    A slice of width w holds, without padding and in the checkpoint's nibble order: the codes of gate [w, hidden/2],
    up [w, hidden/2] and down [hidden, w/2], then the scales of gate [w, hidden/32], up [w, hidden/32] and
    down [hidden, w/32]. A GPU slot is the slices end to end.
    """

    hidden: int
    widths: tuple[int, ...]  # one for each pool
    limit: float  # SwiGLU's clamp; inf for none

    def __post_init__(self) -> None:
        if not self.widths or any(size <= 0 or size % BLOCK for size in (self.hidden, *self.widths)):
            raise ValueError(
                f"an expert's hidden size and slice widths must be positive multiples of {BLOCK}, "
                f"not {self.hidden} and {self.widths}"
            )
        if not self.limit > 0:
            raise ValueError(f"SwiGLU's limit must be positive, or inf for none, not {self.limit}")

    @property
    def inter(self) -> int:
        return sum(self.widths)

    @property
    def slice_bytes(self) -> tuple[int, ...]:
        return tuple(3 * (self.hidden * width // 2 + self.hidden * width // BLOCK) for width in self.widths)

    @property
    def expert_bytes(self) -> int:
        return sum(self.slice_bytes)


def split_width(inter: int, shares: Sequence[float]) -> tuple[int, ...]:
    """Widths in proportion to the shares, as nearly as whole blocks allow. Each is at least one block."""
    if not shares or not all(0 < share < float("inf") for share in shares):
        raise ValueError(f"each pool needs a positive share of an expert's width, not {tuple(shares)}")
    if inter % BLOCK or inter < BLOCK * len(shares):
        raise ValueError(f"experts {inter} wide cannot be cut into {len(shares)} slices that are multiples of {BLOCK}")
    widths = [BLOCK] * len(shares)
    while sum(widths) < inter:
        # The slowest pool sets the pace, so each block goes to the one that would finish it first.
        quickest = min(range(len(shares)), key=lambda pool: (widths[pool] + BLOCK) / shares[pool])
        widths[quickest] += BLOCK
    return tuple(widths)
