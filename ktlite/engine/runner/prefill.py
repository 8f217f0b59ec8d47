"""The forward pass of prompts' chunks."""

import math
from collections.abc import Generator, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gpu_attention.tokens import Tokens
from ktlite.engine.runner.images import Images
from ktlite.engine.runner.prompt_rows import PromptRows, Waiting
from ktlite.engine.runner.sampler import logprob_table, read_logprob
from ktlite.experts.hybrid import HybridExperts
from ktlite.family.batch import Batch, Origin, SnapshotOrder, Tile
from ktlite.family.contract import Model
from ktlite.family.state import State
from ktlite.family.transfer import Uploader
from ktlite.messages import Logprob, Span
from ktlite.tables.look_ups import LookUps

SCORED_ROWS = 128  # of logits at a time


class Chunk(NamedTuple):
    lane: int
    start: int
    ids: Sequence[int]
    following: int = 0  # how many tokens of the prompt come after these
    snapshots: Sequence[SnapshotOrder] = ()
    # Its prompt's end, or a later chunk's first snapshot. None if all outputs are wanted.
    next_needed: int | None = None
    upcoming: Sequence[int] = ()  # the ids that its prompt's next chunk is expected to have
    spans: Sequence[Span] = ()  # all of its prompt's
    spare_tokens: int = 0  # how many more its pass has scratch memory for

    @property
    def reached_spans(self) -> list[Span]:
        return [span for span in self.spans if self.start - span.length < span.start < self.start + len(self.ids)]


class Prefiller:
    def __init__(
        self,
        model: Model,
        state: State,
        experts: HybridExperts,
        look_ups: LookUps | None,
        images: Images | None,
        uploader: Uploader,
        tile_tokens: int,
    ) -> None:
        self._model = model
        self._state = state
        self._experts = experts
        self._rows = PromptRows(model, look_ups) if look_ups else None
        self._images = images
        self._uploader = uploader
        self.tile_tokens = tile_tokens

    def forward(self, chunks: Sequence[Chunk]) -> Generator[Waiting | None, None, list[Tensor]]:
        """Pauses after each layer, and while it encodes or waits for a disk. Returns each chunk's input to the head."""
        embeddings: dict[bytes, Tensor] = {}
        if self._images:
            embeddings = yield from self._images.embeddings(span for chunk in chunks for span in chunk.reached_spans)
        lengths = [len(chunk.ids) for chunk in chunks]
        ids = self._uploader.integers(np.concatenate([chunk.ids for chunk in chunks]))
        lanes = self._uploader.integers(np.repeat([chunk.lane for chunk in chunks], lengths))
        tiles = [tile for chunk in chunks for tile in self._tiles(chunk, embeddings)]
        batch = Batch(tiles, ids, lanes, self._experts.for_prefill(len(ids), chunks[0].spare_tokens))
        if self._rows is None:
            hidden = yield from self._model.forward(batch)
        else:
            first = chunks[0]
            upcoming = None
            if first.upcoming:
                end = first.start + len(first.ids)
                origin = Origin(first.lane, end, first.spans, {})
                upcoming = (first.lane, end), Tile(*self._upload(first.lane, end, first.upcoming), origin=origin)
            hidden = yield from self._rows.forward(batch, (first.lane, first.start), upcoming)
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

    def _tiles(self, chunk: Chunk, embeddings: dict[bytes, Tensor]) -> Iterator[Tile]:
        """A tile ends wherever a snapshot is due, because the rings then hold what it needs."""
        end = chunk.start + len(chunk.ids)
        due = {order.position: order for order in chunk.snapshots}
        for first, last in pairwise(sorted({*range(chunk.start, end, self.tile_tokens), *due, end})):
            ids, tokens = self._upload(chunk.lane, first, chunk.ids[first - chunk.start : last - chunk.start])
            until_needed = None
            if chunk.next_needed is not None:
                until_needed = min(position for position in (*due, chunk.next_needed) if position >= last) - last
            origin = Origin(chunk.lane, first, chunk.spans, embeddings)
            yield Tile(ids, tokens, due.get(last), chunk.following + end - last, until_needed, origin)

    def _upload(self, lane: int, start: int, ids: Sequence[int]) -> tuple[Tensor, Tokens]:
        count = len(ids)
        end = start + count
        inputs = np.zeros((5, 4 * math.ceil(count / 4)), np.int32)  # rows of whole 16-byte vectors
        inputs[0, :count] = ids
        inputs[1, :count] = np.arange(start, end)
        inputs[2:] = [[start], [end], [lane]]
        on_device, positions, starts, ends, lanes = self._uploader.integers(inputs)[:, :count]
        return on_device, Tokens(positions, starts, ends, lanes, self._state.page_table, end)
