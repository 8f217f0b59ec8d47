"""Follows Granite's list of calls while it is sampled."""

import re

from ktlite.family.chat.call_stream import CallStream
from ktlite.family.chat.calls import Fences, Markup
from ktlite.family.chat.follower import Follower, Waiting, require
from ktlite.family.chat.json_text import NOT_JSON, from_json
from ktlite.family.chat.reply import CALL_TOKEN
from ktlite.models.granite.call_reader import read_calls
from ktlite.models.granite.calls import TAG

_SPACE = r"[ \t\r\n]*+"
_WORD = rf'"[^"\\\x00-\x1f{CALL_TOKEN}]*+"'  # a name or a key
# Both halves of a surrogate pair must be there.
_ESCAPE = r'\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?!d[89ab])[0-9a-f]{4})'


def _spaced(*parts: str) -> re.Pattern[str]:
    return re.compile("".join(_SPACE + part for part in parts))


_OPENING = _spaced(f"({CALL_TOKEN}|{TAG})", r"(\[|(?=\{))")
_HEAD = _spaced(r"\{", '"name"', ":", f"({_WORD})", ",", '"arguments"', ":", r"\{")
_KEY_OR_END = _spaced(rf"(?:({_WORD}){_SPACE}:{_SPACE}(?=.)|\}})")
_COMMA_OR_END = _spaced("([,}])")
_END_OF_CALL = _spaced(r"\}")
_NEXT_CALL = _spaced(",", r"(?=\{)")
_QUOTE = re.compile('"')
_PIECE_OF_STRING = re.compile(rf'"|(?:[^"\\\x00-\x1f{CALL_TOKEN}]++|{_ESCAPE})++')
_PIECE_OF_VALUE = re.compile(r'[][{},"]|[^][{},"]++')


class CallFollower(Follower):
    def __init__(self, markup: Markup, stream: CallStream, first_only: bool) -> None:
        super().__init__(markup, read_calls, stream, first_only)

    def follow(self) -> Waiting[None]:
        opener, bracket = (yield from self.take(_OPENING)).groups()
        require(not self._may_be_quoted(opener))
        while True:
            start = len(self.taken)
            tool = (yield from self.take(_HEAD))[1][1:-1]
            require(tool in self.markup.tools)
            yield from self._take_arguments(tool)
            yield from self.take(_END_OF_CALL)
            call = "".join(self.taken[start:])
            yield from self.take(_NEXT_CALL)
            self.deliver(self.read_alone(f"{opener}{bracket}{call}]"))

    def _may_be_quoted(self, opener: str) -> bool:
        preceding = self.markup.preceding
        if opener == TAG:
            return bool(preceding.strip())
        fences = Fences()
        fences.read(preceding)
        return fences.inside or preceding.endswith("`")

    def _take_arguments(self, tool: str) -> Waiting[None]:
        while quoted_key := (yield from self.take(_KEY_OR_END))[1]:
            key = quoted_key[1:-1]
            self.begin_argument(tool, key, is_string=True)
            start = len(self.taken)
            if self.ahead.startswith('"'):
                types = self.markup.schema(tool).member(key).types
                require("string" in types or not types)  # or a repair may give it another type
                yield from self._take_string(send=True)
            else:
                yield from self._take_other_value()
            text = "".join(self.taken[start:])
            if (yield from self.take(_COMMA_OR_END))[1] == "}":
                return
            value = from_json(text)
            require(value is not NOT_JSON and CALL_TOKEN not in text)
            self.end_argument(value)

    def _take_string(self, send: bool) -> Waiting[None]:
        yield from self.take(_QUOTE)
        while (piece := (yield from self.take(_PIECE_OF_STRING))[0]) != '"':
            if send:
                self.add_text(from_json(f'"{piece}"'))

    def _take_other_value(self) -> Waiting[None]:
        """Up to the comma or the brace that follows it."""
        depth = 0
        while (piece := (yield from self.peek(_PIECE_OF_VALUE))[0]) not in (",", "}") or depth:
            if piece == '"':
                yield from self._take_string(send=False)
                continue
            yield from self.take(_PIECE_OF_VALUE)
            if piece in ("[", "{"):
                depth += 1
            elif piece in ("]", "}"):
                depth -= 1
                require(depth >= 0)
