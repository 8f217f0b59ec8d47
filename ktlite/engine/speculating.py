"""Decode steps, which check drafts whenever that pays.

Every token is drawn from the model's own logits, with the random numbers that it would have had anyway. A draft
that equals the token before it only makes the next row of logits usable, so drafts cannot change a reply.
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
from ktlite.engine.speculation.policy import DraftPolicy


@dataclass
class _Check:
    """One sequence's part of a step that checks drafts."""

    sequence: Sequence
    drafts: list[int]
    first_row: int  # of the step's logits
    drawn: int = 0  # tokens
    accepted: int = 0  # drafts

    @property
    def is_open(self) -> bool:
        """Whether the next row of logits is usable: every token drawn so far was the one drafted."""
        return self.sequence.decoding and self.drawn == self.accepted

    @property
    def feed(self) -> Feed:
        return Feed(self.sequence.lane, self.sequence.computed, [self.sequence.tokens[-1], *self.drafts])


class _Draws(NamedTuple):
    owners: dict[int, _Check]  # by row
    samples: Callable[[], list[Sample]]


class _DraftedStep(NamedTuple):
    checks: list[_Check]
    forward: Forward
    draws: _Draws


class _Ahead(NamedTuple):
    """The next step's drafts, which the device makes while the host reads this step."""

    sequences: list[Sequence]
    proposals: Pending


class Speculation:
    def __init__(self, runner: Runner, scheduler: Scheduler, outbox: Outbox) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._outbox = outbox
        self._plain = Decoding(runner, scheduler, outbox)
        self.drafter: Drafter | None = None
        if runner.speculate != "off":
            self.drafter = HeadDrafter(runner, ahead=runner.state.pages.is_cuda) if runner.drafting else LookupDrafter()
        self.policy = DraftPolicy(lead_in=runner.drafting.head.window if runner.drafting else 0)
        self.drafted = 0
        self.accepted = 0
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
        drafter = self.drafter
        running = [sequence for sequence in self._scheduler.running if sequence.decoding]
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
                sequences = len(self._plain.in_flight.sequences)
                seconds = time.monotonic() - self._last_end
                self.policy.record_plain(sequences, seconds, self._misses(0, sequences))
        self._last_end = time.monotonic()

    def drain(self) -> None:
        """Leave nothing queued on the device."""
        self._plain.drain()
        ahead, self._ahead = self._ahead, None
        if ahead and ahead.proposals() is None:
            self._plain.undo(ahead.sequences)

    def _check_drafts(self, drafter: Drafter) -> None:
        decoder = self._runner.decoder
        policy = self.policy
        sequences = self._scheduler.next_decode(decoder.sizes[-1])
        if not policy.wants_drafts(len(sequences)) or (self._ahead and self._ahead.sequences != sequences):
            self.drain()  # some have ended, or been preempted
            return
        ahead, self._ahead = self._ahead, None
        started = self._last_end if ahead else time.monotonic()
        propose = ahead.proposals if ahead else partial(drafter.propose, sequences)

        step = None
        if ahead and (width := policy.settled_width(len(sequences))) is not None:
            # The step is queued before the host knows its drafts, so the device never waits.
            step = self._start_step(sequences, [[DRAFTED] * width] * len(sequences))
        proposals = propose()
        if proposals is None:
            self._plain.undo(sequences)
            return
        proposed = time.monotonic()
        best_width = policy.width([proposal.confidences for proposal in proposals], decoder.sizes[-1])
        if step is None:
            step = self._start_step(sequences, [proposal.tokens[:best_width] for proposal in proposals])
        checks, forward, draws = step
        for check, proposal in zip(checks, proposals, strict=True):
            check.drafts = proposal.tokens[: len(check.drafts)]

        # Between two checks the device would wait for this. From here the copies run beside the next draft pass.
        self._runner.experts.promote()
        if len(draws.owners) == forward.tokens and (following := drafter.propose_ahead(sequences)):
            self._ahead = _Ahead(sequences, following)
        if not self._plain.finish(forward, sequences):
            self._ahead = None
            return
        self._commit(draws)
        while any(check.is_open for check in checks):
            self._commit(self._start_draws(checks))
        self._learn(checks, proposals)
        if not all(check.drawn for check in checks):
            return  # a request has failed, so the step says nothing of what drafts gain
        drafts = forward.tokens - len(checks)
        tokens = sum(check.drawn for check in checks)
        misses = sum(self._misses(check.first_row, check.drawn) for check in checks)
        policy.record_step(len(checks), drafts, tokens, misses, proposed - started, time.monotonic() - proposed)

    def _misses(self, first_row: int, rows: int) -> int:
        return int(np.count_nonzero(self._runner.experts.last_missed[:, first_row : first_row + rows]))

    def _start_step(self, sequences: list[Sequence], drafts: list[list[int]]) -> _DraftedStep:
        """Queue a step with the drafts that fit each reply's limit and the free pages."""
        checks = []
        row = 0
        for sequence, offered in zip(sequences, drafts, strict=True):
            wanted = offered[: sequence.request.max_tokens - sequence.generated - 1]
            if not self._scheduler.reserve(sequence, 1 + len(wanted)):
                wanted = []
            checks.append(_Check(sequence, wanted, row))
            row += 1 + len(wanted)
        forward = self._runner.decoder.start([check.feed for check in checks])
        return _DraftedStep(checks, forward, self._start_draws(checks))

    def _start_draws(self, checks: list[_Check]) -> _Draws:
        """Queue every draw that is known by now: all of a reply's, or only its next under penalties or a grammar."""
        draws = [UNREAD] * sum(1 + len(check.drafts) for check in checks)
        owners = {}
        for check in (each for each in checks if each.is_open):
            known = self._outbox.draws(check.sequence, 1 + len(check.drafts) - check.drawn)
            for row, draw in enumerate(known, check.first_row + check.drawn):
                draws[row] = draw
                owners[row] = check
        return _Draws(owners, self._runner.sampler.start(draws))

    def _commit(self, draws: _Draws) -> None:
        samples = draws.samples()
        for row, check in draws.owners.items():
            if check.is_open:
                if check.drawn < len(check.drafts) and check.drafts[check.drawn] == samples[row].token:
                    check.accepted += 1
                check.drawn += 1
                self._outbox.commit(check.sequence, samples[row])

    def _learn(self, checks: list[_Check], proposals: list[Proposal]) -> None:
        for check, proposal in zip(checks, proposals, strict=True):
            # The last token drawn also tells, for free, whether the first unchecked draft was right.
            drawn = check.sequence.tokens[len(check.sequence.tokens) - check.drawn :]
            self.policy.record_drafts(proposal.confidences, list(map(operator.eq, proposal.tokens, drawn)))
            self.drafted += len(check.drafts)
            self.accepted += check.accepted
