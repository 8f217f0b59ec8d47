"""Reads the DSML at the end of a reply, repairing what can be repaired without a guess."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from ktlite.family.chat.calls import Call, Markup, Reading, properties
from ktlite.family.chat.reply import CALL_TOKEN, START
from ktlite.models.deepseek_v4.dsml import CALLS_LEAD, SPELLING
from ktlite.models.deepseek_v4.dsml_values import read_value

OPENERS = tuple(CALLS_LEAD[skipped:] + CALL_TOKEN for skipped in range(len(CALLS_LEAD)))

_TAG = re.compile(
    rf"<(?P<closing>/?){CALL_TOKEN}(?P<name>[a-z_]*)"
    rf'(?:(?P<attributes>(?: +[a-z]+="[^"\n{CALL_TOKEN}]*")*) *(?P<end>/?>))?'  # absent from a tag that runs on
)
_ATTRIBUTE = re.compile(r'([a-z]+)="([^"]*)"')
_WRAPPER = "tool_calls"
_WRAPPERS = (_WRAPPER, "toolcalls", "tool", "function_calls")
_FENCE = "```"

Tag = re.Match[str]


@dataclass
class _Element:
    kind: Literal["open", "close", "invoke", "prose"]
    start: int
    end: int
    call: Call | None = None  # of an invoke that is not broken
    repairs: set[str] = field(default_factory=set)  # of a wrapper's tag


def read_calls(markup: Markup) -> Reading:
    elements = list(_Elements(markup))
    _note_wrapper_repairs(elements, markup.cut_off)
    texts: list[str] = []
    calls: list[Call] = []
    kept_from = counted_to = 0
    fences = markup.preceding.count(_FENCE)
    for run, ends_reply in _runs(elements):
        fences += markup.text.count(_FENCE, counted_to, run[0].start)
        counted_to = run[-1].end
        if _is_quoted(run, markup, fences % 2 == 1, ends_reply):
            continue
        invokes = [element for element in run if element.kind == "invoke"]
        admitted = [element.call for element in invokes if element.call and markup.admit(element.call)]
        if admitted:
            calls += admitted
            texts.append(markup.text[kept_from : run[0].start].removesuffix("\n").removesuffix("\n"))
            runnable = set(map(id, admitted))
            texts += [markup.text[each.start : each.end] for each in invokes if id(each.call) not in runnable]
            kept_from = run[-1].end
    tail = markup.text[kept_from:]
    ends_with_calls = bool(calls) and not tail.strip()
    return Reading("".join(texts) + ("" if ends_with_calls else tail), calls, ends_with_calls)


def _runs(elements: list[_Element]) -> Iterator[tuple[list[_Element], bool]]:
    """Each stretch of markup between prose, and whether it ends the reply."""
    run: list[_Element] = []
    for element in elements:
        if element.kind != "prose":
            run.append(element)
        elif run:
            yield run, False
            run = []
    if run:
        yield run, True


def _is_quoted(run: list[_Element], markup: Markup, fenced: bool, ends_reply: bool) -> bool:
    """Real calls end a reply. Prose may follow only a wrapped block that starts a line outside any code fence."""
    if markup.in_reasoning and not ends_reply:
        return True  # a call that the model only considered
    if fenced:
        return not ends_reply or markup.cut_off or (run[-1].kind == "invoke" and run[-1].call is None)
    before = markup.text[run[0].start - 1] if run[0].start else markup.preceding[-1:]
    return not ends_reply and not (run[0].kind == "open" and before in ("", "\n", START))


def _note_wrapper_repairs(elements: list[_Element], cut_off: bool) -> None:
    opening: _Element | None = None
    inside: list[Call] = []
    for element in elements:
        if element.call:
            element.call.repairs |= opening.repairs if opening else {"missing_wrapper"}
            inside += [element.call] if opening else []
        elif element.kind in ("open", "close"):
            for call in inside:
                call.repairs |= element.repairs if element.kind == "close" else {"unclosed_wrapper"}
            opening, inside = (element if element.kind == "open" else None), []
    for call in [] if cut_off else inside:
        call.repairs.add("unclosed_wrapper")


class _Elements:
    """Cuts markup into wrapper tags, invokes and prose. Whitespace between them belongs to none."""

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._text = markup.text
        self._tags = list(_TAG.finditer(markup.text))
        self._closers = _pair_parameters(self._tags)

    def __iter__(self) -> Iterator[_Element]:
        position = index = 0
        while index < len(self._tags):
            tag = self._tags[index]
            if _opens(tag, "invoke"):
                element, index = self._invoke(index)
            elif _is_wrapper(tag):
                repairs = set() if tag["name"] == _WRAPPER else {"misnamed_wrapper"}
                element, index = _Element("close" if tag["closing"] else "open", *tag.span(), None, repairs), index + 1
            else:
                index = self._closers.get(index, index) + 1
                continue
            yield from self._prose(position, element.start)
            yield element
            position = element.end
        yield from self._prose(position, len(self._text))

    def _prose(self, start: int, end: int) -> Iterator[_Element]:
        if self._text[start:end].strip():
            yield _Element("prose", start, end)

    def _invoke(self, first: int) -> tuple[_Element, int]:
        """The element, and the index of the tag after it."""
        opening = self._tags[first]
        name = _attributes(opening).get("name")
        call = Call(name, {}) if name else None
        if call and opening["end"] == "/>":
            call.repairs.add("self_closing_invoke")
            return _Element("invoke", *opening.span(), call), first + 1
        position, index = opening.end(), first + 1
        while index < len(self._tags):
            tag = self._tags[index]
            if self._text[position : tag.start()].strip():
                call = None
            if _closes(tag, "invoke"):
                return _Element("invoke", opening.start(), tag.end(), call), index + 1
            if _opens(tag, "invoke") or _is_wrapper(tag):
                if self._markup.cut_off:  # what follows may be quoted in a value that never got to close
                    break
                return _Element("invoke", opening.start(), tag.start()), index
            if not (call and self._add_parameter(call, index)):
                call = None
            position = self._tags[self._closers[index]].end() if index in self._closers else self._next_start(index)
            index = self._closers.get(index, index) + 1
        return _Element("invoke", opening.start(), len(self._text)), len(self._tags)

    def _add_parameter(self, call: Call, index: int) -> bool:
        tag = self._tags[index]
        attributes = _attributes(tag)
        name = attributes.get("name")
        if not _opens(tag, "parameter") or tag["end"] != ">" or name is None or name in call.arguments:
            return False
        if index in self._closers:
            text = self._text[tag.end() : self._tags[self._closers[index]].start()]
        else:
            text = self._text[tag.end() : self._next_start(index)].removesuffix("\n")
            call.repairs.add("unclosed_parameter")
            if CALL_TOKEN in text:  # most likely a mangled closing tag
                return False
        tool = self._markup.tools.get(call.name)
        schema = properties(tool.parameters).get(name) if tool else None
        call.arguments[name], repaired = read_value(
            text.replace(CALL_TOKEN, SPELLING), attributes.get("string"), schema
        )
        if repaired:
            call.repairs.add("value_type")
        return True

    def _next_start(self, index: int) -> int:
        return self._tags[index + 1].start() if index + 1 < len(self._tags) else len(self._text)


def _pair_parameters(tags: list[Tag]) -> dict[int, int]:
    """Maps the index of a parameter's tag to that of its closing tag. Pairs nest, because a value may quote markup."""
    closers: dict[int, int] = {}
    unclosed: list[int] = []
    for index, tag in enumerate(tags):
        if _opens(tag, "parameter"):
            unclosed.append(index)
        elif _closes(tag, "parameter") and unclosed:
            closers[unclosed.pop()] = index
    return closers


def _opens(tag: Tag, name: str) -> bool:
    return tag["name"] == name and not tag["closing"]


def _closes(tag: Tag, name: str) -> bool:
    return tag["name"] == name and bool(tag["closing"] and tag["end"])


def _is_wrapper(tag: Tag) -> bool:
    return tag["name"] in _WRAPPERS and bool(tag["end"])


def _attributes(tag: Tag) -> dict[str, str]:
    return dict(_ATTRIBUTE.findall(tag["attributes"] or ""))
