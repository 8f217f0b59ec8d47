"""Decode steps, overlapped so that the device never waits for the host."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from ktlite.engine.outbox import Outbox
from ktlite.engine.runner.decode import Forward
from ktlite.engine.runner.inputs import LATEST, Feed
from ktlite.engine.runner.runner import Runner
from ktlite.engine.runner.sampler import Sample
from ktlite.engine.scheduler.scheduler import Scheduler
from ktlite.engine.scheduler.sequence import Sequence
from ktlite.errors import ExpertReadError, KtliteError

log = logging.getLogger(__name__)

_MOST_REPLAYS = 5


class _Step(NamedTuple):
    sequences: list[Sequence]
    forward: Forward
    samples: Callable[[], list[Sample]]


class Decoding:
    """A step's forward pass is queued first, on the token that the device drew last.

    While it runs, the host reads that token, updates penalties and grammars, and only then queues the step's draw.
    """

    def __init__(self, runner: Runner, scheduler: Scheduler, outbox: Outbox) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._outbox = outbox
        self.in_flight: _Step | None = None
        self._replays = 0

    def step(self, for_drafts: bool) -> None:
        decoder = self._runner.decoder
        sequences = self._scheduler.next_decode(decoder.sizes[-1])
        if not sequences:
            self.drain()
            return
        forward = decoder.start([_feed(sequence) for sequence in sequences], for_drafts)
        for sequence in sequences:
            sequence.queued += 1
        if self.drain():
            draws = [self._outbox.draws(sequence)[0] for sequence in sequences]
            self.in_flight = _Step(sequences, forward, self._runner.sampler.start(draws))

    def drain(self) -> bool:
        """Read the step in flight. Returns whether it stands, as `finish` does."""
        step, self.in_flight = self.in_flight, None
        if step is None:
            return True
        if not self.finish(step.forward, step.sequences):
            return False
        self._runner.experts.promote()
        for sequence, sample in zip(step.sequences, step.samples(), strict=True):
            if sequence.queued:  # unless it has ended, or been preempted
                sequence.queued -= 1
                self._outbox.commit(sequence, sample)
        return True

    def finish(self, forward: Forward, sequences: list[Sequence]) -> bool:
        """Wait for a pass. If a pool or a disk was too late for it, undo it and all behind it, and return False."""
        decoder = self._runner.decoder
        failures = forward.row_failures()
        if failures is None and decoder.look_up:
            log.warning("The disk is slow to give rows of the look-up tables; replaying the step")
            decoder.look_up.recover()
            self._take_back(sequences)
            return False
        if not decoder.finish(forward):
            self.undo(sequences)
            return False
        self._replays = 0
        if failures:
            by_lane = {lane: failures[token] for token, lane in enumerate(forward.lanes) if token in failures}
            for sequence in [each for each in self._scheduler.running if each.decoding and each.lane in by_lane]:
                self._outbox.fail(sequence, by_lane[sequence.lane])
        return True

    def undo(self, sequences: list[Sequence]) -> None:
        """The rings' slack still holds what the undone steps read, so they only have to be run again."""
        if not self._take_back(sequences):
            return
        self._replays += 1
        if self._replays > _MOST_REPLAYS:
            raise KtliteError("The expert pools keep missing their deadline. Try `--dispatch zmq`, which has none.")
        log.warning("An expert pool missed its deadline; replaying the step")

    def _take_back(self, sequences: list[Sequence]) -> bool:
        """False if the failed pass had an expert that cannot be read, which ends its `sequences`."""
        for sequence in self._scheduler.running:
            sequence.queued = 0
        try:
            self._runner.experts.decode.recover()
        except ExpertReadError as error:
            for sequence in sequences:
                if sequence.decoding:
                    self._outbox.fail(sequence, str(error))
            return False
        return True


def _feed(sequence: Sequence) -> Feed:
    token = LATEST if sequence.queued else sequence.tokens[-1]
    return Feed(sequence.lane, sequence.computed + sequence.queued, [token])
