"""The scheduler's notes. A step pays for two small copies and a look at the clock."""

import time
from collections import deque
from typing import Literal

import numpy as np

from ktlite.messages import Status, Steps

_MOST_STEPS = 4096  # several seconds' worth, and they are taken twice a second


class Recorder:
    def __init__(self) -> None:
        self._experts: deque[bytes] = deque(maxlen=_MOST_STEPS)
        self._missed: deque[bytes] = deque(maxlen=_MOST_STEPS)
        self._widths: deque[int] = deque(maxlen=_MOST_STEPS)
        self._drafting: deque[bytes] = deque(maxlen=_MOST_STEPS)
        self._next_drafting = b""
        self._seconds = {"decode": 0.0, "waiting": 0.0}
        self._tokens = 0
        self._lap_start = 0.0

    def note_routing(self, experts: np.ndarray, missed: np.ndarray) -> None:
        """Both are [layers, tokens, k]."""
        self._experts.append(experts.swapaxes(0, 1).astype(np.int16, order="C").tobytes())
        self._missed.append(missed.swapaxes(0, 1).tobytes())
        self._widths.append(experts.shape[1])
        self._drafting.append(self._next_drafting)
        self._next_drafting = b""

    def note_drafting(self, experts: np.ndarray) -> None:
        self._next_drafting += experts.astype(np.int32).tobytes()

    def lap(self, kind: Literal["decode", "waiting"] | None, tokens: int) -> None:
        """Book the time since the last lap, unless `kind` is None because no reply was under way."""
        started = self._lap_start
        self._lap_start = time.perf_counter()
        if kind:
            self._seconds[kind] += self._lap_start - started
        if kind == "decode":
            self._tokens += tokens

    def take(self, resident: np.ndarray, status: Status) -> Steps | None:
        if not self._widths:
            return None
        steps = Steps(
            widths=list(self._widths),
            experts=b"".join(self._experts),
            missed=b"".join(self._missed),
            drafting=list(self._drafting),
            resident=resident.tobytes(),
            tokens=self._tokens,
            decode_seconds=self._seconds["decode"],
            waiting_seconds=self._seconds["waiting"],
            status=status,
        )
        for notes in (self._widths, self._experts, self._missed, self._drafting):
            notes.clear()
        return steps
