"""Gives out a reply's calls as events: piece by piece while they are sampled, and the rest when the reply ends."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ktlite.family.chat.calls import Call
from ktlite.family.chat.json_text import to_json
from ktlite.family.chat.tokenizer import well_formed
from ktlite.server.backend import BackendError, CallAbandoned, CallArguments, CallStart, ToolCall

CallEvent = CallStart | CallArguments | CallAbandoned

_WARNING = {"incomplete_call": "This call was cut off or malformed, and must not be run."}


@dataclass
class _OpenCall:
    start: CallStart
    pieces: list[str] = field(default_factory=list)
    keys: dict[str, None] = field(default_factory=dict)  # of the arguments so far, in order
    argument_from: int = 0  # the latest argument's first piece
    in_string: bool = False

    def is_start_of(self, call: Call) -> bool:
        return call.name == self.start.name and to_json(call.arguments).startswith("".join(self.pieces))


class CallStream:
    """The closing brace of a call's arguments is sent only when the call is known to be whole."""

    def __init__(self) -> None:
        self.delivered: list[ToolCall] = []
        self._open: _OpenCall | None = None
        self._events: list[CallEvent] = []

    def take_events(self) -> list[CallEvent]:
        events = self._events
        self._events = []
        return events

    def begin(self, name: str) -> None:
        """Unless a call is open."""
        if self._open is None:
            self._open = _OpenCall(CallStart(f"call_{secrets.token_hex(12)}", name))
            self._events.append(self._open.start)

    def has(self, key: str) -> bool:
        return key in self._call.keys

    def extend_string(self, key: str, text: str) -> None:
        opening = ""
        if not self._call.in_string:
            opening = self._begin_argument(key) + '"'
            self._call.in_string = True
        self._send(opening + to_json(text)[1:-1], key, well_formed(text))

    def end_argument(self, key: str, value: Any) -> bool:
        """Sends what is left of it. False, with nothing sent, if it does not begin with the string so far."""
        call = self._call
        if not call.in_string:
            self._send(self._begin_argument(key) + to_json(value))
            return True
        sent = "".join(call.pieces[call.argument_from :])[1:].lstrip()  # without the brace or the comma
        whole = to_json({key: value})[1:-1]
        if not whole.startswith(sent):
            return False
        call.in_string = False
        self._send(whole[len(sent) :])
        return True

    def deliver(self, call: Call) -> None:
        """It completes the open call, or else takes that one's place."""
        if self._open and not self._open.is_start_of(call):
            self.abandon()
        self.begin(call.name)
        arguments = to_json(call.arguments)
        self._send(arguments[sum(map(len, self._call.pieces)) :])
        self.delivered.append(ToolCall(id=self._call.start.id, name=call.name, arguments=arguments))
        self._open = None

    def settle(self, calls: Sequence[Call]) -> Sequence[Call]:
        """Takes all that the whole reply holds, ends the open call, and returns the calls that are left to deliver."""
        expected = [(call.name, to_json(call.arguments)) for call in calls[: len(self.delivered)]]
        if expected != [(call.name, call.arguments) for call in self.delivered]:
            raise BackendError("The rest of the reply contradicts a tool call that was already sent.")
        left = calls[len(self.delivered) :]
        if self._open and left and self._open.is_start_of(left[0]):
            self.deliver(left[0])
            return left[1:]
        self.abandon()
        return left

    def abandon(self) -> None:
        """Spoils the open call, if there is one.

        Its JSON stays unclosed. Some clients close it themselves, and of two equal keys they keep the last. So each
        argument is given again as null, with one more that no tool takes.
        """
        if (call := self._open) is None:
            return
        members = to_json(call.keys | _WARNING)[1:-1]
        closing_quote = '"' if call.in_string else ""
        self._send(f"{closing_quote}, {members}" if call.keys else "{" + members)
        self._events.append(CallAbandoned())
        self._open = None

    @property
    def _call(self) -> _OpenCall:
        assert self._open is not None
        return self._open

    def _begin_argument(self, key: str) -> str:
        call = self._call
        separator = ", " if call.keys else "{"
        call.keys[key] = None
        call.argument_from = len(call.pieces)
        return f"{separator}{to_json(key)}: "

    def _send(self, text: str, key: str | None = None, characters: str = "") -> None:
        self._call.pieces.append(text)
        self._events.append(CallArguments(text, key, characters))
