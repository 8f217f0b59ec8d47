"""Granite's tool calls: the call token, then a JSON list of objects that each have a `name` and `arguments`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ktlite.family.chat.calls import Call, Markup, Reading
from ktlite.family.chat.chat_format import Schemas
from ktlite.family.chat.json_text import NOT_JSON, from_json, json_at, to_json
from ktlite.family.chat.lark import Lark, control, literal, one_of
from ktlite.family.chat.reply import CALL_TOKEN, START
from ktlite.server.backend import ToolCall

SPELLING = "<|tool_call|>"

# Granite 3.1 writes this in ordinary tokens, although its template asks for the call token.
_TAG = "<tool_call>"
OPENERS = (CALL_TOKEN, _TAG, START + "[{", START + '{"')

_LIST_START = re.compile(rf"(?:{CALL_TOKEN}|{_TAG}|{START})\s*(?P<bracket>\[?)\s*")
_AFTER_CALL = re.compile(r"\s*(?P<brace>\}?)\s*(?P<separator>[,\]]?)\s*")


def write_calls(calls: Sequence[ToolCall]) -> str:
    """What follows the call token."""

    def arguments(call: ToolCall) -> Any:
        value = from_json(call.arguments.strip() or "{}")
        return call.arguments if value is NOT_JSON else value

    return to_json([{"name": call.name, "arguments": arguments(call)} for call in calls])


def call_grammar(lark: Lark, call_token: int, schemas: Schemas, parallel: bool, after_text: bool) -> str:
    def call(name: str, schema: Mapping[str, Any] | None) -> str:
        arguments = lark.json({**(schema or {}), "type": "object"})
        return f"{literal(to_json({'name': name, 'arguments': 0}).removesuffix('0}'))} {arguments} {literal('}')}"

    any_call = lark.rule(one_of(call(name, schema) for name, schema in schemas.items()))
    more = f"({literal(', ')} {any_call})*" if parallel else ""
    openings = [control(call_token), literal(_TAG)]
    if after_text:
        openings = [f"{lark.any_text()} {control(call_token)}", lark.text_until(_TAG)]
    return lark.rule(one_of(openings), literal("["), any_call, more, literal("]"))


def read_calls(markup: Markup) -> Reading:
    texts: list[str] = []
    calls: list[Call] = []
    position = 0
    for opening in _LIST_START.finditer(markup.text):
        if opening.start() >= position and (found := _read_list(markup, opening)):
            texts.append(markup.text[position : opening.start()])
            listed, refused, position = found
            calls += listed
            texts += refused
    return Reading("".join(texts) + markup.text[position:], calls, position == len(markup.text))


def _read_list(markup: Markup, opening: re.Match[str]) -> tuple[list[Call], list[str], int] | None:
    """The list's calls, the text of its other items, and where it ends. None if it holds no call."""
    items, end, separator = _read_items(markup.text, opening.end())
    bare = opening[0].startswith(START)
    if not markup.text[end:].removeprefix("</tool_call>").strip():
        end = len(markup.text)
    elif bare or (opening[0].startswith(_TAG) and (opening.start() or markup.preceding.strip())):
        return None  # followed by prose, and so only quoted
    repairs = {"missing_call_token"} if bare else set()
    if not opening["bracket"] or (separator == "" and not markup.cut_off):
        repairs.add("missing_bracket")
    calls, refused = [], []
    for call, text in items:
        if call:
            call.repairs |= repairs
        if call and markup.admit(call):
            calls.append(call)
        else:
            refused.append(text)
    return (calls, refused, end) if calls else None


def _read_items(text: str, position: int) -> tuple[list[tuple[Call | None, str]], int, str]:
    """Each item with its text, the end of the last, and the separator after it."""
    items: list[tuple[Call | None, str]] = []
    separator = ","
    while separator == ",":
        value, end = json_at(text, position)
        after = _AFTER_CALL.match(text, end)
        if value is NOT_JSON or after is None:
            break
        if after["separator"] == "," and text.startswith('"', after.end()):
            break  # a stray brace closed the call early, and more of its arguments follow
        call = _to_call(value) if CALL_TOKEN not in text[position:end] else None
        if call and after["brace"]:
            call.repairs.add("extra_brace")
        items.append((call, text[position:end]))
        position, separator = after.end(), after["separator"]
    return items, position, separator


def _to_call(value: Any) -> Call | None:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str) or value.keys() - {"name", "arguments"}:
        return None
    arguments, repairs = value.get("arguments"), set()
    if "arguments" not in value:
        arguments, repairs = {}, {"missing_arguments"}
    elif isinstance(arguments, str):
        arguments, repairs = from_json(arguments), {"value_type"}
    name = value["name"]
    return Call(name, arguments, repairs) if name and name.isprintable() and isinstance(arguments, dict) else None
