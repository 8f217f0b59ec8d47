"""Gives a parameter's text its type, by the tool's schema and by what the model said it is."""

from collections.abc import Set
from typing import Any

from ktlite.family.chat.json_text import NOT_JSON, from_json
from ktlite.family.chat.schema import type_of

_WORDS = {"true": True, "false": False, "null": None, "none": None}  # in any case, which includes Python's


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


def _typed(text: str, as_json: Any, types: Set[str]) -> Any:
    """The text as one of the allowed types other than string, or `NOT_JSON`."""
    if as_json is not NOT_JSON:
        if _fits(as_json, types - {"string"}):
            return as_json
        return bool(as_json) if "boolean" in types and text.strip() in ("0", "1") else NOT_JSON
    word = _WORDS.get(text.strip().lower(), NOT_JSON)
    return word if word is not NOT_JSON and _fits(word, types) else NOT_JSON


def _fits(value: Any, types: Set[str]) -> bool:
    kind = type_of(value)
    return kind in types or (kind == "integer" and "number" in types)
