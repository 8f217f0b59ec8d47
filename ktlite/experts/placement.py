"""Which experts deserve the device's slots. Plain numbers, no tensors."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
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
        self,
        layers: int,
        per_layer: int,
        slots: int,
        settings: Promotion,
        usage: np.ndarray | None = None,
        fixed: int = 0,
    ) -> None:
        """`usage` is each expert's uses per token in earlier work. Without it the layers start with equal shares.

        The first `fixed` slots never change hands, because their experts have no other home.
        """
        self._settings, self.fixed = settings, fixed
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
        self.count(used)

    def count(self, used: np.ndarray) -> None:
        """Uses that are no step of their own."""
        np.add.at(self.scores, used, np.float32(1))

    def warm(self, used: np.ndarray, ages: np.ndarray) -> None:
        """A prompt's experts [tokens, k], each token counted as if it had been decoded `ages` steps ago."""
        recent = ages < 4 * self._settings.half_life
        np.add.at(self.scores, used[recent], (self._decay ** ages[recent, None]).astype(np.float32))

    def swap(self, busy: Collection[int] = ()) -> list[Swap]:
        """Trade the worst residents for the best outsiders. Slots still being filled count against the limit."""
        outside, movable = len(self.scores) - len(self.occupants), len(self.occupants) - self.fixed
        limit = min(self._settings.uploads_per_step - len(busy), movable - len(busy), outside)
        if limit <= 0:
            return []
        held = self.scores[self.occupants]
        held[: self.fixed] = held[list(busy)] = np.inf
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


def with_draft_layers(usage: np.ndarray, layers: int) -> np.ndarray:
    """A profile does not count a draft head's layers, so they start with as many slots as the average layer."""
    return np.vstack([usage, *[np.sort(usage).mean(0)] * layers])


@dataclass(frozen=True)
class Replay:
    hits: np.ndarray  # [steps, layers]: the share of each layer's choices that were resident
    choices: np.ndarray  # [steps]: how many each layer made
    uploads: np.ndarray  # [steps]: how many were decided while each step ran

    @property
    def hit_rate(self) -> float:
        return float(np.average(self.hits.mean(1), weights=self.choices))

    @property
    def uploads_per_step(self) -> float:
        return float(self.uploads.mean())


def replay(
    trace: np.ndarray | Sequence[np.ndarray],
    slots: int,
    settings: Promotion,
    usage: np.ndarray,
    *,
    drafting: Sequence[np.ndarray] = (),
    dynamic: bool = True,
    fixed: int = 0,
    copies_per_step: float = math.inf,
) -> Replay:
    """What the engine would make of a `trace` of steps [layers, choices], starting from `usage` [layers, experts].

    A draft head's layers come last in `usage`, and `drafting` has its experts before each step, numbered through all
    layers. The engine sees step n's routing while step n + 1 runs. A victim is gone from n + 2, and its slot serves the
    newcomer from n + 3, or from n + 2 if a draft pass comes before that and gives the copy time. Copies beyond
    `copies_per_step` wait for their turn, with their slots empty.
    """
    layers, per_layer = usage.shape
    placement = Placement(layers, per_layer, slots, settings, usage, fixed)
    resident = placement.slot_of >= 0
    first_of_layer = per_layer * np.arange(len(trace[0]))[:, None]
    hits, uploads = np.zeros((len(trace), len(first_of_layer))), np.zeros(len(trace), np.int32)
    copying = deque[Swap]()
    room = 0.0  # for copies in this step

    def finish_copies() -> None:
        nonlocal room
        while copying and room >= 1:
            resident[copying.popleft().newcomer], room = True, room - 1

    for step, experts in enumerate(trace):
        room = copies_per_step + (room if room < 1 else 0)  # a copy under way goes on, but idle time is lost
        if drafting and len(drafting[step]):
            placement.count(drafting[step])
            finish_copies()
        decided = placement.swap([swap.slot for swap in copying]) if dynamic and step else []
        used = first_of_layer + experts
        hits[step] = resident[used].mean(1)
        finish_copies()
        resident[[swap.victim for swap in decided]] = False
        copying.extend(decided)
        placement.observe(used.reshape(-1))
        uploads[step] = len(decided)
    return Replay(hits, np.array([experts.shape[1] for experts in trace]), uploads)
