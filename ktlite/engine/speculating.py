"""Decode steps, which check drafts whenever that pays.

Every token is drawn from the model's own logits, with the chances that it would have had anyway. A draft that equals
the token before it only makes the next row of logits usable, so drafts cannot change a reply.
"""

import operator
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ktlite.engine.decoding import Decoding
from ktlite.engine.outbox import Outbox
from ktlite.engine.runner.decode import Forward
from ktlite.engine.runner.inputs import DRAFTED, Feed
from ktlite.engine.runner.runner import Runner
from ktlite.engine.runner.sampler import UNREAD, Sample
from ktlite.engine.scheduler.scheduler import Scheduler
from ktlite.engine.scheduler.sequence import Sequence
from ktlite.engine.speculation.drafters import Drafter, HeadDrafter, LookupDrafter, Pending, Proposal
from ktlite.engine.speculation.policy import Policy


@dataclass
class _Trial:
    sequence: Sequence
    drafts: list[int]
    first_row: int  # of the step's logits
    drawn: int = 0
    right: int = 0

    @property
    def is_open(self) -> bool:
        return self.sequence.decoding and self.drawn == self.right

    @property
    def feed(self) -> Feed:
        return Feed(self.sequence.lane, self.sequence.computed, [self.sequence.tokens[-1], *self.drafts])


class _Draws(NamedTuple):
    owners: dict[int, _Trial]  # by row
    samples: Callable[[], list[Sample]]


class _Ahead(NamedTuple):
    """The next step's drafts, which the device makes while the host reads this step."""

    sequences: list[Sequence]
    proposals: Pending


class Speculation:
    def __init__(self, runner: Runner, scheduler: Scheduler, outbox: Outbox) -> None:
        self._runner, self._scheduler, self._outbox = runner, scheduler, outbox
        self._plain = Decoding(runner, scheduler, outbox)
        self.drafter: Drafter | None = None
        if runner.speculate != "off":
            self.drafter = HeadDrafter(runner, ahead=runner.state.pages.is_cuda) if runner.drafting else LookupDrafter()
        self.policy = Policy(runner.drafting.head.window if runner.drafting else 0)
        self.drafted = self.accepted = 0
        self._ahead: _Ahead | None = None
        self._last_end = 0.0  # of the previous step

    @property
    def in_flight(self) -> bool:
        return bool(self._ahead or self._plain.in_flight)

    @property
    def has_work(self) -> bool:
        return self.in_flight or any(sequence.decoding for sequence in self._scheduler.running)

    def step(self) -> None:
        """A step with drafts if they promise to pay, and otherwise a plain one."""
        drafter, running = self.drafter, [sequence for sequence in self._scheduler.running if sequence.decoding]
        has_room = 0 < len(running) < self._runner.decoder.sizes[-1]
        if drafter and has_room and self.policy.wants_drafts(len(running)) and any(map(drafter.may_propose, running)):
            # Drafts continue the newest token, so the host has to read it first.
            if self._plain.in_flight:
                self.drain()
            else:
                self._check_drafts(drafter)
        elif self._ahead:
            self.drain()
        else:
            overlapped = self.in_flight
            self._plain.step(for_drafts=drafter is not None and self.policy.expects_drafts)
            if overlapped and self._plain.in_flight:
                sequences, seconds = len(self._plain.in_flight.sequences), time.monotonic() - self._last_end
                self.policy.record_plain(sequences, seconds, self._misses(0, sequences))
        self._last_end = time.monotonic()

    def drain(self) -> None:
        """Leave nothing queued on the device."""
        self._plain.drain()
        ahead, self._ahead = self._ahead, None
        if ahead and ahead.proposals() is None:
            self._plain.undo()

    def _check_drafts(self, drafter: Drafter) -> None:
        decoder, policy = self._runner.decoder, self.policy
        sequences = self._scheduler.next_decode(decoder.sizes[-1])
        if not policy.wants_drafts(len(sequences)) or (self._ahead and self._ahead.sequences != sequences):
            self.drain()  # some have ended, or been set aside
            return
        ahead, self._ahead = self._ahead, None
        started = self._last_end if ahead else time.monotonic()
        propose = ahead.proposals if ahead else partial(drafter.propose, sequences)

        width = policy.settled_width(len(sequences)) if ahead else None
        # With a settled width the step is queued before its drafts are known, and the device never waits.
        early = None if width is None else self._start_check(sequences, [[DRAFTED] * width] * len(sequences))
        proposals = propose()
        if proposals is None:
            self._plain.undo()
            return
        drafted = time.monotonic()
        best_width = policy.width([proposal.confidences for proposal in proposals], decoder.sizes[-1])
        trials, forward, draws = early or self._start_check(sequences, [each.tokens[:best_width] for each in proposals])
        for trial, proposal in zip(trials, proposals, strict=True):
            trial.drafts = proposal.tokens[: len(trial.drafts)]

        # Between two checks the device would wait for this. From here the copies run beside the next draft pass.
        self._runner.experts.promote()
        if len(draws.owners) == forward.tokens and (following := drafter.propose_ahead(sequences)):
            self._ahead = _Ahead(sequences, following)
        if not self._plain.finish(forward):
            self._ahead = None
            return
        self._commit(draws)
        while any(trial.is_open for trial in trials):
            self._commit(self._start_draws(trials))
        self._learn(trials, proposals)
        drafts, tokens = forward.tokens - len(trials), sum(trial.drawn for trial in trials)
        misses = sum(self._misses(trial.first_row, trial.drawn) for trial in trials)
        policy.record_step(len(trials), drafts, tokens, misses, drafted - started, time.monotonic() - drafted)

    def _misses(self, first_row: int, rows: int) -> int:
        return int(np.count_nonzero(self._runner.experts.last_missed[:, first_row : first_row + rows]))

    def _start_check(self, sequences: list[Sequence], drafts: list[list[int]]) -> tuple[list[_Trial], Forward, _Draws]:
        """Queue a step with the drafts that fit each reply's limit and the free pages."""
        trials, row = [], 0
        for sequence, offered in zip(sequences, drafts, strict=True):
            wanted = offered[: sequence.request.max_tokens - sequence.generated - 1]
            trials.append(_Trial(sequence, wanted if self._scheduler.reserve(sequence, 1 + len(wanted)) else [], row))
            row += 1 + len(trials[-1].drafts)
        return trials, self._runner.decoder.start([trial.feed for trial in trials]), self._start_draws(trials)

    def _start_draws(self, trials: list[_Trial]) -> _Draws:
        """Queue every draw that is known by now: all of a reply's, or only its next under penalties or a grammar."""
        draws, owners = [UNREAD] * sum(1 + len(trial.drafts) for trial in trials), {}
        for trial in (each for each in trials if each.is_open):
            known = self._outbox.draws(trial.sequence, 1 + len(trial.drafts) - trial.drawn)
            for row, draw in enumerate(known, trial.first_row + trial.drawn):
                draws[row], owners[row] = draw, trial
        return _Draws(owners, self._runner.sampler.start(draws))

    def _commit(self, draws: _Draws) -> None:
        samples = draws.samples()
        for row, trial in draws.owners.items():
            if trial.is_open:
                trial.right += trial.drafts[trial.drawn : trial.drawn + 1] == [samples[row].token]
                trial.drawn += 1
                self._outbox.commit(trial.sequence, samples[row])

    def _learn(self, trials: list[_Trial], proposals: list[Proposal]) -> None:
        for trial, proposal in zip(trials, proposals, strict=True):
            # The last token drawn also tells, for free, whether the first unchecked draft was right.
            drawn = trial.sequence.tokens[len(trial.sequence.tokens) - trial.drawn :]
            self.policy.record_drafts(proposal.confidences, list(map(operator.eq, proposal.tokens, drawn)))
            self.drafted += len(trial.drafts)
            self.accepted += trial.right
