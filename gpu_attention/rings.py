"""Rings hold each lane's latest rows: position p is at ring[lane, p mod length].

An operation reads the positions of its own run from the batch's `fresh` rows, and earlier ones from the ring.
`remember` comes afterwards, since a long run's end would overwrite what its beginning needs.
"""

import torch
from torch import Tensor

from gpu_attention.tokens import Run, Tokens


def recall(ring: Tensor, fresh: Tensor, run: Run, first: int) -> Tensor:
    """The rows of positions `first` to the end of the run."""
    earlier = torch.arange(min(first, run.start), run.start, device=ring.device) % ring.shape[1]
    return torch.cat([ring[run.lane, earlier], fresh[run.span][max(first - run.start, 0) :]])


def remember_twin(ring: Tensor, fresh: Tensor, tokens: Tokens) -> None:
    """ring is [lanes, length, row], and fresh [T, row] may be a range of a wider tensor's columns."""
    kept = tokens.positions >= tokens.ends - ring.shape[1]
    ring[tokens.lanes[kept], tokens.positions[kept] % ring.shape[1]] = fresh[kept]
