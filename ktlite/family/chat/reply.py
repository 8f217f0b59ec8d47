"""Splits a streamed reply into reasoning, text and calls.

Text flows until something could open a call. The rest is held and read once, when the reply ends, so the result cannot
depend on how the stream was cut. Calls end a reply, so holding them delays nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ktlite.family.chat.calls import Call, Markup, Reading
from ktlite.family.chat.scanner import Scanner
from ktlite.server.backend import Tool

# Decoded text never holds a lone surrogate, so these can stand for things that ordinary tokens cannot spell.
START = "\ud800"  # of the answer
END_OF_REASONING = "\ud801"
CALL_TOKEN = "\ud802"


@dataclass(frozen=True, kw_only=True)
class ReplySyntax:
    call_token: int | None  # None if calls are known by their text alone
    call_spelling: str
    openers: tuple[str, ...]  # everything with which calls may begin
    read_calls: Callable[[Markup], Reading]
    end_of_reasoning: int | None = None


class ReplyParser:
    """`push` and `finish` return the reasoning and the text that they release."""

    def __init__(self, syntax: ReplySyntax, tools: Sequence[Tool], in_reasoning: bool) -> None:
        self._syntax = syntax
        self._tools = {tool.name: tool for tool in tools}
        self._scanner = Scanner(syntax.openers if tools else ())
        self._released: list[str] = []
        self._markup: list[str] = []
        # The answer while it is blank and follows markup, since the model may have ended its reasoning after a call.
        self._blank_answer: list[str] | None = None
        self.in_reasoning = in_reasoning
        self.calls: list[Call] = []
        # What to push for these tokens. The reasoning ends once: after that its token is spelt out like any other.
        self.markers = {} if syntax.call_token is None else {syntax.call_token: CALL_TOKEN}
        if in_reasoning and syntax.end_of_reasoning is not None:
            self.markers[syntax.end_of_reasoning] = END_OF_REASONING
        else:
            self._release(START)

    def push(self, text: str) -> tuple[str, str]:
        reasoning = ""
        if self.in_reasoning:
            thought, end, text = text.partition(END_OF_REASONING)
            reasoning = self._release(thought)
            if not end:
                return reasoning, ""
            self.in_reasoning = False
            self.markers = {token: marker for token, marker in self.markers.items() if marker != END_OF_REASONING}
            self._blank_answer = []
        if self._blank_answer is not None:
            self._blank_answer.append(text)
            if self._markup and not text.strip():
                return reasoning, ""
            reasoning += self._spell(self._take_held())
            self._released.clear()
            text = START + "".join(self._blank_answer)
            self._blank_answer = None
        return reasoning, self._release(text)

    def finish(self, cut_off: bool) -> tuple[str, str]:
        in_reasoning = self.in_reasoning or self._blank_answer is not None
        opened = bool(self._markup)
        rest = self._take_held()
        if opened:
            rest = self._read(Markup(rest, "".join(self._released), self._tools, cut_off, in_reasoning))
        if not in_reasoning:
            return "", self._spell(rest)
        return self._spell(rest), "" if self.calls else "".join(self._blank_answer or ())

    def _read(self, markup: Markup) -> str:
        reading = self._syntax.read_calls(markup)
        if markup.in_reasoning:
            for call in reading.calls:
                call.repairs.add("unfinished_reasoning")
            if not (reading.ends_with_calls and all(map(markup.admit, reading.calls))):
                return markup.text
        self.calls = reading.calls
        return reading.text

    def _release(self, text: str) -> str:
        if self._markup:
            self._markup.append(text)
            return ""
        free = self._spell(self._scanner.push(text))
        if self._scanner.found:
            self._markup.append(self._scanner.flush())
        self._released.append(free)
        return free

    def _take_held(self) -> str:
        held = "".join(self._markup) + self._scanner.flush()
        self._markup.clear()
        return held

    def _spell(self, text: str) -> str:
        return text.replace(START, "").replace(CALL_TOKEN, self._syntax.call_spelling)
