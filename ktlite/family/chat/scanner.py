"""Searches a stream of text for any of several strings."""

from bisect import bisect_left
from collections.abc import Iterable


class Scanner:
    """Finds the needle that ends first, and the longest of those, however the stream is cut."""

    def __init__(self, needles: Iterable[str]) -> None:
        self._needles = sorted(set(needles))
        self._held = ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        """Returns the text that cannot belong to a needle. Once one is `found`, `flush` gives it and what follows."""
        text = self._held + text
        matches = [(at + len(needle), at, needle) for needle in self._needles if (at := text.find(needle)) >= 0]
        if matches:
            _, free, self.found = min(matches)
        else:
            free = self._first_possible_start(text)
        self._held = text[free:]
        return text[:free]

    def flush(self) -> str:
        held = self._held
        self._held = ""
        self.found = None
        return held

    def _first_possible_start(self, text: str) -> int:
        longest = max(map(len, self._needles), default=0)
        for start in range(max(0, len(text) - longest), len(text)):
            tail = text[start:]
            index = bisect_left(self._needles, tail)
            if index < len(self._needles) and self._needles[index].startswith(tail):
                return start
        return len(text)
