"""The forward pass of a decode step, on inputs of fixed shape so that it can be replayed from a graph."""

from collections.abc import Generator, Sequence
from itertools import cycle
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from gpu_attention.tokens import PADDING_LANE, PAGE_TOKENS, Tokens
from ktlite.experts.hybrid import HybridExperts
from ktlite.layers.batch import Batch, Tile
from ktlite.layers.family import Model
from ktlite.layers.state import State
from ktlite.layers.transfer import Download, Uploader
from ktlite.runner.graphs import Graphs
from ktlite.runner.sampler import Sampler

LATEST = -1  # stands for the token that the sampler drew last for the lane, which the host may not have read yet

Result = TypeVar("Result")


class Feed(NamedTuple):
    """One sequence's part of a step."""

    lane: int
    start: int
    ids: Sequence[int]


class Forward(NamedTuple):
    tokens: int
    record: Download
    drafting: bool


class Decoder:
    def __init__(
        self,
        model: Model,
        state: State,
        experts: HybridExperts,
        sampler: Sampler,
        sizes: Sequence[int],
        uploader: Uploader,
        graphs: Graphs,
    ) -> None:
        self._model, self._state, self._experts, self._sampler = model, state, experts, sampler
        self._uploader, self._graphs, self.sizes = uploader, graphs, sizes
        self._inputs = torch.zeros(5, 4 * -(-sizes[-1] // 4), dtype=torch.int32, device=uploader.device)
        self._records = cycle([Download(experts.decode.record) for _ in range(2)])  # two steps may be queued
        self.head = model.draft_head
        width = self.head.width if self.head else 1
        self.draft_sizes = sizes if width == 1 else range(width, sizes[-1] + 1, width)
        self._drafts = torch.zeros(2, sizes[-1], device=uploader.device)
        self._drafts_on_host = Download(self._drafts)

    def start(self, feeds: Sequence[Feed]) -> Forward:
        """Queue the pass. It leaves a row of the sampler's logits for each token fed."""
        return self._start(feeds, drafting=False)

    def finish(self, forward: Forward) -> bool:
        """Wait for the pass, and learn from its routing. False means that a pool failed it."""
        routing = self._experts.decode.read(forward.record.wait()[0], forward.tokens)
        if routing is not None:
            self._experts.observe(*routing, forward.drafting)
        return routing is not None

    def draft(self, feeds: Sequence[Feed]) -> np.ndarray | None:
        """The draft head's tokens and confidences, [2, sequences, width], or None if a pool failed the pass."""
        forward, drafts = self._start(feeds, drafting=True), self._drafts_on_host.start()
        if not self.finish(forward):
            return None
        return drafts.wait()[0][:, : forward.tokens].reshape(2, len(feeds), -1).copy()

    def warm_up(self, capture: bool) -> None:
        """Padding tokens reach every kernel but choose no expert, so the pools are not rung."""
        self._send([])
        passes = [(self._forward, self.sizes), (self._draft, self.draft_sizes if self.head else ())]
        for work, sizes in passes:
            for size in reversed(sizes):  # the largest first, whose scratch the others then reuse
                work(size)
                if capture:
                    self._graphs.capture(work, size)

    def _start(self, feeds: Sequence[Feed], drafting: bool) -> Forward:
        columns = [
            (token, position, start, start + len(ids), lane)
            for lane, start, ids in feeds
            for position, token in enumerate(ids, start)
        ]
        self._send(columns)
        self._experts.decode.begin_burst()
        work, sizes = (self._draft, self.draft_sizes) if drafting else (self._forward, self.sizes)
        self._graphs.run(work, next(size for size in sizes if size >= len(columns)))
        return Forward(len(columns), next(self._records).start(), drafting)

    def _send(self, columns: list[tuple[int, int, int, int, int]]) -> None:
        padding = [(0, 0, 0, 1, PADDING_LANE)] * (self._inputs.shape[1] - len(columns))
        self._uploader.send(np.array(columns + padding, np.int32).T.copy(), self._inputs)

    def _batch(self, size: int) -> Batch:
        ids, positions, starts, ends, lanes = self._inputs[:, :size]
        ids = torch.where(ids == LATEST, self._sampler.latest.index_select(0, lanes), ids)
        table = self._state.page_table
        tokens = Tokens(positions, starts, ends, lanes, table, longest=table.shape[1] * PAGE_TOKENS)
        return Batch([Tile(ids, tokens)], ids, lanes, self._experts.decode)

    def _forward(self, size: int) -> None:
        self._sampler.logits[:size] = self._model.logits(exhaust(self._model.forward(self._batch(size))))

    def _draft(self, size: int) -> None:
        assert self.head is not None
        self._drafts[0, :size], self._drafts[1, :size], _ = self.head.draft(self._batch(size))


def exhaust(steps: Generator[None, None, Result]) -> Result:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
