"""Reads Granite's list of calls, whichever closing brace, bracket or tag is missing, wrong or spare."""

import re
from dataclasses import dataclass
from typing import Any

from ktlite.family.chat.calls import SPARE_CLOSER, Call, Fences, Markup, Reading
from ktlite.family.chat.json_text import from_json
from ktlite.family.chat.reply import CALL_TOKEN, START
from ktlite.family.chat.values import read_value
from ktlite.models.granite.calls import TAG

OPENERS = (CALL_TOKEN, TAG, START + "[{", START + '{"')

_OPENING = re.compile(rf"(?P<opener>{CALL_TOKEN}|{TAG}|{START})\s*+(?P<bracket>\[?)\s*+")
_CLOSING_TAG = r"<[/|]*tool[ _]?calls?[/|]*>|</\w{0,20}>"
_CLOSERS = re.compile(rf"(?:\s*+(?:[\]}})]|,(?=\s*+\])|(?:{_CLOSING_TAG}|{CALL_TOKEN})(?!\s*+\[?\s*+\{{)))*+")
_BETWEEN_ITEMS = re.compile(rf"(?:[\s,\[]|{CALL_TOKEN}|{TAG})*+")
_JSON_TOKEN = re.compile(r'\s*+("(?:[^"\\]++|\\.)*+"|[\w.+-]++|[][{}:,])', re.DOTALL)
_CLOSER_OF = {"{": "}", "[": "]"}


@dataclass
class _Item:
    call: Call | None
    text: str


def read_calls(markup: Markup) -> Reading:
    text = markup.text
    texts: list[str] = []
    calls: list[Call] = []
    fences = Fences()
    fences.read(markup.preceding)
    kept_from = 0
    position = 0
    while opening := _OPENING.search(text, position):
        fences.read(text[position : opening.start()])
        items, position = _read_list(markup, opening)
        ends_reply = position == len(text)
        if not ends_reply and _is_quoted(markup, opening, fences.inside):
            continue
        admitted, refused = _admit(markup, items)
        is_empty = opening["bracket"] and text.startswith("]", opening.end())
        if admitted or (is_empty and not items):
            calls += admitted
            texts += [text[kept_from : opening.start()], *refused]
            kept_from = position
    return Reading("".join(texts) + text[kept_from:], calls, kept_from == len(text))


def _is_quoted(markup: Markup, opening: re.Match[str], fenced: bool) -> bool:
    """For a list that prose follows. The call token means a call wherever it stands, unless it is set as code."""
    if opening["opener"] == CALL_TOKEN:
        before = markup.text[opening.start() - 1] if opening.start() else markup.preceding[-1:]
        return fenced or before == "`"
    return opening["opener"] == START or opening.start() > 0 or bool(markup.preceding.strip())


def _admit(markup: Markup, items: list[_Item]) -> tuple[list[Call], list[str]]:
    """The calls that may be run, and the text of the other items."""
    admitted: list[Call] = []
    refused: list[str] = []
    for item in items:
        if item.call and markup.admit(item.call):
            _retype(item.call, markup)
            admitted.append(item.call)
        else:
            refused.append(item.text)
    return admitted, refused


def _retype(call: Call, markup: Markup) -> None:
    for name, value in call.arguments.items():
        if isinstance(value, str) and markup.may_repair(call):
            types = markup.schema(call.name).member(name).types
            call.arguments[name], retyped = read_value(value, types, is_string=True)
            if retyped:
                call.repairs.add("value_type")


def _read_list(markup: Markup, opening: re.Match[str]) -> tuple[list[_Item], int]:
    """Its items, and where it ends. A list that follows at once counts as part of it."""
    text = markup.text
    items: list[_Item] = []
    closers = ""
    start = opening.end()
    end = _skip(_CLOSERS, text, start) if text.startswith("]", start) else start
    while found := _read_object(text, start):
        stop, missing = found
        after_closers = _skip(_CLOSERS, text, stop)
        following = _skip(_BETWEEN_ITEMS, text, after_closers)
        if "," in text[after_closers:following] and text.startswith('"', following):
            break  # a stray closer ended the call early, and more of its arguments follow
        closers = text[stop:after_closers]
        call = _to_call(from_json(text[start:stop] + missing)) if CALL_TOKEN not in text[start:stop] else None
        if call:
            call.repairs |= _closer_repairs(missing, closers)
        items.append(_Item(call, text[start:stop]))
        end = following if text.startswith("{", following) or following == len(text) else after_closers
        start = following
    repairs = {"missing_call_token"} if opening["opener"] == START else set()
    if not opening["bracket"] or (start == len(text) and "]" not in closers and not markup.cut_off):
        repairs.add("missing_bracket")
    for item in items:
        if item.call:
            item.call.repairs |= repairs
    return items, end


def _read_object(text: str, start: int) -> tuple[int, str] | None:
    """Where the object that begins here ends, and the closers that it lacks. None if it is cut short in a member.

    JSON's own parser would do for a whole object, but each of its errors costs a pass over all the text before it.
    """
    if not text.startswith("{", start):
        return None
    closers: list[str] = []
    position = start
    previous = ""
    before_previous = start
    while token := _JSON_TOKEN.match(text, position):
        symbol = token[1]
        begins_next_call = symbol == "{" and closers[-1:] == ["}"] and previous != ":"
        if begins_next_call or (symbol in ("}", "]") and symbol != closers[-1]):
            return before_previous if previous == "," else position, "".join(reversed(closers))
        if symbol in _CLOSER_OF:
            closers.append(_CLOSER_OF[symbol])
        elif symbol in ("}", "]"):
            closers.pop()
            if not closers:
                return token.end(), ""
        before_previous = position
        position = token.end()
        previous = symbol
    # With nothing to close it, a number may have lost digits, and an inner value members.
    ends_argument = len(closers) == 2 and previous.endswith('"')
    if previous in ("}", "]") or ends_argument or _skip(_CLOSERS, text, position) > position:
        return position, "".join(reversed(closers))
    return None


def _closer_repairs(missing: str, closers: str) -> set[str]:
    if missing:
        return {"missing_brace"}
    if "}" in closers:
        return {"extra_brace"}
    return {SPARE_CLOSER} if closers.count("]") > 1 else set()


def _to_call(value: Any) -> Call | None:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str) or value.keys() - {"name", "arguments"}:
        return None
    name = value["name"]
    arguments = value.get("arguments", {})
    repairs = set() if "arguments" in value else {"missing_arguments"}
    if isinstance(arguments, str):
        arguments = from_json(arguments)
        repairs.add("value_type")
    return Call(name, arguments, repairs) if name and name.isprintable() and isinstance(arguments, dict) else None


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    found = pattern.match(text, position)
    return found.end() if found else position
