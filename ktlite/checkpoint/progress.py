"""Progress of a long read or write, in bytes."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ktlite.waiting import waiting

log = logging.getLogger(__name__)

_GB = 2**30


@contextmanager
def progress(title: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Gives the function to call, from any thread, with each count of bytes done."""
    done = 0
    lock = threading.Lock()

    def advance(size: int) -> None:
        nonlocal done
        with lock:
            done += size

    with observed_progress(title, total_bytes, lambda: done):
        yield advance


@contextmanager
def observed_progress(title: str, total_bytes: int, bytes_done: Callable[[], int]) -> Iterator[None]:
    """For work that does not report its bytes. `bytes_done` is called from another thread."""
    started = time.monotonic()

    def detail() -> str:
        done = min(bytes_done(), total_bytes)
        amount = f"{done / _GB:.2f} of {total_bytes / _GB:.2f} GB"
        if not done:
            return amount
        return f"{amount}, about {(time.monotonic() - started) * (total_bytes - done) / done:.0f} s left"

    with waiting(title, detail):
        yield
    log.info("%s: %.2f GB in %.1f s", title, total_bytes / _GB, time.monotonic() - started)
