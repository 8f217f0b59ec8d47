"""Finds a call format's tags in a text, however a closing tag is spelt."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Literal

from ktlite.family.chat.reply import CALL_TOKEN

Level = Literal["block", "invoke", "parameter"]

# A tag up to the end of its name. Marked tags are known by their mark, even without a bracket.
_MARKED = rf"(?P<bracket></?|/|)(?P<mark>{CALL_TOKEN})(?P<slash>/?) ?"
_UNMARKED = r"(?P<bracket></?)(?P<mark>)(?P<slash>)"
_NAME = r"(?P<name>[\w:▁-]*)"
_PLAIN_CLOSER = rf"</(?P<plain>[^<>\n{CALL_TOKEN}]{{0,40}})>"

# What follows an opening tag's name: `=f>`, or ` name="f" string="true">`.
_VALUE = rf"""(?:"[^"\n{CALL_TOKEN}]*+"|'[^'\n{CALL_TOKEN}]*+'|[^\s"'<>/{CALL_TOKEN}]++)"""
_OPENER_REST = re.compile(
    rf"(?:=(?P<target>[^<>\n{CALL_TOKEN}]+))?(?P<attributes>(?: ++[a-z]++={_VALUE})*+) *+(?P<end>/?>)"
)
_RUN_ON = re.compile(rf' name="[^<\n{CALL_TOKEN}]*\n')  # a name that goes on to the end of its line
_ATTRIBUTE = re.compile(rf"([a-z]+)=({_VALUE})")
_CLOSER_REST = re.compile(rf"[^<>\n{CALL_TOKEN}]{{0,40}}>+")
_CUT_TAG = re.compile(r"<[^<>\n]*+\Z")
LIKENESS = 0.7  # of a misspelt name, by difflib's measure: `param` is still a parameter, but `para` is not


@dataclass(frozen=True, kw_only=True)
class TagFormat:
    block: str
    invoke: str = "invoke"
    parameter: str = "parameter"
    naming: str = ' name="{}"'  # what follows `invoke` or `parameter` in an opening tag
    other_blocks: tuple[str, ...] = ()  # names that the model is known to use in place of `block`
    stray_closers: tuple[str, ...] = ()  # names of other elements, whose closing tags may turn up after calls
    mark: str = ""  # the spelling of a control token in every tag: before its name, or if `nested` before it all
    gap: str = ""  # between the mark and the name
    lead: str = ""  # before a block, and not part of the reply's text
    padding: str = ""  # on each side of a value
    has_string_attribute: bool = False  # with which a parameter says whether it is a string or JSON
    block_for_each_call: bool = False
    nested: bool = False  # a parameter is an element of its own name, and so is each part of a list or an object

    @property
    def value_ending(self) -> str:
        """Where a grammar ends a value that no mark follows. It is long, so that a value may hold most XML."""
        return f"{self.padding}{self.closer('parameter')}\n<"

    def opener(self, level: Level, name: str) -> str:
        """Without any mark."""
        return f"<{self.name(level)}{self.naming.replace('{}', name)}>"

    def name(self, level: Level) -> str:
        return {"block": self.block, "invoke": self.invoke, "parameter": self.parameter}[level]

    def closer(self, level: Level) -> str:
        """As the reader sees it."""
        return f"</{CALL_TOKEN if self.mark else ''}{self.gap}{self.name(level)}>"

    def may_precede_calls(self, text: str) -> bool:
        """In a format without a lead, calls follow the text's last word. A sentence would set them off."""
        if self.lead or ends_line(text):
            return ends_line(text)
        return text[-1] not in " \t`'\"("


@dataclass(frozen=True, slots=True)
class Tag:
    start: int
    end: int
    level: Level | None  # None for a closer whose name says nothing
    closing: bool
    exact: bool = False  # spelt just as the format has it, whether or not it belongs here
    marked: bool = False  # a closer with the control token, so that it is no part of an HTML page or the like
    self_closing: bool = False
    attributes: dict[str, str] = field(default_factory=dict)
    element: str = ""  # its name as written, in a nested format

    def opens(self, level: Level) -> bool:
        return not self.closing and self.level == level

    def closes(self, level: Level) -> bool:
        return self.closing and self.exact and self.level == level


class TagFinder:
    def __init__(self, tag_format: TagFormat) -> None:
        self._format = tag_format
        self._start = re.compile(f"{_PLAIN_CLOSER}|{_MARKED if tag_format.mark else _UNMARKED}{_NAME}")
        self._openers: dict[str, Level] = dict.fromkeys((tag_format.block, *tag_format.other_blocks), "block")
        self._openers |= {tag_format.invoke: "invoke", tag_format.parameter: "parameter"}
        self._closers: dict[str, Level] = dict.fromkeys(tag_format.stray_closers, "block")
        self._closers |= self._openers
        self._mark_letters = _letters(tag_format.mark)

    def find(self, text: str, cut_off: bool) -> Iterator[Tag]:
        levels: dict[str, Level | None] = {}  # by name, since a likeness is slow to judge
        cut_tag = _CUT_TAG.search(text) if cut_off else None
        whole = text[: cut_tag.start()] if cut_tag else text
        position = 0
        while found := self._start.search(whole, position):
            tag = self._opener(found) or self._closer(found, levels)
            position = tag.end if tag else found.end()
            if tag:
                yield tag
        if cut_tag:
            yield Tag(*cut_tag.span(), None, closing=True)  # like a nameless closer, it holds nothing

    def _opener(self, found: re.Match[str]) -> Tag | None:
        level = self._openers.get(found["name"])
        if found["bracket"] != "<" or found["slash"] or level is None:
            return None
        rest = _OPENER_REST.match(found.string, found.end())
        if rest is None:
            return None if level == "block" else Tag(found.start(), _end(_RUN_ON, found), level, closing=False)
        pairs = [("name", rest["target"])] if rest["target"] else _ATTRIBUTE.findall(rest["attributes"])
        attributes = {key: _unquoted(value) for key, value in pairs}
        if level != "block" and not attributes:
            return None  # a closer without its slash
        exact = found["name"] == self._format.name(level) and (level != "block" or rest[0] == ">")
        self_closing = rest["end"] == "/>"
        return Tag(found.start(), rest.end(), level, False, exact, self_closing=self_closing, attributes=attributes)

    def _closer(self, found: re.Match[str], levels: dict[str, Level | None]) -> Tag | None:
        if found["plain"] is not None:
            end = found.end()
        elif found["bracket"] == "</" or found["slash"]:
            end = _end(_CLOSER_REST, found)
        elif found["mark"] and found.string.startswith(">", found.end()):
            end = found.end() + 1  # it lacks its slash or its bracket
        else:
            return None
        # The mark may have been spelt in ordinary tokens, or with other bars.
        letters = _letters(found["plain"] or found["name"] or "")
        name = letters.removeprefix(self._mark_letters)
        if name not in levels:
            likely = get_close_matches(name, self._closers, n=1, cutoff=LIKENESS)
            levels[name] = self._closers[likely[0]] if likely else None
        level = levels[name]
        if name and level is None and not found["mark"] and name == letters:
            return None  # some other element's
        exact = level is not None and found.string.startswith(self._format.closer(level), found.start())
        return Tag(found.start(), end, level, closing=True, exact=exact, marked=bool(found["mark"]))


def ends_line(text: str) -> bool:
    return text[-1:] in ("", "\n")


def _end(rest: re.Pattern[str], found: re.Match[str]) -> int:
    """Of a tag whose name was found, with its rest if that is there."""
    return (rest.match(found.string, found.end()) or found).end()


def _unquoted(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'" else value


def _letters(name: str) -> str:
    return re.sub(r"[^\w:]", "", name).lower()
