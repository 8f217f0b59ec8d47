"""Finds where a streamed reply's reasoning begins and ends."""

import re
from dataclasses import dataclass

from ktlite.family.chat.scanner import Scanner

# Decoded text never holds a lone surrogate, so these can stand for the two marks' own tokens.
START_TOKEN = "\ud803"
END_TOKEN = "\ud804"

_BEFORE_A_MENTION = re.compile(r"""(\w |(^|\s)[`'"(]+)\Z""")
_LINE_CHARACTERS = 200  # how far back to look for signs of a mention


@dataclass(frozen=True, kw_only=True)
class ReasoningMarks:
    start: str = "<think>"
    end: str = "</think>"
    padding: str = ""  # on each side of the reasoning
    gap: str = ""  # between the end mark and the answer
    # Whatever the prompt ends with, the model may begin with either mark, spell one in ordinary tokens, or go from its
    # reasoning straight to a call.
    loose: bool = False


@dataclass(frozen=True)
class Reasoning:
    """The marks, and their tokens."""

    marks: ReasoningMarks
    start: int
    end: int


class ReasoningSplitter:
    """`push` and `flush` return the reasoning and the answer that they release, without marks or their white space."""

    def __init__(self, marks: ReasoningMarks, in_reasoning: bool, continued: bool, constrained: bool) -> None:
        self._marks = marks
        self._starts = [START_TOKEN]
        self._ends = [END_TOKEN]
        if marks.loose and not constrained:  # a grammar knows the marks by their tokens alone
            self._starts.append(marks.start)
            self._ends.append(marks.end)
        self._scanner = Scanner([*self._ends, *(marks.padding + end for end in self._ends)])
        self._skipping = ""  # what is dropped if it comes next
        self._line = ""  # the end of the reasoning's last line
        self._first: str | None = None  # the reply so far, while a mark may still lead it
        if marks.loose and not continued:
            self._first = ""
        self.in_reasoning = in_reasoning

    @property
    def at_start(self) -> bool:
        return self._first is not None

    def is_gap(self, text: str) -> bool:
        """Whether the text, pushed next, would only be white space between the reasoning and the answer."""
        return not self.in_reasoning and self._skipping.startswith(text)

    def push(self, text: str) -> tuple[str, str]:
        if self._first is not None:
            text = self._without_first_mark(self._first + text)
        reasoning: list[str] = []
        while self.in_reasoning and (text := self._skip(text)):
            reasoning.append(self._note(self._scanner.push(text)))
            end = self._scanner.found
            if end is None:
                return "".join(reasoning), ""
            text = self._scanner.flush().removeprefix(end)
            if end == self._marks.end and self._is_mentioned():
                reasoning.append(self._note(end))
            else:
                self._end_reasoning()
        return "".join(reasoning), self._spell(self._skip(text))

    def flush(self) -> tuple[str, str]:
        held = self._spell((self._first or "") + self._scanner.flush())
        self._first = None
        return (held, "") if self.in_reasoning else ("", held)

    def _without_first_mark(self, text: str) -> str:
        """Nothing, until it is known whether the reply begins with a mark."""
        words = text.lstrip()
        self._first = None
        for mark in self._starts:
            if words.startswith(mark):
                self.in_reasoning = True
                self._skipping = self._marks.padding
                return words.removeprefix(mark)
        for mark in self._ends:
            if words.startswith(mark):
                self._end_reasoning()
                return words.removeprefix(mark)
        if any(mark.startswith(words) for mark in (*self._starts, *self._ends)):
            self._first = text
            return ""
        return text

    def _end_reasoning(self) -> None:
        self.in_reasoning = False
        self._skipping = self._marks.gap

    def _is_mentioned(self) -> bool:
        """Whether an end mark in ordinary tokens is only talked about, as when the model copies it from a file."""
        return self._marks.start in self._line or bool(_BEFORE_A_MENTION.search(self._line))

    def _note(self, reasoning: str) -> str:
        reasoning = self._spell(reasoning)
        self._line = (self._line + reasoning).rpartition("\n")[2][-_LINE_CHARACTERS:]
        return reasoning

    def _skip(self, text: str) -> str:
        while self._skipping and text:
            if text[0] == self._skipping[0]:
                text = text[1:]
                self._skipping = self._skipping[1:]
            else:
                self._skipping = ""
        return text

    def _spell(self, text: str) -> str:
        """The reasoning begins and ends once. Anywhere else its tokens are spelt out like any other."""
        return text.replace(START_TOKEN, self._marks.start).replace(END_TOKEN, self._marks.end)
