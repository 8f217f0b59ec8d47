"""One setting's value, as people type it, and what to tell them when it is impossible."""

import difflib
import math
import os
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import inspect

from cpu_experts.topology import parse_cpu_list
from ktlite.config.settings import Tokens

_QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z%/]*)")
_BYTES = {"m": 1 / 1024, "g": 1, "t": 1024}
_SUFFIXES: dict[str | None, dict[str, float]] = {
    "GB": {prefix + ending: size for prefix, size in _BYTES.items() for ending in ("", "b", "ib", "i")},
    "tokens": {"k": 1 << 10, "m": 1 << 20},
    "share": {"%": 0.01},
    "seconds": {"s": 1, "m": 60, "min": 60, "h": 3600},
    "GB/s": {"mb/s": 0.001, "gb/s": 1, "tb/s": 1000},
}
_EXAMPLES = {
    "GB": 'a size such as 24 or "24GB"',
    "tokens": 'a whole number such as 32768 or "32K"',
    "seconds": 'seconds, or a time such as "30m"',
}
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOTHING = ("none", "null", "nil", "off", "no", "false", "disabled")
_NO_PLACE = ("auto", "default", "on", "yes", "true", "enabled")  # these ask for a path, but name none
_DOTTED_THOUSANDS = re.compile(r"\+?([1-9]\d{0,2})\.(\d{3})")  # as much of Europe writes them
_MOST_LIKELY_GB = 10_000


class TomlFloat(float):
    """Keeps its spelling, because 128.000 may not mean 128.0."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


class AmbiguousNumber(ValueError):
    """The message says how to write each meaning."""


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
    if isinstance(value, TomlFloat):
        return _read_number(repr(value).lower(), kind) if _members(kind, inspect.IntType) else float(value)
    if unit_of(kind) == "path":
        return _read_path(value, optional=bool(_members(kind, inspect.NoneType)))
    if _may_be_never(kind) and str(value).strip().lower() in ("never", *_NOTHING):
        return None
    if _is_optional_length(kind) and str(value).strip().lower() in ("-1", "none"):  # as in the API, and in vLLM
        return None
    if isinstance(value, bool) and "on" in words_of(kind):
        return "on" if value else "off"
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if _members(kind, inspect.VarTupleType):
        return [] if word == "none" else [value]
    if word in words_of(kind):
        return word
    if word in (*_TRUTHS, *_NOTHING) and "on" in words_of(kind):
        return "on" if _TRUTHS.get(word) else "off"
    if _members(kind, inspect.BoolType):
        return _TRUTHS.get(word, value)
    if is_numeric(kind):
        return None if word == "auto" and _members(kind, inspect.NoneType) else _read_number(word, kind)
    return word if any(each.pattern for each in _members(kind, inspect.StrType)) else value


def read_tokens(text: str) -> int:
    """A count such as 4096 or 128K, for a flag that is no setting. May raise ValueError."""
    return msgspec.convert(read_value(text, inspect.type_info(Tokens)), Tokens)


def advice(value: Any, kind: inspect.Type) -> str:
    """What the field takes, and the nearest such value."""
    options = [_describe_number(each, unit_of(kind)) for each in _members(kind, inspect.IntType | inspect.FloatType)]
    options += [f'"{word}"' for word in words_of(kind)]
    if unit_of(kind) == "cores":
        options.append('a list of cores such as "0-15,32-47", or `threads` for a count')
    elif unit_of(kind) == "path":
        options.append('a path such as "/data/name", "./name" or "~/name"')
        if _members(kind, inspect.NoneType):
            options.append('"none"')
    elif _may_be_never(kind):
        options.append('"never"')
    elif is_numeric(kind) and _members(kind, inspect.NoneType):
        options.append('"auto"')
    elif _members(kind, inspect.BoolType):
        options.append("true or false")
    elif _members(kind, inspect.VarTupleType):
        options.append("a list of texts in quotes")
    elif isinstance(kind, inspect.Metadata) and any(each.pattern for each in _members(kind, inspect.StrType)):
        options.append((kind.extra_json_schema or {})["description"].rstrip("."))
    nearest = _nearest(value, kind)
    return f"Use {' or '.join(options) or 'text in quotes'}." + (f" The nearest is {nearest}." if nearest else "")


def _may_be_never(kind: inspect.Type) -> bool:
    return unit_of(kind) == "seconds" and bool(_members(kind, inspect.NoneType))


def _is_optional_length(kind: inspect.Type) -> bool:
    return unit_of(kind) == "tokens" and bool(_members(kind, inspect.NoneType))


def _read_path(value: Any, optional: bool) -> Any:
    word = str(value).strip().lower()
    if optional and word in _NOTHING:
        return None
    if optional and word in _NO_PLACE:
        raise ValueError(value)
    if isinstance(value, str) and os.path.expanduser(value).startswith("~"):  # noqa: PTH111 (Path's would raise)
        raise ValueError(value)
    return value


def _read_number(text: str, kind: inspect.Type) -> int | float:
    unit = unit_of(kind)
    quantity = _QUANTITY.fullmatch(text)
    scales = {"": 1.0, **_SUFFIXES.get(unit, {})}
    if not quantity or quantity[2] not in scales or not math.isfinite(number := float(quantity[1])):
        raise ValueError(text)
    number *= scales[quantity[2]]
    # Nobody has thousands of shares, or 23,125 GB. But 1.024 GB may be either of two sizes.
    may_be_thousands = _members(kind, inspect.IntType) or (unit == "GB" and 1000 * number < _MOST_LIKELY_GB)
    if may_be_thousands and (dotted := _DOTTED_THOUSANDS.fullmatch(quantity[1])):
        raise _ambiguous(dotted[1], dotted[2], quantity[2].upper())
    return int(number) if number.is_integer() else number


def _ambiguous(whole: str, digits: str, suffix: str) -> AmbiguousNumber:
    small = whole if digits == "000" else f"{whole}.{digits}0"
    return AmbiguousNumber(
        f"Its dot may mark thousands or a fraction. Write {whole}{digits}{suffix} or {small}{suffix}."
    )


def _describe_number(kind: inspect.IntType | inspect.FloatType, unit: str | None) -> str:
    if unit in _EXAMPLES:
        return _EXAMPLES[unit]
    noun = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
    if unit == "GB/s":
        noun = "GB/s"
    if kind.le is not None:
        return f"{noun} from {kind.ge} to {kind.le}"
    return f"{noun} of at least {kind.ge}" if kind.gt is None else f"{noun} above {kind.gt}"


def _nearest(value: Any, kind: inspect.Type) -> str | None:
    if isinstance(value, str):
        return next((f'"{word}"' for word in difflib.get_close_matches(value.lower(), words_of(kind), 1, 0.5)), None)
    for number in _members(kind, inspect.IntType | inspect.FloatType):
        if type(value) in (int, float) and math.isfinite(value) and number.ge is not None:
            if unit_of(kind) == "tokens" and value < 1:  # other servers' way to say "auto", and far from one token
                return None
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
