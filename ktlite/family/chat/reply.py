"""Splits a streamed reply into reasoning, text and calls.

Text flows until something could open a call. The rest is held and read once, when the reply ends, so the result cannot
depend on how the stream was cut. Meanwhile a follower may stream the calls, as far as that reading is certain.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

from ktlite.family.chat.call_stream import CallStream
from ktlite.family.chat.calls import Call, Markup, Reading
from ktlite.family.chat.follower import Follower
from ktlite.family.chat.reasoning import END_TOKEN, START_TOKEN, Reasoning, ReasoningMarks, ReasoningSplitter
from ktlite.family.chat.scanner import Scanner
from ktlite.server.backend import Tool

# Decoded text never holds a lone surrogate, so these can stand for things that ordinary tokens cannot spell.
START = "\ud800"  # of the answer
CALL_TOKEN = "\ud802"

_UNFINISHED_REASONING = "unfinished_reasoning"


@dataclass(frozen=True, kw_only=True)
class ReplySyntax:
    call_token: int | None  # None if calls are known by their text alone
    call_spelling: str
    openers: tuple[str, ...]  # everything with which calls may begin
    read_calls: Callable[[Markup], Reading]
    follow_calls: Callable[[Markup, CallStream, bool], Follower]  # the arguments are as in `Follower`
    reasoning: Reasoning | None = None
    tag_tokens: Mapping[int, str] = field(default_factory=dict)  # read as their spellings, even if flagged special
    shown_name: Callable[[Tool], str] = attrgetter("name")  # by which the model calls a tool

    @property
    def end_of_reasoning(self) -> int | None:
        return self.reasoning.end if self.reasoning else None


class ReplyParser:
    """`push` and `finish` return the reasoning and the text that they release."""

    def __init__(
        self,
        syntax: ReplySyntax,
        tools: Sequence[Tool],
        in_reasoning: bool,
        *,
        continued: bool = False,
        constrained: bool = False,
        stream: CallStream | None = None,
        first_call_only: bool = False,
    ) -> None:
        """A `continued` reply has begun in the prompt, and a `constrained` one follows a grammar.

        `stream` gets the calls while they are sampled, or only the first.
        """
        self._syntax = syntax
        self._tools = {syntax.shown_name(tool): tool for tool in tools}
        self._constrained = constrained
        self._stream = stream
        self._first_call_only = first_call_only
        self._follower: Follower | None = None
        self._marks = syntax.reasoning.marks if syntax.reasoning else ReasoningMarks()
        self._splitter = ReasoningSplitter(self._marks, in_reasoning, continued, constrained)
        self._scanner = Scanner(syntax.openers if tools else ())
        self._released: list[str] = []
        self._markup: list[str] = []
        self._answer_began = False
        # The answer while it is blank and follows markup, since the model may have ended its reasoning after a call.
        self._blank_answer: list[str] = []
        self.calls: list[Call] = []
        self.markers = dict(syntax.tag_tokens)  # what to push for these tokens
        if syntax.call_token is not None:
            self.markers[syntax.call_token] = CALL_TOKEN
        if syntax.reasoning:
            self.markers |= {syntax.reasoning.start: START_TOKEN, syntax.reasoning.end: END_TOKEN}

    def is_reasoning(self, token: int) -> bool:
        """Of the token that is about to be pushed."""
        is_first_mark = self._splitter.at_start and self.markers.get(token) in (START_TOKEN, END_TOKEN)
        return self._splitter.in_reasoning or is_first_mark

    def is_gap(self, text: str) -> bool:
        return self._splitter.is_gap(text)

    def push(self, text: str) -> tuple[str, str]:
        return self._release_both(*self._splitter.push(text))

    def finish(self, cut_off: bool) -> tuple[str, str]:
        reasoning, text = self._release_both(*self._splitter.flush())
        opened = bool(self._markup)
        held = self._take_held()
        markup = Markup(held, "".join(self._released), self._tools, cut_off, not self._answer_began, self._constrained)
        if self._answer_began:
            text += self._deliver(self._syntax.read_calls(markup)) if opened else held
        else:
            rest, text = self._read_reasoning(markup) if opened else (held, "")
            reasoning += rest
            if not self.calls:
                text = "".join(self._blank_answer)
        return self._spell(reasoning), self._spell(text)

    def _read_reasoning(self, markup: Markup) -> tuple[str, str]:
        """The reasoning and the text in markup that no answer follows."""
        reading = self._syntax.read_calls(markup)
        for call in reading.calls:
            call.repairs.add(_UNFINISHED_REASONING)
        if reading.ends_with_calls and all(map(markup.admit, reading.calls)):
            return self._deliver(reading), ""
        if self._marks.loose and self._splitter.in_reasoning and not self._constrained:
            # No end mark ever came, so the first call stands for it.
            reading = self._syntax.read_calls(replace(markup, in_reasoning=False))
            if reading.calls:
                reading.calls[0].repairs.add(_UNFINISHED_REASONING)
                text = self._deliver(reading)
                return text[: reading.before_calls], text[reading.before_calls :].lstrip("\n")
        return markup.text, ""

    def _deliver(self, reading: Reading) -> str:
        for call in reading.calls:
            if call.name in self._tools:
                call.name = self._tools[call.name].name
        self.calls = reading.calls
        return reading.text

    def _release_both(self, reasoning: str, answer: str) -> tuple[str, str]:
        if reasoning:
            reasoning = self._release(reasoning)
        if self._splitter.in_reasoning or self._splitter.at_start:
            return reasoning, ""
        if not self._answer_began:
            self._blank_answer.append(answer)
            if self._markup and not answer.strip():
                return reasoning, ""
            reasoning += self._spell(self._take_held())
            self._released.clear()
            self._answer_began = True
            answer = START + "".join(self._blank_answer)
        return reasoning, self._release(answer)

    def _release(self, text: str) -> str:
        if self._markup:
            self._hold(text)
            return ""
        free = self._spell(self._scanner.push(text))
        self._released.append(free)
        if self._scanner.found:
            if self._stream and self._answer_began:
                markup = Markup("", "".join(self._released), self._tools, False, False, self._constrained)
                self._follower = self._syntax.follow_calls(markup, self._stream, self._first_call_only)
            self._hold(self._scanner.flush())
        return free

    def _hold(self, text: str) -> None:
        self._markup.append(text)
        if self._follower:
            self._follower.push(text)

    def _take_held(self) -> str:
        held = "".join(self._markup) + self._scanner.flush()
        self._markup.clear()
        return held

    def _spell(self, text: str) -> str:
        return text.replace(START, "").replace(CALL_TOKEN, self._syntax.call_spelling)
