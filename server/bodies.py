"""From parsed JSON to a typed body. msgspec alone would drop unknown fields unseen, and refuse 20.0 for 20."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from ktlite.server import foreign
from ktlite.server.backend import InvalidRequest

Body = TypeVar("Body")
OnIgnored = Callable[[str], None]  # takes a field's path

FIELD_AT_FAULT = re.compile(r"(?:missing required field `(?P<name>\w+)`)?(?: - at (?:`key` in )?`\$\.(?P<path>.+)`)?$")


@dataclass
class _Shape:
    """What a place in a body may hold."""

    fields: "dict[str, _Shape] | None" = None  # if an object with declared fields
    item: "_Shape | None" = None  # if a list
    integer: bool = False


def to_body(document: Any, body_type: type[Body], on_ignored: OnIgnored) -> Body:
    """Takes `document` over, and changes it."""
    shape = _shape_of(body_type)  # type: ignore[arg-type]
    if isinstance(document, dict) and shape.fields is not None:
        foreign.respell(document, shape.fields)
    try:
        return msgspec.convert(_visit(document, shape, "", on_ignored), body_type, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidRequest(str(error).replace("`$.", "`"), _field_at_fault(str(error))) from None


def _visit(value: Any, shape: _Shape, prefix: str, on_ignored: OnIgnored) -> Any:
    if isinstance(value, dict) and shape.fields is not None:
        for name, inner in value.items():
            if name not in shape.fields:
                if inner is not None:
                    foreign.refuse_if_it_matters(prefix + name, inner)
                    on_ignored(prefix + name)
            elif isinstance(inner, dict | list | float):
                value[name] = _visit(inner, shape.fields[name], f"{prefix}{name}.", on_ignored)
    elif isinstance(value, list) and shape.item is not None:
        return [item if type(item) is int else _visit(item, shape.item, prefix, on_ignored) for item in value]
    elif isinstance(value, float) and shape.integer and value.is_integer():
        return int(value)
    return value


@cache
def _shape_of(body_type: type) -> _Shape:
    return _describe(inspect.type_info(body_type), {})


def _describe(kind: inspect.Type, structs: dict[type, dict[str, _Shape]]) -> _Shape:
    """`structs` has those met so far, since one may hold itself."""
    shape = _Shape()
    for member in kind.types if isinstance(kind, inspect.UnionType) else [kind]:
        match member:
            case inspect.IntType():
                shape.integer = True
            case inspect.ListType():
                shape.item = _describe(member.item_type, structs)
            case inspect.StructType():
                if member.cls not in structs:
                    structs[member.cls] = {}
                    for field in member.fields:
                        structs[member.cls][field.encode_name] = _describe(field.type, structs)
                shape.fields = structs[member.cls]
    return shape


def _field_at_fault(message: str) -> str | None:
    found = FIELD_AT_FAULT.search(message)
    return (".".join(filter(None, found.group("path", "name"))) or None) if found else None
