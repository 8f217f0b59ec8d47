"""The forward pass of a decode step, on inputs of fixed shape so that it can be replayed from a graph."""

from collections.abc import Generator, Sequence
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

    def start(self, feeds: Sequence[Feed]) -> Forward:
        """Queue the pass. It leaves a row of the sampler's logits for each token fed."""
        columns = [
            (token, position, start, start + len(ids), lane)
            for lane, start, ids in feeds
            for position, token in enumerate(ids, start)
        ]
        self._send(columns)
        self._experts.decode.begin_burst()
        self._graphs.run(self._forward, next(size for size in self.sizes if size >= len(columns)))
        return Forward(len(columns), Download(self._experts.decode.record))

    def finish(self, forward: Forward) -> bool:
        """Wait for the pass, and learn from its routing. False means that a pool failed it."""
        routing = self._experts.decode.read(forward.record.wait()[0], forward.tokens)
        if routing is not None:
            self._experts.observe(*routing)
        return routing is not None

    def warm_up(self, capture: bool) -> None:
        """Padding tokens reach every kernel but choose no expert, so the pools are not rung."""
        self._send([])
        for size in reversed(self.sizes):  # the largest first, whose scratch the others then reuse
            self._forward(size)
            if capture:
                self._graphs.capture(self._forward, size)

    def _send(self, columns: list[tuple[int, int, int, int, int]]) -> None:
        padding = [(0, 0, 0, 1, PADDING_LANE)] * (self._inputs.shape[1] - len(columns))
        self._uploader.send(np.array(columns + padding, np.int32).T.copy(), self._inputs)

    def _forward(self, size: int) -> None:
        ids, positions, starts, ends, lanes = self._inputs[:, :size]
        ids = torch.where(ids == LATEST, self._sampler.latest.index_select(0, lanes), ids)
        table = self._state.page_table
        tokens = Tokens(positions, starts, ends, lanes, table, longest=table.shape[1] * PAGE_TOKENS)
        hidden = exhaust(self._model.forward(Batch([Tile(ids, tokens)], ids, lanes, self._experts.decode)))
        self._sampler.logits[:size] = self._model.logits(hidden)


def exhaust(steps: Generator[None, None, Result]) -> Result:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
