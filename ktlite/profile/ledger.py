"""Adds the scheduler's notes up into a profile, in bounded memory."""

from collections import deque
from itertools import chain, zip_longest

import numpy as np

from ktlite.experts.placement import with_draft_layers
from ktlite.messages import Steps
from ktlite.profile.format import Profile, Stretch
from ktlite.profile.what_if import Window, what_if

LEAST_TOKENS = 128  # the counts grow by at least this many tokens at a time, so that they single none out

_REPLAYED_STEPS = 1024
_SHORTEST_STRETCH = 32
_MOST_STRETCHES = 128


class Ledger:
    def __init__(self, profile: Profile) -> None:
        """`profile` has earlier runs' usage and an empty run, and grows in place."""
        self.profile = profile
        shape = profile.shape
        self._first_of_layer = np.arange(shape.layers)[:, None] * shape.experts
        self._uncounted = np.zeros((shape.layers, shape.experts), np.int64)
        self._uncounted_tokens = 0
        self._stretch = Stretch()
        self._stretch_tokens = _SHORTEST_STRETCH
        self._windows: deque[Window] = deque()
        self._draft_layers = 0
        # What a replay starts from: the usage that placed the experts, and then that of the steps it no longer covers.
        self._tokens_before = profile.usage.tokens
        self._counts_before = profile.usage.per_token(shape) * profile.usage.tokens

    def add(self, steps: Steps) -> None:
        shape = self.profile.shape
        run = self.profile.run
        status = steps.status
        experts = np.frombuffer(steps.experts, np.int16).reshape(-1, shape.layers, shape.top_k).clip(0)
        missed = np.frombuffer(steps.missed, bool).reshape(experts.shape)
        resident = np.frombuffer(steps.resident, bool).reshape(-1, shape.experts)
        hits = (~missed).sum((0, 2))
        distinct = self._distinct_misses(experts, missed, steps.widths)

        promotions = status.promotions - run.promotions
        disk_hits = status.expert_disk_hits - run.disk_hits
        self._extend_timeline(Stretch(len(experts), int(hits.sum()), promotions))
        run.steps += len(steps.widths)
        run.routed += len(experts)
        run.layer_hits = _added(run.layer_hits, hits.tolist())
        run.misses = _added(run.misses, np.bincount(distinct).tolist())
        run.tokens = steps.tokens
        run.decode_seconds = steps.decode_seconds
        run.waiting_seconds = steps.waiting_seconds
        run.promotions = status.promotions
        run.disk_hits = status.expert_disk_hits
        run.disk_seconds = status.disk_seconds
        run.saved_seconds = status.saved_seconds
        run.drafted = status.drafted_tokens
        run.accepted = status.accepted_tokens

        self._draft_layers = len(resident) - shape.layers
        self._count(experts, resident[: shape.layers])
        drafting = [np.frombuffer(each, np.int32) for each in steps.drafting]
        self._slide(
            Window(experts, steps.widths, drafting, int(missed.sum()), int(distinct.sum()), promotions, disk_hits)
        )

    def predict(self) -> None:
        """Slow: about a second for a large model."""
        if self.profile.run.routed >= _SHORTEST_STRETCH:
            experts, widths, drafting, *totals = zip(*self._windows, strict=True)
            window = Window(np.concatenate(experts), [*chain(*widths)], [*chain(*drafting)], *map(sum, totals))
            usage = with_draft_layers(self._counts_before / max(self._tokens_before, 1), self._draft_layers)
            self.profile.run.what_if = what_if(window, self.profile.setup, usage)

    def _distinct_misses(self, experts: np.ndarray, missed: np.ndarray, widths: list[int]) -> np.ndarray:
        """For each layer of each step."""
        layers, per_layer = self._uncounted.shape
        first_of_step = np.repeat(np.arange(len(widths)), widths)[:, None, None] * layers * per_layer
        distinct = np.unique((first_of_step + self._first_of_layer + experts)[missed])
        return np.bincount(distinct // per_layer, minlength=len(widths) * layers)

    def _uses(self, experts: np.ndarray) -> np.ndarray:
        numbers = (self._first_of_layer + experts).reshape(-1)
        return np.bincount(numbers, minlength=self._uncounted.size).reshape(self._uncounted.shape)

    def _count(self, experts: np.ndarray, resident: np.ndarray) -> None:
        self._uncounted += self._uses(experts)
        self._uncounted_tokens += len(experts)
        if self._uncounted_tokens < LEAST_TOKENS:
            return
        # With the model's table, even a sum over such a layer could be solved for the tokens in it.
        usage = self.profile.usage
        tables = self.profile.shape.table_layers
        self._uncounted[:tables] = 0
        usage.tokens += self._uncounted_tokens
        usage.counts = (self._uncounted + usage.counts).tolist()
        usage.resident = [[] if layer < tables else np.flatnonzero(row).tolist() for layer, row in enumerate(resident)]
        self._uncounted[:] = self._uncounted_tokens = 0

    def _slide(self, newest: Window) -> None:
        self._windows.append(newest)
        spare = sum(len(window.widths) for window in self._windows) - _REPLAYED_STEPS
        while len(self._windows[0].widths) <= spare:
            oldest = self._windows.popleft()
            spare -= len(oldest.widths)
            if self.profile.setup.dynamic:  # a static placement learns nothing
                self._counts_before += self._uses(oldest.experts)
                self._tokens_before += len(oldest.experts)

    def _extend_timeline(self, more: Stretch) -> None:
        self._stretch = _joined(self._stretch, more)
        if self._stretch.routed < self._stretch_tokens:
            return
        timeline = self.profile.run.timeline
        timeline.append(self._stretch)
        self._stretch = Stretch()
        if len(timeline) == _MOST_STRETCHES:
            timeline[:] = map(_joined, timeline[::2], timeline[1::2])
            self._stretch_tokens = sum(stretch.routed for stretch in timeline) // len(timeline)


def _added(totals: list[int], more: list[int]) -> list[int]:
    return [sum(pair) for pair in zip_longest(totals, more, fillvalue=0)]


def _joined(first: Stretch, second: Stretch) -> Stretch:
    return Stretch(first.routed + second.routed, first.hits + second.hits, first.promotions + second.promotions)
