"""Decode steps that check drafts.

Every token is drawn from the model's own logits, with the chances that it would have had anyway. A draft that equals
the token before it only makes the next row of logits usable, so drafts cannot change a reply.
"""

import operator
import time
from collections.abc import Callable
from dataclasses import dataclass

from ktlite.engine.decoding import Decoding
from ktlite.engine.outbox import Outbox
from ktlite.runner.decode import Feed
from ktlite.runner.runner import Runner
from ktlite.runner.sampler import UNREAD
from ktlite.scheduler.scheduler import Scheduler
from ktlite.scheduler.sequence import Sequence
from ktlite.speculation.drafters import Drafter, HeadDrafter, LookupDrafter, Proposal
from ktlite.speculation.policy import Policy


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


class Speculation:
    def __init__(self, runner: Runner, scheduler: Scheduler, outbox: Outbox, decoding: Decoding) -> None:
        self._runner, self._scheduler, self._outbox, self._decoding = runner, scheduler, outbox, decoding
        self.drafter: Drafter | None = None
        if runner.speculate != "off":
            self.drafter = LookupDrafter() if runner.speculate == "lookup" else HeadDrafter(runner.decoder)
        self.policy = Policy()
        self.drafted = self.accepted = 0
        self._plain_since = 0.0  # when the last plain step was queued

    def step(self) -> None:
        """A step with drafts if they promise to pay, and otherwise a plain one."""
        drafter, decoding = self.drafter, self._decoding
        running = [sequence for sequence in self._scheduler.running if sequence.decoding]
        has_room = 0 < len(running) < self._runner.decoder.sizes[-1]
        if drafter and has_room and self.policy.wants_drafts(len(running)) and any(map(drafter.may_propose, running)):
            # Drafts continue the newest token, so the host has to read it first.
            if decoding.in_flight:
                decoding.drain()
            else:
                self._check_drafts(drafter)
            return
        overlapped, before = decoding.in_flight is not None, self._plain_since
        decoding.step()
        self._plain_since = time.monotonic()
        if overlapped and decoding.in_flight:
            self.policy.record_plain(len(decoding.in_flight.sequences), self._plain_since - before)

    def _check_drafts(self, drafter: Drafter) -> None:
        started, decoder, policy = time.monotonic(), self._runner.decoder, self.policy
        sequences = self._scheduler.next_decode(decoder.sizes[-1])
        if not policy.wants_drafts(len(sequences)):  # some were set aside
            return
        proposals = drafter.propose(sequences)
        if proposals is None:
            self._decoding.undo()
            return
        drafted = time.monotonic()
        width = policy.width([proposal.confidences for proposal in proposals], decoder.sizes[-1])
        trials, row = [], 0
        for sequence, proposal in zip(sequences, proposals, strict=True):
            trials.append(_Trial(sequence, self._affordable(sequence, proposal, width), row))
            row += 1 + len(trials[-1].drafts)

        feeds = [
            Feed(each.sequence.lane, each.sequence.computed, [each.sequence.tokens[-1], *each.drafts])
            for each in trials
        ]
        forward = decoder.start(feeds)
        round_of_draws = self._start_draws(trials, row)
        if not self._decoding.finish(forward):
            return
        round_of_draws()
        while any(trial.is_open for trial in trials):
            self._start_draws(trials, row)()

        for trial, proposal in zip(trials, proposals, strict=True):
            # The last token drawn also tells, for free, whether the first unchecked draft was right.
            drawn = trial.sequence.tokens[len(trial.sequence.tokens) - trial.drawn :]
            policy.record_drafts(proposal.confidences, list(map(operator.eq, proposal.tokens, drawn)))
            self.drafted += len(trial.drafts)
            self.accepted += trial.right
        tokens = sum(trial.drawn for trial in trials)
        policy.record_step(len(trials), width, tokens, drafted - started, time.monotonic() - drafted)

    def _affordable(self, sequence: Sequence, proposal: Proposal, width: int) -> list[int]:
        """The drafts that fit the reply's limit and the free pages."""
        drafts = proposal.tokens[: min(width, sequence.request.max_tokens - sequence.generated - 1)]
        return drafts if self._scheduler.reserve(sequence, 1 + len(drafts)) else []

    def _start_draws(self, trials: list[_Trial], rows: int) -> Callable[[], None]:
        """Queue every draw that is known by now: all of a reply's, or only its next under penalties or a grammar."""
        draws, owners = [UNREAD] * rows, {}
        for trial in (each for each in trials if each.is_open):
            known = self._outbox.draws(trial.sequence, 1 + len(trial.drafts) - trial.drawn)
            for row, draw in enumerate(known, trial.first_row + trial.drawn):
                draws[row], owners[row] = draw, trial
        wait = self._runner.sampler.start(draws)

        def commit() -> None:
            samples = wait()
            for row, trial in owners.items():
                if trial.is_open:
                    trial.right += trial.drafts[trial.drawn : trial.drawn + 1] == [samples[row].token]
                    trial.drawn += 1
                    self._outbox.commit(trial.sequence, samples[row])

        return commit
