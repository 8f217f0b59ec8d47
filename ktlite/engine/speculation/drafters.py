"""The drafters: a model's own draft head, and look-up in the sequence itself."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from gpu_attention.tokens import STEP_TOKENS
from ktlite.engine.runner.drafting import Drafting
from ktlite.engine.runner.runner import Runner
from ktlite.engine.scheduler.sequence import Sequence

MOST_DRAFTS = STEP_TOKENS - 1


class Proposal(NamedTuple):
    tokens: list[int]
    confidences: list[float]  # the drafter's own chance that each is right, if those before it are


Pending = Callable[[], list[Proposal] | None]  # waits for what `propose` would give


class Drafter(Protocol):
    def may_propose(self, sequence: Sequence) -> bool:
        """A quick guess, made while the newest token may still be on the device."""

    def propose(self, sequences: list[Sequence]) -> list[Proposal] | None:
        """What follows each sequence's tokens. None means that a pool or a read failed the pass."""

    def propose_ahead(self, sequences: list[Sequence]) -> Pending | None:
        """The same after the step whose draws have just been queued, if the device can do that without the host."""


class HeadDrafter:
    def __init__(self, runner: Runner, ahead: bool) -> None:
        """Drafting `ahead` pays only on a device that works while the host does."""
        self._runner = runner
        self._most_ahead = self._drafting.most_sequences if ahead else 0

    @property
    def _drafting(self) -> Drafting:
        """The runner has another after each sleep."""
        assert self._runner.drafting is not None
        return self._runner.drafting

    def may_propose(self, sequence: Sequence) -> bool:
        return True

    def propose(self, sequences: list[Sequence]) -> list[Proposal] | None:
        newest = [(each.lane, each.computed, each.tokens[-1]) for each in sequences]
        at_once = self._drafting.most_sequences
        proposals: list[Proposal] = []
        for first in range(0, len(newest), at_once):
            more = _proposals(self._drafting.start(newest[first : first + at_once])())
            if more is None:
                return None
            proposals += more
        return proposals

    def propose_ahead(self, sequences: list[Sequence]) -> Pending | None:
        if len(sequences) > self._most_ahead:
            return None
        last_step = self._runner.decoder.inputs.table, self._runner.sampler.drawn
        wait = self._drafting.start([(each.lane, each.computed + 1, 0) for each in sequences], last_step)
        return lambda: _proposals(wait())


def _proposals(drafts: tuple[np.ndarray, np.ndarray] | None) -> list[Proposal] | None:
    if drafts is None:
        return None
    return [
        Proposal(tokens, list(map(_sigmoid, log_odds)))
        for tokens, log_odds in zip(drafts[0].tolist(), drafts[1].tolist(), strict=True)
    ]


def _sigmoid(log_odds: float) -> float:
    """Through tanh, which cannot overflow."""
    return 0 if math.isnan(log_odds) else (1 + math.tanh(log_odds / 2)) / 2


class LookupDrafter:
    """Proposes what followed the longest earlier match of the last tokens, which suits copying and editing."""

    _SHORTEST, _LONGEST = 3, 12  # matches, in tokens

    def __init__(self) -> None:
        self._arrays: WeakKeyDictionary[Sequence, tuple[np.ndarray, int]] = WeakKeyDictionary()

    def may_propose(self, sequence: Sequence) -> bool:
        return self._match(sequence)[1] >= self._SHORTEST

    def propose(self, sequences: list[Sequence]) -> list[Proposal]:
        proposals = []
        for sequence in sequences:
            following, length = self._match(sequence)
            # A picture's tokens only hold its place, and no reply has them.
            pictures = (span.start for span in sequence.request.spans if span.start + span.length > following)
            end = min(following + MOST_DRAFTS, next(pictures, len(sequence.tokens)))
            tokens = sequence.tokens[following:end] if length >= self._SHORTEST else []
            # Each draft that is right makes the match one longer.
            proposals.append(Proposal(tokens, [1 - 1.5 / (length + place) for place in range(len(tokens))]))
        return proposals

    def propose_ahead(self, sequences: list[Sequence]) -> None:
        """Matching is the host's work."""

    def _match(self, sequence: Sequence) -> tuple[int, int]:
        """Where the latest of the longest matches ends, and its length."""
        tokens = self._array(sequence)
        ends = np.flatnonzero(tokens[:-1] == tokens[-1]) + 1
        best = 0, 0
        for length in range(1, self._LONGEST + 1):
            if not len(ends):
                break
            best = int(ends[-1]), length
            ends = ends[ends > length]
            ends = ends[tokens[ends - length - 1] == tokens[-length - 1]]
        return best

    def _array(self, sequence: Sequence) -> np.ndarray:
        """The sequence's tokens. Only those that are new since the last call are converted."""
        if sequence not in self._arrays:
            self._arrays[sequence] = np.empty(len(sequence.request.prompt) + sequence.request.max_tokens, np.int32), 0
        array, known = self._arrays[sequence]
        array[known : len(sequence.tokens)] = sequence.tokens[known:]
        self._arrays[sequence] = array, len(sequence.tokens)
        return array[: len(sequence.tokens)]
