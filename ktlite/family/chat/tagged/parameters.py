"""What a tool's schema demands of a call's parameters, for the grammars that write each in a tag of its own."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ktlite.family.chat.json_text import to_json
from ktlite.family.chat.schema import Node, properties, required_names

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_ANNOTATIONS |= {"discriminator"}  # Pydantic's hint beside a `oneOf`
_DOCUMENT_KEYWORDS = {"$defs", "definitions", "$schema", "$id"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}


class Parameter(NamedTuple):
    name: str
    schema: Node
    required: bool


def limits_of(schema: Node) -> dict[str, Any]:
    """The keywords that restrict a value."""
    idle = _ANNOTATIONS | _DOCUMENT_KEYWORDS
    return {key: value for key, value in schema.items() if key not in idle and not key.startswith("x-")}


def as_node(schema: Any, what: str) -> Node:
    if schema is True:
        return {}
    if not isinstance(schema, Mapping):
        raise ValueError(f"the schema of {what} is not an object")
    return schema


def parameters_of(root: Node) -> list[Parameter] | None:
    """In the schema's order. None if it allows any."""
    schema = _definition(root)
    if unknown := limits_of(schema).keys() - _OBJECT_KEYWORDS:
        raise ValueError(f"`{min(unknown)}` is supported inside a parameter, but not at the top of the schema")
    return members_of(schema)


def members_of(schema: Node) -> list[Parameter] | None:
    """Those that an object's schema names. None if it does not speak of any."""
    required = set(required_names(schema))
    known = dict.fromkeys([*properties(schema), *required_names(schema)], True) | properties(schema)
    if not known and "properties" not in schema and schema.get("additionalProperties", True) is True:
        return None
    return [
        Parameter(name, as_node(inner, f"`{name}`"), name in required)
        for name, inner in known.items()
        if inner is not False
    ]


def check_name(name: str, forbidden: str) -> None:
    """A grammar promises no call that could not be read back."""
    if not name or any(character in name for character in forbidden):
        raise ValueError(f"a parameter's tag cannot hold the name {name!r}")


def detached(schema: Node, root: Node) -> Node:
    """A part of a schema that can stand alone: its references now lead into a copy of the whole."""
    reference = '"$ref": "#'
    if reference not in to_json(schema):
        return schema
    whole = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return json.loads(to_json({**schema, "$defs": {"root": whole}}).replace(reference, f"{reference}/$defs/root"))


def _definition(root: Node) -> Node:
    """What the schema refers to, if it is only a reference, as Pydantic writes for a recursive model."""
    if limits_of(root).keys() != {"$ref"}:
        return root
    match str(root["$ref"]).split("/"):
        case ["#", section, name] if isinstance(root.get(section), dict) and isinstance(root[section].get(name), dict):
            return root[section][name]
    return root
