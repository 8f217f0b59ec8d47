"""The drafters: a model's own draft head, and look-up in the sequence itself."""

import math
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from ktlite.layers.state import RING_SLACK
from ktlite.runner.decode import Decoder, Feed
from ktlite.scheduler.sequence import Sequence

MOST_DRAFTS = RING_SLACK // 2 - 1


class Proposal(NamedTuple):
    tokens: list[int]
    confidences: list[float]  # the drafter's own chance that each is right, if those before it are


class Drafter(Protocol):
    def may_propose(self, sequence: Sequence) -> bool:
        """A quick guess, made while the newest token may still be on the device."""

    def propose(self, sequences: list[Sequence]) -> list[Proposal] | None:
        """What follows each sequence's tokens. None means that an expert pool missed its deadline."""


class HeadDrafter:
    def __init__(self, decoder: Decoder) -> None:
        assert decoder.head is not None
        self._decoder, self._head = decoder, decoder.head

    def may_propose(self, sequence: Sequence) -> bool:
        return True

    def propose(self, sequences: list[Sequence]) -> list[Proposal] | None:
        feeds = [Feed(each.lane, each.computed, self._head.inputs(each.tokens[-1])) for each in sequences]
        at_once, proposals = self._decoder.draft_sizes[-1] // self._head.width, list[Proposal]()
        for first in range(0, len(feeds), at_once):
            drafts = self._decoder.draft(feeds[first : first + at_once])
            if drafts is None:
                return None
            chances = (1 + np.tanh(np.nan_to_num(drafts[1], nan=-math.inf) / 2)) / 2
            proposals += map(Proposal, drafts[0].astype(int).tolist(), chances.tolist())
        return proposals


class LookupDrafter:
    """Proposes what followed the longest earlier match of the last tokens, which suits copying and editing."""

    _SHORTEST, _LONGEST = 3, 12

    def __init__(self) -> None:
        self._arrays: WeakKeyDictionary[Sequence, tuple[np.ndarray, int]] = WeakKeyDictionary()

    def may_propose(self, sequence: Sequence) -> bool:
        return self._match(sequence)[1] >= self._SHORTEST

    def propose(self, sequences: list[Sequence]) -> list[Proposal]:
        proposals = []
        for sequence in sequences:
            following, length = self._match(sequence)
            tokens = sequence.tokens[following : following + MOST_DRAFTS] if length >= self._SHORTEST else []
            # Each draft that is right makes the match one longer.
            proposals.append(Proposal(tokens, [1 - 1.5 / (length + place) for place in range(len(tokens))]))
        return proposals

    def _match(self, sequence: Sequence) -> tuple[int, int]:
        """Where the latest of the longest matches ends, and its length."""
        tokens = self._array(sequence)
        ends, best = np.flatnonzero(tokens[:-1] == tokens[-1]) + 1, (0, 0)
        for length in range(1, self._LONGEST + 1):
            if not len(ends):
                break
            best = int(ends[-1]), length
            ends = ends[ends > length]
            ends = ends[tokens[ends - length - 1] == tokens[-length - 1]]
        return best

    def _array(self, sequence: Sequence) -> np.ndarray:
        request = sequence.request
        array, known = self._arrays.get(sequence) or (np.empty(len(request.prompt) + request.max_tokens, np.int32), 0)
        array[known : len(sequence.tokens)] = sequence.tokens[known:]
        self._arrays[sequence] = array, len(sequence.tokens)
        return array[: len(sequence.tokens)]
