"""A wait during which Triton or numba may compile, and which tells how much they have."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton
from numba.core import event

from ktlite.waiting import waiting


class _Compiled(event.Listener):
    """Counts what neither compiler found in its cache."""

    def __init__(self) -> None:
        self.count = 0

    def on_start(self, compilation: event.Event) -> None:
        pass

    def on_end(self, compilation: event.Event) -> None:
        self.count += 1

    def on_triton(self, *, cache_hit: bool, **_: Any) -> None:
        if not cache_hit:
            self.count += 1

    def describe(self) -> str:
        return f"{self.count} functions compiled" if self.count else ""


@contextmanager
def compiling(title: str) -> Iterator[None]:
    compiled = _Compiled()
    knobs = triton.knobs.compilation
    earlier = knobs.listener
    knobs.listener = compiled.on_triton
    try:
        with event.install_listener("numba:compile", compiled), waiting(title, compiled.describe):
            yield
    finally:
        knobs.listener = earlier
