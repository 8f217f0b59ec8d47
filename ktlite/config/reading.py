"""From a TOML file and flags, as people type them, to a `Config`."""

import difflib
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from ktlite.config.settings import CONFIG_VERSION, Config
from ktlite.errors import ConfigError

_SIZE = re.compile(r"([\d.]+)\s*(?:([MGT])(?:i?B)?)?", re.IGNORECASE)
_IN_GIGABYTES = {"M": 1 / 1024, "G": 1, "T": 1024}


def load_config(file: Path | None = None, **flags: Any) -> Config:
    kind = inspect.type_info(Config)
    values = _normalize(_read(file), kind, f"{file}: ") if file else {}
    return msgspec.convert(values | _normalize(flags, kind, ""), Config, strict=False)


def alternatives(kind: inspect.Type) -> Iterator[inspect.Type]:
    """The plain types that a field admits, and the annotations around them."""
    yield kind
    if isinstance(kind, inspect.Metadata):
        yield from alternatives(kind.type)
    elif isinstance(kind, inspect.UnionType):
        for member in kind.types:
            yield from alternatives(member)


def is_size(kind: inspect.Type) -> bool:
    return any(isinstance(each, inspect.Metadata) and each.extra for each in alternatives(kind))


def _read(file: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(file.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the config {file}: {error}") from error
    if isinstance(version := values.get("version"), int) and version > CONFIG_VERSION:
        raise ConfigError(
            f"{file} has version {version}, and this ktlite reads up to {CONFIG_VERSION}. Upgrade ktlite."
        )
    return values


def _normalize(table: Any, kind: Any, where: str) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        raise ConfigError(f"{where}expected a table of settings, not {table!r}")
    fields, values = {each.name: each.type for each in kind.fields}, {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in fields:
            nearest = difflib.get_close_matches(name, fields, 1, 0)[0]
            raise ConfigError(f"{where}there is no setting {key!r}. The nearest is {nearest!r}.")
        if name in values:
            raise ConfigError(f"{where}{name} is set twice.")
        values[name] = _value(value, fields[name], f"{where}{key}: ")
        try:
            msgspec.convert({name: values[name]}, kind.cls, strict=False)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{where}{key} cannot be {value!r}. {_hint(fields[name], error)}") from None
    return values


def _value(value: Any, kind: inspect.Type, where: str) -> Any:
    if isinstance(kind, inspect.StructType):
        return _normalize(value, kind, where)
    if isinstance(kind, inspect.VarTupleType) and isinstance(value, list):
        return [_value(each, kind.item_type, where) for each in value]
    if not isinstance(value, str) or not any(
        isinstance(each, inspect.IntType | inspect.FloatType) for each in alternatives(kind)
    ):
        return value
    try:
        if is_size(kind) and (size := _SIZE.fullmatch(value.strip())):
            return float(size[1]) * _IN_GIGABYTES[(size[2] or "G").upper()]
        return float(value) if "." in value else int(value)
    except ValueError:
        return value


def _hint(kind: inspect.Type, error: msgspec.ValidationError) -> str:
    words = [repr(word) for each in alternatives(kind) if isinstance(each, inspect.LiteralType) for word in each.values]
    if words and str(error).startswith("Invalid enum"):
        numeric = any(isinstance(each, inspect.IntType | inspect.FloatType) for each in alternatives(kind))
        return f"Use {' or '.join(['a number'] * numeric + words)}."
    return f"{str(error).partition(' - at ')[0]}."
