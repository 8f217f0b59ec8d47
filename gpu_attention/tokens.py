"""Where a batch's tokens stand in their sequences."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

PAGE_TOKENS = 128
FEW_TOKENS = 16  # up to here a batch may mix sequences, and its kernels can be captured in a CUDA graph
STEP_TOKENS = 6  # the most that one sequence has in a decode step: its newest token, and drafts
PADDING_LANE = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Run(NamedTuple):
    """Consecutive tokens of one sequence."""

    span: slice  # in the batch
    lane: int
    start: int
    end: int


@dataclass(frozen=True)
class Tokens:
    """Either up to FEW_TOKENS tokens in any number of runs, or a single run of any length.

    A lane is a sequence's row in the page table and in every ring. Padding tokens stand at position 0 of
    PADDING_LANE, whose pages are all page 0; what is computed for them is never read.
    """

    positions: Tensor  # int32 [T]
    starts: Tensor  # int32 [T], the first position of the token's run
    ends: Tensor  # int32 [T], one past the last position of the token's run
    lanes: Tensor  # int32 [T]
    page_table: Tensor  # int32 [lanes, pages]
    longest: int  # no position reaches this; in a graph it is the context limit, so it may size memory but not work

    def __len__(self) -> int:
        return len(self.positions)

    @cached_property
    def runs(self) -> list[Run]:
        """For the twins. It reads the device, so no kernel's launcher may ask."""
        runs = []
        first = 0
        for (lane, start, end), members in groupby(
            zip(self.lanes.tolist(), self.starts.tolist(), self.ends.tolist(), strict=True)
        ):
            for _ in range(len(list(members)) // (end - start)):
                runs.append(Run(slice(first, first + end - start), lane, start, end))
                first += end - start
        return runs
