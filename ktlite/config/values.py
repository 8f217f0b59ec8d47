"""One setting's value, as people type it, and what to tell them when it is impossible."""

import difflib
import math
import os
import re
from collections.abc import Iterator
from typing import Any

from msgspec import inspect

from cpu_experts.topology import parse_cpu_list

_QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z%]*)")
_BYTES = {"m": 1 / 1024, "g": 1, "t": 1024}
_SUFFIXES: dict[str | None, dict[str, float]] = {
    "GB": {prefix + ending: size for prefix, size in _BYTES.items() for ending in ("", "b", "ib", "i")},
    "tokens": {"k": 1 << 10, "m": 1 << 20},
    "share": {"%": 0.01},
}
_EXAMPLES = {"GB": 'a size such as 24 or "24GB"', "tokens": 'a whole number such as 32768 or "32K"'}
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def unit_of(kind: inspect.Type) -> str | None:
    units = (each.extra["unit"] for each in _alternatives(kind) if isinstance(each, inspect.Metadata) and each.extra)
    return next(units, None)


def words_of(kind: inspect.Type) -> list[str]:
    return sorted(str(word) for each in _members(kind, inspect.LiteralType) for word in each.values)


def is_numeric(kind: inspect.Type) -> bool:
    return bool(_members(kind, inspect.IntType | inspect.FloatType))


def read_value(value: Any, kind: inspect.Type) -> Any:
    """The value in the field's own type where it can be read as one, and otherwise as it came. May raise ValueError."""
    if unit_of(kind) == "cores" and value is not None:
        if isinstance(value, int):  # it might be a count, or one core's number
            raise ValueError(value)
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        text = re.sub(r"\s*[-–]\s*", "-", text)
        if not parse_cpu_list(text):
            raise ValueError(text)
        return text
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(value)
    if not isinstance(value, str):
        return value
    if unit_of(kind) == "path" and os.path.expanduser(value).startswith("~"):  # noqa: PTH111 (Path's would raise)
        raise ValueError(value)
    if _members(kind, inspect.VarTupleType):
        return [value]
    word = value.strip().lower()
    if word in words_of(kind):
        return word
    if _members(kind, inspect.BoolType):
        return _TRUTHS.get(word, value)
    if is_numeric(kind):
        return None if word == "auto" and _members(kind, inspect.NoneType) else _read_number(word, unit_of(kind))
    return word if any(each.pattern for each in _members(kind, inspect.StrType)) else value


def advice(value: Any, kind: inspect.Type) -> str:
    """What the field takes, and the nearest such value."""
    options = [_describe_number(each, unit_of(kind)) for each in _members(kind, inspect.IntType | inspect.FloatType)]
    options += [f'"{word}"' for word in words_of(kind)]
    if unit_of(kind) == "cores":
        options.append('a list of cores such as "0-15,32-47", or `threads` for a count')
    elif unit_of(kind) == "path":
        options.append('a path such as "/data/name" or "~/name"')
    elif _members(kind, inspect.BoolType):
        options.append("true or false")
    elif _members(kind, inspect.VarTupleType):
        options.append("a list of texts in quotes")
    elif isinstance(kind, inspect.Metadata) and any(each.pattern for each in _members(kind, inspect.StrType)):
        options.append((kind.extra_json_schema or {})["description"].rstrip("."))
    nearest = _nearest(value, kind)
    return f"Use {' or '.join(options) or 'text in quotes'}." + (f" The nearest is {nearest}." if nearest else "")


def _read_number(text: str, unit: str | None) -> int | float:
    quantity = _QUANTITY.fullmatch(text)
    scales = {"": 1.0, **_SUFFIXES.get(unit, {})}
    if not quantity or quantity[2] not in scales or not math.isfinite(number := float(quantity[1])):
        raise ValueError(text)
    number *= scales[quantity[2]]
    return int(number) if number.is_integer() else number


def _describe_number(kind: inspect.IntType | inspect.FloatType, unit: str | None) -> str:
    if unit in _EXAMPLES:
        return _EXAMPLES[unit]
    noun = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
    if kind.le is not None:
        return f"{noun} from {kind.ge} to {kind.le}"
    return f"{noun} of at least {kind.ge}" if kind.gt is None else f"{noun} above {kind.gt}"


def _nearest(value: Any, kind: inspect.Type) -> str | None:
    if isinstance(value, str):
        return next((f'"{word}"' for word in difflib.get_close_matches(value.lower(), words_of(kind), 1, 0.5)), None)
    for number in _members(kind, inspect.IntType | inspect.FloatType):
        if type(value) in (int, float) and math.isfinite(value) and number.ge is not None:
            rounded = round(value) if isinstance(number, inspect.IntType) else value
            return str(min(max(rounded, number.ge), math.inf if number.le is None else number.le))
    return None


def _members(kind: inspect.Type, wanted: Any) -> list[Any]:
    return [each for each in _alternatives(kind) if isinstance(each, wanted)]


def _alternatives(kind: inspect.Type) -> Iterator[inspect.Type]:
    """The plain types that a field admits, and the annotations around them."""
    yield kind
    if isinstance(kind, inspect.Metadata):
        yield from _alternatives(kind.type)
    elif isinstance(kind, inspect.UnionType):
        for member in kind.types:
            yield from _alternatives(member)
