"""Tells a stuck scheduler from a busy one, at no cost to its steps.

A thread in the scheduler reports where the main thread is. The server's process judges, because it can still act when
the scheduler is stopped or holds the interpreter's lock.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType
from typing import NamedTuple

import msgspec
import psutil

from ktlite.waiting import LOG_INTERVAL_S

TICK_S = 0.25

_STOPPED_S = 3
_TIMEOUTS_PER_STEP = 10  # a step that keeps moving may take this many times its stage's timeout


class Stage(NamedTuple):
    name: str
    timeout_s: float  # how long the main thread may stay on one line


_LOADING = Stage("loading", 600)
_COMPILING = Stage("compiling a kernel", 600)
_DECODE = Stage("decode", 30)
# Any thread's wait for the drive holds the step up. It has a deadline of its own, which a slow drive never misses.
_DRIVE_MODULE = "ktlite.experts.disk"
_DRIVE = Stage("waiting for the drive", 3600)
# The innermost of these modules on the stack names the stage.
STAGES = {
    "triton.compiler.compiler": _COMPILING,
    "triton.runtime.build": _COMPILING,
    "numba.core.dispatcher": _COMPILING,
    "cpu_experts.pool.pools": Stage("waiting for the expert pools", 1000),  # which have deadlines of their own
    "ktlite.engine.assembly": _LOADING,
    "ktlite.engine.sleep": _LOADING,
    "ktlite.engine.prefilling": Stage("prefill", 180),
    "ktlite.engine.decoding": _DECODE,
    "ktlite.engine.speculating": _DECODE,
    "ktlite.engine.service": Stage("scheduling", 60),
}


class Heartbeat(NamedTuple):
    stage: Stage
    place: int  # changes when the main thread moves, and when memory is filled


def heartbeat_of(frame: FrameType | None, all_threads: Iterable[FrameType] = ()) -> Heartbeat:
    if any(_module_of(each) == _DRIVE_MODULE for top in all_threads for each, _ in traceback.walk_stack(top)):
        return Heartbeat(_DRIVE, 0)
    frames = [frame for frame, _ in traceback.walk_stack(frame)]
    stage = next((STAGES[name] for name in map(_module_of, frames) if name in STAGES), _LOADING)
    # While other threads read weights, the main thread only waits.
    filled = psutil.Process().memory_info().rss >> 20 if stage is _LOADING else 0
    return Heartbeat(stage, hash((filled, *(frame.f_lasti for frame in frames))))


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def start_heartbeat(pipe: int) -> None:
    """Reports on the calling thread, one line each tick."""
    watched = threading.get_ident()

    def look() -> Heartbeat:
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # this frame would hold itself, and so keep all the others alive
        return heartbeat_of(frames.get(watched), frames.values())

    def report() -> None:
        with suppress(BrokenPipeError):
            while True:
                os.write(pipe, msgspec.json.encode(look()) + b"\n")
                time.sleep(TICK_S)

    threading.Thread(target=report, name="heartbeat", daemon=True).start()


class Watchdog:
    """Counts ticks and reads no clock, so time that the whole server spends suspended does not count."""

    def __init__(self) -> None:
        self._heartbeat = Heartbeat(_LOADING, 0)
        self._stopped_s = 0.0  # by a signal
        self._still_s = 0.0  # on one line
        self._step_s = 0.0  # in one step of the engine
        self._step_timeouts = 0.0  # the same time, in units of each tick's stage's timeout

    def tick(self, heartbeat: Heartbeat | None, *, stopped: bool, stepping: bool | None) -> str | None:
        """What is wrong, if anything. `stepping` is whether the engine's loop still turns, or None before it starts."""
        moved = heartbeat is not None and heartbeat != self._heartbeat
        self._heartbeat = heartbeat or self._heartbeat
        stage, timeout_s = self._heartbeat.stage
        self._stopped_s = self._stopped_s + TICK_S if stopped else 0
        self._still_s = 0 if moved or stepping else self._still_s + TICK_S
        if stepping is False:
            self._step_s += TICK_S
            self._step_timeouts += TICK_S / timeout_s
        else:
            self._step_s = 0
            self._step_timeouts = 0

        if self._stopped_s >= _STOPPED_S:
            return f"was frozen by a signal or a debugger for {self._stopped_s:.0f} s (stage: {stage})"
        if self._still_s >= timeout_s or self._step_timeouts >= _TIMEOUTS_PER_STEP:
            return f"was stuck for {max(self._still_s, self._step_s):.0f} s (stage: {stage})"
        return None

    def delay(self) -> str | None:
        """Every few seconds of a step that has not ended, what it is busy with. Call it after each tick."""
        if self._step_s and self._step_s % LOG_INTERVAL_S < TICK_S:
            return f"A step is taking long: {self._heartbeat.stage.name}, {self._step_s:.0f} s so far"
        return None
