"""The draft head's passes, replayed from graphs as decode steps are."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from gpu_attention.kernels import Kernels
from ktlite.engine.runner.graphs import Graphs
from ktlite.engine.runner.inputs import Feed, Inputs
from ktlite.experts.hybrid import HybridExperts
from ktlite.family.contract import DraftHead
from ktlite.family.transfer import Download


class Drafting:
    """One pass at a time: each must be waited for before the next starts."""

    def __init__(
        self,
        head: DraftHead,
        experts: HybridExperts,
        kernels: Kernels,
        inputs: Inputs,
        sizes: list[int],
        graphs: Graphs,
    ) -> None:
        self.head = head
        self._experts = experts
        self._kernels = kernels
        self.inputs = inputs
        self._graphs = graphs
        # A pass takes `head.width` tokens for each sequence.
        self._sizes = sizes if head.width == 1 else range(head.width, sizes[-1] + 1, head.width)
        self.most_sequences = self._sizes[-1] // head.width
        self._lanes: list[int] = []  # of the last pass
        self._tokens = torch.zeros_like(inputs.ids)
        self._confidence = torch.zeros_like(inputs.ids, dtype=torch.float32)
        self._results = Download(self._tokens, self._confidence, experts.decode.record)

    def start(
        self, newest: Sequence[tuple[int, int, int]], behind: tuple[Tensor, Tensor] | None = None
    ) -> Callable[[], tuple[np.ndarray, np.ndarray] | None]:
        """Queue a pass from each sequence's newest token: its lane, position and id.

        `behind` are the inputs and the draws of a step that the host has not read. The device then moves each sequence
        on by its right drafts. The function returned waits for the tokens and their log-odds, each [sequences, width],
        and gives None if a pool or a read failed the pass.
        """
        count = self.inputs.send([Feed(lane, position, self.head.inputs(token)) for lane, position, token in newest])
        self._lanes = [lane for lane, _, _ in newest]
        if behind:
            self._kernels.follow_draws(*behind, self.inputs.table)
        self._experts.decode.begin_burst()
        self._graphs.run(self._draft, next(size for size in self._sizes if size >= count))
        self._results.start()
        return lambda: self._finish(count)

    def copy_drafts(self, lane: int, target: Tensor) -> None:
        """On the device: the first of the lane's drafts from the last pass."""
        first = self._lanes.index(lane) * self.head.width
        self._kernels.copy_words(self._tokens[first : first + len(target)], target)

    def warm_up(self, capture: bool) -> None:
        self.inputs.send([])
        for size in reversed(self._sizes):
            self._draft(size)
            if capture:
                self._graphs.capture(self._draft, size)

    def _draft(self, size: int) -> None:
        batch = self.inputs.batch(self.inputs.ids[:size])
        self._tokens[:size], self._confidence[:size], _ = self.head.draft(batch)

    def _finish(self, count: int) -> tuple[np.ndarray, np.ndarray] | None:
        tokens, confidence, record = self._results.wait()
        routing = self._experts.decode.read(record, count)
        if routing is None:
            return None
        self._experts.observe_drafting(routing[0])
        return tokens[:count].reshape(-1, self.head.width), confidence[:count].reshape(-1, self.head.width)
