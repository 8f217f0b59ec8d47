"""Follows calls while they are sampled, so that they can be streamed.

The reader of the whole reply decides what the calls are. A follower knows only well-formed markup, and sends only what
no later text can change, unless the call turns out cut or broken. At the first thing that is in doubt it stops for
good, and the rest is sent when the reply ends.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any, TypeVar

from ktlite.family.chat.call_stream import CallStream
from ktlite.family.chat.calls import Call, Markup, Reading, may_be_wrapper
from ktlite.family.chat.values import stays_text

Result = TypeVar("Result")
Waiting = Generator[None, None, Result]  # yields whenever it needs more text

_LOOKAHEAD = 1000  # characters that may wait to be understood, which bounds the work for each token


class InDoubt(Exception):
    """Only the whole reply can tell what the text means."""


def require(condition: object) -> None:
    if not condition:
        raise InDoubt


class Follower(ABC):
    def __init__(
        self, markup: Markup, read_calls: Callable[[Markup], Reading], stream: CallStream, first_only: bool
    ) -> None:
        """`markup` has no text yet. With `first_only`, the first call stays open until the reply ends."""
        self.markup = markup
        self.stream = stream
        self.ahead = ""  # the text that has come and has not been taken
        self.taken: list[str] = []
        self._read_calls = read_calls
        self._first_only = first_only
        self._key = ""  # of the open argument
        self._types: frozenset[str] = frozenset()
        self._is_string: bool | None = None
        self._start: str | None = ""  # of its text, until that is known to be a string
        self._steps: Waiting[None] | None = self.follow()

    @abstractmethod
    def follow(self) -> Waiting[None]:
        """From the markup's start until it raises `InDoubt`."""

    def push(self, text: str) -> None:
        if self._steps:
            self.ahead += text
            try:
                next(self._steps)
            except InDoubt:
                self._steps = None

    def peek(self, pattern: re.Pattern[str]) -> Waiting[re.Match[str]]:
        while not (found := pattern.match(self.ahead)):
            require(len(self.ahead) <= _LOOKAHEAD)
            yield
        return found

    def take(self, pattern: re.Pattern[str]) -> Waiting[re.Match[str]]:
        found = yield from self.peek(pattern)
        self.taken.append(found[0])
        self.ahead = self.ahead[found.end() :]
        return found

    def begin_argument(self, tool: str, key: str, is_string: bool | None) -> None:
        """`is_string` is the model's own word, as in `read_value`."""
        schema = self.markup.schema(tool)
        self.stream.begin(self.markup.tools[tool].name)
        require(not self.stream.has(key) and not may_be_wrapper(key, schema))
        self._key = key
        self._types = schema.member(key).types
        self._is_string = is_string
        self._start = ""

    def add_text(self, text: str) -> None:
        """To the open argument, whose text is sure to go on with this."""
        if self._start is None:
            self.stream.extend_string(self._key, text)
        elif len(self._start) <= _LOOKAHEAD:
            self._start += text
            if stays_text(self._start, self._types, self._is_string):
                self.stream.extend_string(self._key, self._start)
                self._start = None

    def end_argument(self, value: Any) -> None:
        require(self.stream.end_argument(self._key, value))

    def read_alone(self, text: str) -> Call:
        """The one call in this markup, which must need no repair: the output limit may yet forbid repairs."""
        calls = self._read_calls(replace(self.markup, text=text, preceding="", cut_off=True)).calls
        require(len(calls) == 1 and not calls[0].repairs)
        return calls[0]

    def deliver(self, call: Call) -> None:
        """A call that another follows. It must be one that is run even if their wrapper is never closed."""
        tool = self.markup.tools[call.name]
        may_be_repaired = not tool.strict and self.markup.schema(call.name).required <= call.arguments.keys()
        require(not self._first_only and (may_be_repaired or self.markup.constrained))
        self.stream.deliver(replace(call, name=tool.name))
