"""Gives a parameter's text its type, by the tool's schema and by what the model said it is."""

import ast
import json
import re
from collections.abc import Set
from typing import Any

from ktlite.family.chat.json_text import NOT_JSON, from_json
from ktlite.family.chat.schema import type_of

_WORDS = {"true": True, "false": False, "null": None, "none": None}  # in any case, which includes Python's
_INTEGER = re.compile(r"[+-]?[0-9]{1,100}")
_DECIMAL = re.compile(r"[+-]?(?=\.?[0-9])[0-9]{0,100}\.[0-9]*")
_NUMBER_CHARACTERS = re.compile(r"[0-9.eE+-]*")


def read_value(text: str, types: Set[str], is_string: bool | None) -> tuple[Any, bool]:
    """The value, and whether it took a repair.

    `is_string` is the model's own word, which holds unless the schema contradicts it. Some formats have none.
    """
    as_json = from_json(text)
    if is_string is False and as_json is not NOT_JSON:
        if "string" in types and not _fits(as_json, types):
            return text, True
        return as_json, False
    if is_string is None or "string" not in types:
        value = _typed(text, as_json, types)
        if value is not NOT_JSON:
            return value, is_string is not None
    if is_string is None and "string" not in types and as_json is not NOT_JSON:
        return as_json, False
    return text, is_string is False


def stays_text(start: str, types: Set[str], is_string: bool | None) -> bool:
    """Whether `read_value` leaves every text that begins so as it is."""
    if is_string is False or (types and "string" not in types):
        return False
    if is_string or types == {"string"}:
        return True
    words = start.strip()
    if words.startswith(("[", "{", '"')) and (not types or types & {"array", "object"}):
        return False
    return len(words) > max(map(len, _WORDS)) and not _NUMBER_CHARACTERS.fullmatch(words)


def _typed(text: str, as_json: Any, types: Set[str]) -> Any:
    """The text as one of the allowed types other than string, or `NOT_JSON`."""
    if as_json is not NOT_JSON:
        if _fits(as_json, types - {"string"}):
            return as_json
        return bool(as_json) if "boolean" in types and text.strip() in ("0", "1") else NOT_JSON
    text = text.strip()
    if text == "none" and "string" in types:
        return NOT_JSON  # a common choice of an enum, and neither JSON's word nor Python's
    value = _WORDS.get(text.lower(), NOT_JSON)
    if value is NOT_JSON and types and "string" not in types:
        value = _spelt_otherwise(text)
    return value if value is not NOT_JSON and _fits(value, types) else NOT_JSON


def _spelt_otherwise(text: str) -> Any:
    """A number that JSON would not take, such as 07 or .5, or a list or a dict as Python prints it."""
    if _INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text):
        return float(text)
    if not text.startswith(("[", "{")):
        return NOT_JSON
    try:
        return from_json(json.dumps(ast.literal_eval(text)))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return NOT_JSON


def _fits(value: Any, types: Set[str]) -> bool:
    kind = type_of(value)
    return kind in types or (kind == "integer" and "number" in types)
