"""No long wait is silent. A terminal gets one line that is redrawn, and a log gets a new line every few seconds."""

import logging
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

import click

from ktlite.logs import CLEAR_LINE, WAITING

LOG_INTERVAL_S = 5.0

_REDRAW_INTERVAL_S = 0.5


class _Wait(NamedTuple):
    title: str
    detail: Callable[[], str]
    started: float

    def __str__(self) -> str:
        parts = (self.detail(), f"{time.monotonic() - self.started:.0f} s so far")
        return f"{self.title}: {', '.join(filter(None, parts))}"


_nested: ContextVar[list[_Wait] | None] = ContextVar("nested", default=None)  # this thread's waits, outermost first


@contextmanager
def waiting(title: str, detail: Callable[[], str] = lambda: "", quiet_s: float = 0) -> Iterator[None]:
    """`detail` says how far the work is, and is called from another thread. Of nested waits, the innermost is shown.

    For the outermost one's first `quiet_s`, nothing at all is written.
    """
    outer = _nested.get()
    with _reporting(quiet_s) if outer is None else nullcontext(outer) as waits:
        waits.append(_Wait(title, detail, time.monotonic()))
        try:
            yield
        finally:
            waits.pop()


def echo(line: str) -> None:
    """Prints a command's output during a wait."""
    _draw("")
    click.echo(line)


def log_wait(text: str) -> None:
    log = logging.getLogger(WAITING)
    if log.hasHandlers():
        log.info("%s", text)
    else:  # in a program that uses ktlite.LLM and has set no logging up
        click.echo(text, err=True)


@contextmanager
def _reporting(quiet_s: float) -> Iterator[list[_Wait]]:
    waits: list[_Wait] = []
    ended = threading.Event()
    shown = threading.Event()
    interval, show = (_REDRAW_INTERVAL_S, _draw) if sys.stderr.isatty() else (LOG_INTERVAL_S, log_wait)

    def report() -> None:
        pause = max(quiet_s, interval)
        while not ended.wait(pause):
            pause = interval
            shown.set()
            for innermost in waits[-1:]:
                show(str(innermost))

    reporter = threading.Thread(target=report, name="waiting", daemon=True)
    reporter.start()
    token = _nested.set(waits)
    try:
        yield waits
    finally:
        _nested.reset(token)
        ended.set()
        reporter.join()
        if shown.is_set():
            _draw("")


def _draw(text: str) -> None:
    """The cursor stays at the start of the line, so that whatever comes next takes its place."""
    if sys.stderr.isatty():
        sys.stderr.write(f"{CLEAR_LINE}{text[: shutil.get_terminal_size().columns - 1]}\r")
        sys.stderr.flush()
