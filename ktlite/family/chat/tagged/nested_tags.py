"""Finds the tags of a format in which a mark stands before each tag, and a parameter is an element of its own name.

    §<invoke name="f">§<path>a.py§</path>§<lines>§<item>3§</item>§</lines>§</invoke>

In a value only the mark starts a tag. Between two elements there can be no value, so there a tag needs no mark.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches

from ktlite.family.chat.reply import CALL_TOKEN
from ktlite.family.chat.tagged.tags import LIKENESS, Level, Tag, TagFormat

ITEM = "item"  # the name of a list's elements

_BODY = rf"(?P<body>[^<>\n{CALL_TOKEN}]{{0,300}}+)"
_MARKED = re.compile(rf"(?P<tag>{CALL_TOKEN}(?:(?P<bracket>\s?</?|/|(?=[^<>\n]{{1,300}}+>)){_BODY}(?P<end>>?))?)")
_UNMARKED = re.compile(rf"\s*+(?P<tag>(?P<bracket></?){_BODY}(?P<end>>))")
_MOST_CLOSERS = 64  # without a mark, at the end of one value
_NAMED = re.compile(r"""(?P<element>\w+)(?: +name)?=(?P<quote>["']?)(?P<name>[^"']+)(?P=quote) *""")


class NestedTagFinder:
    def __init__(self, tag_format: TagFormat) -> None:
        self._format = tag_format
        self._levels: dict[str, Level] = dict.fromkeys((tag_format.block, *tag_format.other_blocks), "block")
        self._closers: dict[str, Level] = dict.fromkeys(tag_format.stray_closers, "block")
        self._closers |= self._levels | {tag_format.invoke: "invoke"}

    def find(self, text: str, cut_off: bool) -> Iterator[Tag]:
        levels: dict[str, Level] = {}  # of closers by name, since a likeness is slow to judge
        opened = {self._format.block, self._format.invoke}
        previous: Tag | None = None
        position = 0
        next_mark = -1
        while True:
            if next_mark < position:
                found = text.find(CALL_TOKEN, position)
                next_mark = found if found >= 0 else len(text)
            if previous and previous.opens("parameter") and not previous.self_closing:
                position = _end_of_value(text, previous, next_mark, opened)
            unmarked = _UNMARKED.match(text, position)
            tag = self._tag(unmarked, levels) if unmarked else None
            if tag is None or (tag.level == "parameter" and previous and previous.level == "block"):
                if (marked := _MARKED.match(text, next_mark)) is None:
                    return
                tag = self._tag(marked, levels)
            if previous and tag.opens("block") and self._leaves_call_open(previous) and tag.start == previous.end:
                tag = replace(tag, level="parameter")  # one that has the block's name
            if not tag.closing:
                opened.add(tag.element)
            yield tag
            previous = tag
            position = tag.end

    def _leaves_call_open(self, tag: Tag) -> bool:
        return tag.opens("invoke") or tag.element not in (self._format.block, self._format.invoke, "")

    def _tag(self, found: re.Match[str], levels: dict[str, Level]) -> Tag:
        start, end = found.span("tag")
        marked = found.string[start] == CALL_TOKEN
        bracket = (found["bracket"] or "").strip()
        body = found["body"] or ""
        exact = marked and bracket.startswith("<") and bool(found["end"])
        if "/" in bracket or not body:
            if body not in levels:
                likely = get_close_matches(body, self._closers, n=1, cutoff=LIKENESS)
                levels[body] = self._closers[likely[0]] if likely else "parameter"
            exact = exact and (levels[body] == "parameter" or body in (self._format.block, self._format.invoke))
            return Tag(start, end, levels[body], closing=True, exact=exact, marked=marked, element=body)
        self_closing = body.endswith("/")
        element = name = body.removesuffix("/").rstrip() if self_closing else body
        level = self._levels.get(element, "parameter")
        named = _NAMED.fullmatch(element) if element.startswith((self._format.invoke, self._format.parameter)) else None
        if named:
            element = named["element"]
            name = named["name"]
        if element.partition(" ")[0] == self._format.invoke and body != self._format.invoke:
            level = "invoke"
            element = self._format.invoke
        is_whole = bool(found["end"]) and (named is not None or level != "invoke")
        is_usual = {"block": element == self._format.block, "invoke": True, "parameter": named is None}[level]
        return Tag(
            start,
            end,
            level,
            closing=False,
            exact=exact and is_usual,
            marked=marked,
            self_closing=self_closing,
            attributes={"name": name} if is_whole else {},
            element=element,
        )


def _end_of_value(text: str, opener: Tag, next_mark: int, opened: set[str]) -> int:
    """At the next mark, unless the value's closer lacks its mark, or is missing before others that lack theirs."""
    if text.startswith(f"{CALL_TOKEN}</{opener.element}>", next_mark):
        return next_mark
    depth = 0  # of the value's own elements of that name, as in an XML file
    for found in re.compile(rf"<(/?){re.escape(opener.element)}[\s>]").finditer(text, opener.end, next_mark):
        depth += -1 if found[1] else 1
        if depth < 0:
            return found.start()
    value = text[opener.end : next_mark]
    for _ in range(_MOST_CLOSERS):
        before, bracket, last = value.rstrip().rpartition("</")
        name = last.removesuffix(">")
        if not bracket or name == last or name not in opened or f"<{name}" in before:
            break
        value = before
    return opener.end + len(value)
