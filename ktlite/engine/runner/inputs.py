"""The inputs of a few tokens, in memory that graphs can read again and again."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_attention.tokens import FEW_TOKENS, PADDING_LANE, PAGE_TOKENS, Tokens
from ktlite.family.batch import Batch, RoutedExperts, Tile
from ktlite.family.transfer import Uploader

# These stand for tokens that are on the device, and that the host may not have read yet.
LATEST = -1  # the one that the sampler drew last for the lane
DRAFTED = -2  # the next of the lane's drafts, from the draft head's last pass


class Feed(NamedTuple):
    """One sequence's part of a step."""

    lane: int
    start: int
    ids: Sequence[int]


class Inputs:
    def __init__(self, page_table: Tensor, experts: RoutedExperts, uploader: Uploader) -> None:
        self._page_table = page_table
        self._experts = experts
        self._uploader = uploader
        # A column for each token: its id, its position, its feed's start and end, and its lane.
        self.table = torch.zeros(5, FEW_TOKENS, dtype=torch.int32, device=uploader.device)
        self.ids, *_, self.lanes = self.table

    def send(self, feeds: Sequence[Feed]) -> int:
        """Returns how many tokens they hold. Padding follows those."""
        columns = [
            (token, position, start, start + len(ids), lane)
            for lane, start, ids in feeds
            for position, token in enumerate(ids, start)
        ]
        padding = [(0, 0, 0, 1, PADDING_LANE)] * (FEW_TOKENS - len(columns))
        self._uploader.send(np.array(columns + padding, np.int32).T.copy(), self.table)
        return len(columns)

    def batch(self, ids: Tensor, for_drafts: bool = True) -> Batch:
        """Of as many tokens as `ids`, which hold no stand-ins."""
        _, positions, starts, ends, lanes = self.table[:, : len(ids)]
        longest = self._page_table.shape[1] * PAGE_TOKENS
        tokens = Tokens(positions, starts, ends, lanes, self._page_table, longest)
        return Batch([Tile(ids, tokens)], ids, lanes, self._experts, for_drafts)
