"""The forward pass of a decode step, on inputs of fixed shape so that it can be replayed from a graph."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from itertools import cycle, product
from typing import NamedTuple, TypeVar

import torch

from ktlite.engine.runner.drafting import Drafting
from ktlite.engine.runner.graphs import Graphs
from ktlite.engine.runner.inputs import DRAFTED, LATEST, Feed, Inputs
from ktlite.engine.runner.sampler import Sampler
from ktlite.experts.hybrid import HybridExperts
from ktlite.family.batch import Gate
from ktlite.family.contract import Model
from ktlite.family.transfer import Download
from ktlite.tables.look_ups import DecodeLookUp

Result = TypeVar("Result")


class Forward(NamedTuple):
    """A pass that has been queued."""

    tokens: int
    record: Download  # of its routing, and of whether a pool or a read failed it
    lanes: list[int]  # of each token
    # Waits, and says by token why rows of look-up tables could not be read. None means that they came too late.
    row_failures: Callable[[], dict[int, str] | None]
    guesses: bool  # each layer's experts, from the layer before


class Decoder:
    def __init__(
        self,
        model: Model,
        experts: HybridExperts,
        look_up: DecodeLookUp | None,
        sampler: Sampler,
        drafting: Drafting | None,
        inputs: Inputs,
        sizes: Sequence[int],
        graphs: Graphs,
    ) -> None:
        self._model = model
        self._experts = experts
        self.look_up = look_up
        self._sampler = sampler
        self._drafting = drafting
        self.inputs = inputs
        self._graphs = graphs
        self.sizes = sizes
        self._gates: dict[int, Gate] = {}  # the model's, as the last pass found them
        self._records = cycle([Download(experts.decode.record) for _ in range(2)])  # two steps may be queued

    def start(self, feeds: Sequence[Feed], for_drafts: bool = True) -> Forward:
        """Queue the pass. It leaves a row of the sampler's logits for each token fed."""
        count = self.inputs.send(feeds)
        end = 0
        for lane, _, ids in feeds:
            end += len(ids)
            if self._drafting and ids[-1] == DRAFTED:
                self._drafting.copy_drafts(lane, self.inputs.ids[end - ids.count(DRAFTED) : end])
        self._experts.decode.begin_burst()
        size = next(size for size in self.sizes if size >= count)
        if self.look_up:
            self.look_up.begin_step()
        guesser = self._experts.decode.guesser
        guesses = guesser is not None and guesser.policy.next_step_guesses()
        self._graphs.run(self._forward, size, for_drafts and self._drafting is not None, guesses)
        lanes = [lane for lane, _, ids in feeds for _ in ids]
        record = next(self._records).start()
        return Forward(count, record, lanes, self.look_up.end_step() if self.look_up else dict, guesses)

    def finish(self, forward: Forward) -> bool:
        """Wait for the pass, and learn from its routing. False means that a pool or a read failed it."""
        record = forward.record.wait()[0]
        routing = self._experts.decode.read(record, forward.tokens)
        if routing is None:
            return False
        self._experts.observe(*routing)
        if forward.guesses:
            self._experts.decode.judge_guesses(record, *routing)
        return True

    def warm_up(self, capture: bool) -> None:
        """Padding tokens reach every kernel but choose no expert, so the pools are not rung."""
        self.inputs.send([])
        for_drafts = (True, False) if self._drafting else (False,)
        guesses = (False, True) if self._experts.decode.guesser else (False,)  # the first pass finds the gates
        # The largest first, whose scratch the others then reuse.
        for variant in product(reversed(self.sizes), for_drafts, guesses):
            self._forward(*variant)
            if capture:
                self._graphs.capture(self._forward, *variant)
        if self._drafting:
            self._drafting.warm_up(capture)

    def _forward(self, size: int, for_drafts: bool, guesses: bool) -> None:
        ids = self.inputs.ids[:size]
        lanes = self.inputs.lanes[:size]
        ids = torch.where(ids == LATEST, self._sampler.latest.index_select(0, lanes), ids)
        batch = replace(self.inputs.batch(ids, for_drafts), look_up=self.look_up, gates=self._gates if guesses else {})
        self._sampler.logits[:size] = self._model.logits(exhaust(self._model.forward(batch)))
        self._gates = batch.gates


def exhaust(steps: Generator[object, None, Result]) -> Result:
    """Run a forward pass through its pauses."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
