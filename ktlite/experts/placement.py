"""Which experts deserve the device's slots. Plain numbers, no tensors."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ktlite.config import Promotion


class Swap(NamedTuple):
    slot: int
    victim: int
    newcomer: int


class Placement:
    """An expert's score gains one for each use and halves every `half_life` steps.

    Routing shifts within tens of tokens, so scores must forget that fast. The margin keeps an expert that is used
    once from displacing another, which saves most uploads and costs few hits.
    """

    def __init__(
        self, layers: int, per_layer: int, slots: int, settings: Promotion, usage: np.ndarray | None = None
    ) -> None:
        """`usage` is each expert's uses per token in earlier work. Without it the layers start with equal shares."""
        self._settings = settings
        self._decay = 0.5 ** (1 / settings.half_life)
        self.scores = np.zeros(layers * per_layer, np.float32)
        if usage is not None:
            self.scores[:] = usage.reshape(-1) * settings.half_life / math.log(2)
        best_first = np.lexsort((np.arange(len(self.scores)) % per_layer, -self.scores))
        self.occupants = best_first[:slots].copy()
        self.slot_of = np.full(len(self.scores), -1, np.int32)
        self.slot_of[self.occupants] = np.arange(slots)

    def observe(self, used: np.ndarray) -> None:
        """One decode step's experts, with repeats."""
        self.scores *= self._decay
        np.add.at(self.scores, used, np.float32(1))

    def warm(self, used: np.ndarray, ages: np.ndarray) -> None:
        """A prompt's experts [tokens, k], each token counted as if it had been decoded `ages` steps ago."""
        recent = ages < 4 * self._settings.half_life
        np.add.at(self.scores, used[recent], (self._decay ** ages[recent, None]).astype(np.float32))

    def swap(self, busy: Collection[int] = ()) -> list[Swap]:
        """Trade the worst residents for the best outsiders. Slots still being filled count against the limit."""
        outside = len(self.scores) - len(self.occupants)
        limit = min(self._settings.uploads_per_step - len(busy), len(self.occupants) - len(busy), outside)
        if limit <= 0:
            return []
        held = self.scores[self.occupants]
        held[list(busy)] = np.inf
        bar = held.min() + self._settings.margin
        candidates = np.flatnonzero((self.scores > bar) & (self.slot_of < 0))
        newcomers = candidates[np.argsort(-self.scores[candidates], kind="stable")[:limit]]
        weakest = np.argpartition(held, limit - 1)[:limit]
        swaps = [
            Swap(int(slot), int(self.occupants[slot]), int(newcomer))
            for slot, newcomer in zip(weakest[np.argsort(held[weakest])], newcomers, strict=False)
            if self.scores[newcomer] > held[slot] + self._settings.margin
        ]
        for slot, victim, newcomer in swaps:
            self.slot_of[victim], self.slot_of[newcomer], self.occupants[slot] = -1, slot, newcomer
        return swaps
