"""Which experts deserve the device's slots. Plain numbers, no tensors."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ktlite.config import Promotion


class Quota(NamedTuple):
    """The slots that the layers of one size class share."""

    layers: Sequence[int]
    slots: int
    most_swaps: int | None = None  # under way at once, where each may need a spare place in RAM


class Swap(NamedTuple):
    size_class: int
    slot: int  # numbered within the class
    victim: int
    newcomer: int


class Placement:
    """An expert's score gains one for each use and halves every `half_life` steps.

    Routing shifts within tens of tokens, so scores must forget that fast. The margin keeps an expert that is used
    once from displacing another, which saves most uploads and costs few hits.
    """

    def __init__(
        self,
        quotas: Sequence[Quota],
        per_layer: int,
        settings: Promotion,
        usage: np.ndarray | None = None,
        unused: np.ndarray | None = None,
    ) -> None:
        """`usage` is each expert's uses per token in earlier work. Without it the layers start with equal shares.

        `unused` marks the numbers that no expert has.
        """
        self.quotas = quotas
        self._per_layer = per_layer
        self._settings = settings
        self._decay = 0.5 ** (1 / settings.half_life)
        class_of_layer = np.empty(sum(len(quota.layers) for quota in quotas), np.int32)
        for size_class, quota in enumerate(quotas):
            class_of_layer[list(quota.layers)] = size_class
        self._class_of = np.repeat(class_of_layer, per_layer)
        if unused is not None:
            self._class_of[unused] = -1
        self.scores = np.zeros(len(self._class_of), np.float32)
        if usage is not None:
            self.scores[:] = usage.reshape(-1) * settings.half_life / math.log(2)

        self.occupants: list[np.ndarray] = []  # of each class's slots
        self.slot_of = np.full(len(self.scores), -1, np.int32)
        for size_class, quota in enumerate(quotas):
            self.occupants.append(self._best_first(size_class)[: quota.slots])
            self.slot_of[self.occupants[-1]] = np.arange(quota.slots)

    def first_in_ram(self, size_class: int, places: int) -> np.ndarray:
        """Who starts in so many places: the best outsiders, and then the residents that would leave first."""
        best_first = self._best_first(size_class)
        is_resident = self.slot_of[best_first] >= 0
        return np.sort(np.concatenate([best_first[~is_resident], best_first[is_resident][::-1]])[:places])

    def observe(self, used: np.ndarray) -> None:
        """One decode step's experts, with repeats."""
        self.scores *= self._decay
        self.count(used)

    def count(self, used: np.ndarray) -> None:
        """Uses that are no step of their own."""
        np.add.at(self.scores, used, np.float32(1))

    def warm(self, used: np.ndarray, ages: np.ndarray) -> None:
        """A prompt's experts [tokens, k], each token counted as if it had been decoded `ages` steps ago."""
        recent = ages < 4 * self._settings.half_life
        np.add.at(self.scores, used[recent], (self._decay ** ages[recent, None]).astype(np.float32))

    def swap(self, arriving: Collection[int] = (), in_ram: np.ndarray | None = None) -> list[Swap]:
        """Trade the worst residents for the best outsiders of their class.

        The experts that are still `arriving` in their slots stay, and count against the limit on uploads.
        If `in_ram` marks some experts, only those can be promoted.
        """
        limit = self._settings.uploads_per_step - len(arriving)
        may_enter = self.slot_of < 0 if in_ram is None else (self.slot_of < 0) & in_ram
        offers = [
            swap
            for size_class in range(len(self.quotas))
            for swap in self._offers(size_class, limit, arriving, may_enter)
        ]
        swaps = sorted(offers, key=lambda swap: self.scores[swap.victim] - self.scores[swap.newcomer])[:limit]
        for size_class, slot, victim, newcomer in swaps:
            self.slot_of[victim] = -1
            self.slot_of[newcomer] = slot
            self.occupants[size_class][slot] = newcomer
        return swaps

    def _best_first(self, size_class: int) -> np.ndarray:
        """Of equal scores, each layer gets its turn."""
        experts = np.flatnonzero(self._class_of == size_class)
        return experts[np.lexsort((experts % self._per_layer, -self.scores[experts]))]

    def _offers(self, size_class: int, limit: int, arriving: Collection[int], may_enter: np.ndarray) -> list[Swap]:
        """The best swaps within one class, up to `limit`."""
        occupants = self.occupants[size_class]
        most_swaps = self.quotas[size_class].most_swaps
        busy = [self.slot_of[expert] for expert in arriving if self._class_of[expert] == size_class]
        limit = min(limit, (len(occupants) if most_swaps is None else most_swaps) - len(busy))
        if limit <= 0:
            return []
        held = self.scores[occupants]
        held[busy] = np.inf
        margin = self._settings.margin
        outsiders = np.flatnonzero((self.scores > held.min() + margin) & may_enter)
        outsiders = outsiders[self._class_of[outsiders] == size_class]
        if not len(outsiders):
            return []
        newcomers = outsiders[np.argsort(-self.scores[outsiders], kind="stable")[:limit]]
        weakest = np.argpartition(held, limit - 1)[:limit]
        return [
            Swap(size_class, int(slot), int(occupants[slot]), int(newcomer))
            for slot, newcomer in zip(weakest[np.argsort(held[weakest])], newcomers, strict=False)
            if self.scores[newcomer] > held[slot] + margin
        ]


def with_draft_layers(usage: np.ndarray, layers: int) -> np.ndarray:
    """A profile does not count a draft head's layers, so they start with as many slots as the average layer.

    The highest scores come first, since those layers may lack the last experts.
    """
    return np.vstack([usage, *[np.sort(usage).mean(0)[::-1]] * layers])
