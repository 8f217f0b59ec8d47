"""The threads that read experts from the checkpoint's files while the model is served, and waiting for them.

The watchdog takes a thread that is inside this module for one that waits for the drive.
"""

import os
from collections.abc import Callable, Collection
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ktlite.errors import CheckpointError, ExpertReadError
from ktlite.experts.host import ExpertReader, HostExperts

READERS = 8  # a thread also checks and copies what it has read, and the others keep the drive busy meanwhile

_TICK_S = 0.25
_SILENT_S = 120  # a drive that ends no read for so long is gone. The kernel itself tries for 30 s or more


class Disk:
    """Reads that somebody waits for have threads of their own, so that they pass those that are only read ahead."""

    def __init__(self, host: HostExperts, read_expert: ExpertReader, oldest_read: Callable[[], Path | None]) -> None:
        """`oldest_read` gives the file of the read that has been under way for longest, if there is one."""
        self._host = host
        self._read_expert = read_expert
        self._oldest_read = oldest_read
        # The scheduler will be confined to a few cores, and the pools' cores have nothing to do during a read.
        on_any_core = partial(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        self._now, self._ahead, self._copiers = (
            ThreadPoolExecutor(READERS, name, on_any_core) for name in ("read", "read-ahead", "copy")
        )

    def read(self, expert: int, place: int) -> Future[None]:
        return self._now.submit(self._host.load, self._read_expert, expert, place, self._copiers)

    def read_ahead(self, expert: int, place: int) -> Future[None]:
        return self._ahead.submit(self._host.load, self._read_expert, expert, place)

    def wait(self, reads: Collection[Future[None]], on_tick: Callable[[], None] | None) -> None:
        """Until all have ended, however they did. `on_tick` is called several times a second while that lasts."""
        silent_s = 0.0  # counted in ticks, so that time for which the whole server is suspended does not count
        while unfinished := futures.wait(reads, _TICK_S).not_done:
            silent_s = silent_s + _TICK_S if len(unfinished) == len(reads) else 0
            if silent_s >= _SILENT_S:
                file = self._oldest_read() or "the model"
                raise ExpertReadError(f"The drive that holds {file} has not answered for {_SILENT_S} s.")
            reads = unfinished
            if on_tick:
                on_tick()

    def require(self, reads: Collection[Future[None]], on_tick: Callable[[], None] | None) -> None:
        """As `wait`, and raises if any has failed."""
        self.wait(reads, on_tick)
        try:
            for read in reads:
                read.result()
        except CheckpointError as error:
            raise ExpertReadError(f"An expert could not be read from the model's files. {error}") from error

    def close(self) -> None:
        for threads in (self._now, self._ahead, self._copiers):
            threads.shutdown(cancel_futures=True)
