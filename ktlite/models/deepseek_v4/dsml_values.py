"""Gives a DSML parameter its type. The model's `string` attribute decides, unless the tool's schema contradicts it."""

from typing import Any

from ktlite.family.chat.json_text import NOT_JSON, from_json

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def read_value(text: str, string_attribute: str | None, schema: Any) -> tuple[Any, bool]:
    """The value, and whether it took a repair."""
    types = _declared_types(schema)
    value = from_json(text)
    if string_attribute == "false" and value is not NOT_JSON:
        return (text, True) if "string" in types and not _fits(value, types) else (value, False)
    if "string" not in types:
        value = from_json(_PYTHON_WORDS[text]) if text in _PYTHON_WORDS else value
        if value is not NOT_JSON and _fits(value, types):
            return value, True
    return text, string_attribute != "true"


def _fits(value: Any, types: set[str]) -> bool:
    kind = _type_of(value)
    return kind in types or (kind == "integer" and "number" in types)


def _type_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return _JSON_TYPES.get(type(value), "null")


def _declared_types(schema: Any) -> set[str]:
    """Empty if the schema does not say, or leaves it to a reference."""
    if not isinstance(schema, dict):
        return set()
    if declared := schema.get("type"):
        return {str(name) for name in (declared if isinstance(declared, list) else [declared])}
    if isinstance(choices := schema.get("enum"), list):
        return {_type_of(choice) for choice in choices}
    branches = schema.get("anyOf") or schema.get("oneOf")
    each = [_declared_types(branch) for branch in branches] if isinstance(branches, list) else []
    return set().union(*each) if all(each) else set()
