"""Look-up tables: embeddings so large that they may stay in the checkpoint's files, and of which a token reads little.

A family that has some lists them as its architecture's `tables`. In each pass it says early which rows it will want.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ktlite.checkpoint.stored import Stored


class Table(NamedTuple):
    layer: int  # whose work begins with it
    rows_per_token: int  # the same in all of a model's tables, as is the width
    # By name: the FP8 codes [rows, width], and then their E8M0 scales [rows, width / 32].
    tensors: dict[str, Stored]

    @property
    def width(self) -> int:
        return next(iter(self.tensors.values())).shape[1]


class LookUp(Protocol):
    """One pass's rows. If some cannot be read, the engine fails their request, so the model need not care."""

    def start(self, rows: Tensor) -> None:
        """`rows` is int64 [T, tables, rows per token]. -1 gives zeros. Ordering the same rows again costs nothing."""

    def take(self, table: int, first: int, count: int, dtype: torch.dtype) -> Tensor:
        """The rows of `count` tokens, end to end: [count, rows per token × width]."""


def tables_of(architecture: object) -> tuple[Table, ...]:
    return getattr(architecture, "tables", ())
