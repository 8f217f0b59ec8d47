"""The forward pass of prompts' chunks."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gpu_attention.tokens import Tokens
from ktlite.engine.runner.sampler import logprob_table, read_logprob
from ktlite.errors import CheckpointError
from ktlite.experts.hybrid import HybridExperts
from ktlite.family.batch import Batch, SnapshotOrder, Tile
from ktlite.family.contract import Model
from ktlite.family.state import State
from ktlite.family.transfer import Uploader
from ktlite.messages import Logprob
from ktlite.tables.host import HostLookUp
from ktlite.tables.look_ups import LookUps

SCORED_ROWS = 128  # of logits at a time
_PATIENCE_S = 0.01  # with a disk, before other requests get their turn


class Chunk(NamedTuple):
    lane: int
    start: int
    ids: Sequence[int]
    following: int = 0  # how many tokens of the prompt come after these
    snapshots: Sequence[SnapshotOrder] = ()
    next_needed: int | None = (
        None  # its prompt's end, or a later chunk's first snapshot; None if all outputs are wanted
    )


class Waiting:
    """A pause in which no layer has been done."""


class UnreadRowsError(CheckpointError):
    """Some chunks lacked rows of the look-up tables. The others are sound, but their pass gives no result."""

    def __init__(self, by_lane: dict[int, str]) -> None:
        super().__init__(next(iter(by_lane.values())))
        self.by_lane = by_lane


class Prefiller:
    def __init__(
        self,
        model: Model,
        state: State,
        experts: HybridExperts,
        look_ups: LookUps | None,
        uploader: Uploader,
        tile_tokens: int,
    ) -> None:
        self._model = model
        self._state = state
        self._experts = experts
        self._look_ups = look_ups
        self._uploader = uploader
        self.tile_tokens = tile_tokens

    def forward(self, chunks: Sequence[Chunk]) -> Generator[Waiting | None, None, list[Tensor]]:
        """Pauses after each layer and while it waits for a disk. Returns the head's input for each chunk's tokens."""
        lengths = [len(chunk.ids) for chunk in chunks]
        ids = self._uploader.integers(np.concatenate([chunk.ids for chunk in chunks]))
        lanes = self._uploader.integers(np.repeat([chunk.lane for chunk in chunks], lengths))
        tiles = [tile for chunk in chunks for tile in self._tiles(chunk)]
        look_up = self._look_ups.for_prefill() if self._look_ups else None
        layers = self._model.forward(Batch(tiles, ids, lanes, self._experts.for_prefill(), look_up=look_up))
        hidden = yield from (_paced_by_rows(layers, look_up, chunks) if look_up else layers)
        return list(hidden.split(lengths))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden)

    def score(self, hidden: Tensor, following: Sequence[int], alternatives: int) -> list[Logprob]:
        """The log-probabilities of the tokens that follow the first rows of `hidden`."""
        scores = []
        for first in range(0, len(following), SCORED_ROWS):
            tokens = self._uploader.integers(following[first : first + SCORED_ROWS])
            table = logprob_table(self.logits(hidden[first : first + len(tokens)]), tokens)
            scores += [read_logprob(row, alternatives) for row in table.cpu().numpy()]
        return scores

    def _tiles(self, chunk: Chunk) -> Iterator[Tile]:
        """A tile ends wherever a snapshot is due, because the rings then hold what it needs."""
        end = chunk.start + len(chunk.ids)
        due = {order.position: order for order in chunk.snapshots}
        for first, last in pairwise(sorted({*range(chunk.start, end, self.tile_tokens), *due, end})):
            count = last - first
            inputs = np.zeros((5, 4 * math.ceil(count / 4)), np.int32)  # rows of whole 16-byte vectors
            inputs[0, :count] = chunk.ids[first - chunk.start : last - chunk.start]
            inputs[1, :count] = np.arange(first, last)
            inputs[2:] = [[first], [last], [chunk.lane]]
            ids, positions, starts, ends, lanes = self._uploader.integers(inputs)[:, :count]
            tokens = Tokens(positions, starts, ends, lanes, self._state.page_table, last)
            until_needed = None
            if chunk.next_needed is not None:
                until_needed = min(position for position in (*due, chunk.next_needed) if position >= last) - last
            yield Tile(ids, tokens, due.get(last), chunk.following + end - last, until_needed)


def _paced_by_rows(
    layers: Generator[None, None, Tensor], look_up: HostLookUp, chunks: Sequence[Chunk]
) -> Generator[Waiting | None, None, Tensor]:
    """Each layer begins only once its rows have been read."""
    with closing(look_up):
        layer = 0
        while True:
            while not look_up.is_ready(layer, _PATIENCE_S):
                yield Waiting()
            try:
                next(layers)
            except StopIteration as end:
                hidden: Tensor = end.value
                break
            layer += 1
            yield None
    if failures := look_up.failures():
        lanes = [chunk.lane for chunk in chunks for _ in chunk.ids]
        raise UnreadRowsError({lanes[token]: message for token, message in failures.items()})
    return hidden
