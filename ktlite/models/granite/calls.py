"""Granite's tool calls: the call token, then a JSON list of objects that each have a `name` and `arguments`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ktlite.family.chat.chat_format import Schemas
from ktlite.family.chat.json_text import NOT_JSON, from_json, to_json
from ktlite.family.chat.lark import Lark, control, literal, one_of
from ktlite.server.backend import ToolCall

SPELLING = "<|tool_call|>"

# Granite 3.1 writes this in ordinary tokens, although its template asks for the call token.
TAG_NAME = "tool_call"
TAG = f"<{TAG_NAME}>"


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
    openings = [control(call_token), literal(TAG)]
    if after_text:
        openings = [f"{lark.any_text()} {control(call_token)}", lark.text_until(TAG)]
    return lark.rule(one_of(openings), literal("["), any_call, more, literal("]"))
