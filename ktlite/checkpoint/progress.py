"""Progress of a long read: a bar on a terminal, and a line every few seconds in a log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

log = logging.getLogger(__name__)

_LOG_INTERVAL_S = 5


@contextmanager
def progress(title: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Gives the function to call with each count of bytes done."""
    console = Console(stderr=True)
    columns = (title, BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn())
    started = time.monotonic()
    logged = started
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=total_bytes)

        def advance(size: int) -> None:
            nonlocal logged
            bar.advance(task, size)
            if bar.disable and time.monotonic() - logged > _LOG_INTERVAL_S:
                logged = time.monotonic()
                log.info("%s: %.0f%%", title, bar.tasks[task].percentage)

        yield advance
    log.info("%s: %.2f GB in %.1f s", title, total_bytes / 2**30, time.monotonic() - started)
