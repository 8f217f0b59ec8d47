"""From a TOML file and flags, as people type them, to a `Config`."""

import codecs
import difflib
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from ktlite.config.settings import CONFIG_VERSION, Config
from ktlite.config.values import AmbiguousNumber, TomlFloat, advice, read_value
from ktlite.errors import ConfigError

_MOST_BYTES = 1 << 20  # the name may be that of a file of weights


def load_config(file: Path | None = None, **flags: Any) -> Config:
    kind = inspect.type_info(Config)
    values = _table(_read(file), kind, f"{file}: ") if file else {}
    return msgspec.convert(values | _table(flags, kind, ""), Config, strict=False)


def _read(file: Path) -> dict[str, Any]:
    try:
        with file.expanduser().open("rb") as stream:
            data = stream.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ConfigError(f"{file} has over 1 MB, so it is no config.")
        text = _decode(data)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {file}: {error.strerror}.") from error
    except RuntimeError as error:
        raise ConfigError(f'Cannot read the config {file}: your home folder is "~/", with a slash.') from error
    except UnicodeError as error:
        raise ConfigError(f"Cannot read the config {file}: it is not text in UTF-8. Save it as UTF-8.") from error
    try:
        values = tomllib.loads(text, parse_float=TomlFloat)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{file} is not valid TOML: {error}.{_faulty_line(text, error)}") from error
    # Before the other keys, which a later version may have added.
    version = _table({"version": values.get("version", 1)}, inspect.type_info(Config), f"{file}: ")["version"]
    if version > CONFIG_VERSION:
        raise ConfigError(
            f"{file} has version {version}, and this ktlite reads up to {CONFIG_VERSION}. Upgrade ktlite."
        )
    return values


def _decode(data: bytes) -> str:
    """Windows' tools write UTF-16 or a BOM, and text copied from a web page has no-break spaces around its values."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = re.sub(r"\r\n?", "\n", data.decode("utf-16" if wide else "utf-8-sig"))
    return re.sub(r"""("[^"\n]*"|'[^'\n]*')|\xa0""", lambda match: match[1] or " ", text)


def _faulty_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = (text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]).strip()
    if "=" in line and '"' not in line:
        return f' The line is: {line} (Words and sizes need straight quotes, as in "auto" or "24GB".)'
    return f" The line is: {line}"


def _table(table: Any, kind: Any, where: str) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        raise ConfigError(f"{where}expected a table of settings, not {table!r}.")
    fields = {each.name: each.type for each in kind.fields}
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_").lower()
        if name not in fields:
            raise ConfigError(f"{where}there is no setting {key!r}. {_right_key(name, kind)}")
        if name in values:
            raise ConfigError(f"{where}{name} is set twice.")
        if isinstance(fields[name], inspect.StructType):
            values[name] = _table(value, fields[name], f"{where}[{name}]: ")
        elif inner := _listed_table(fields[name]):
            tables = value if isinstance(value, list | tuple) else [value]
            values[name] = [_table(each, inner, f"{where}{name}[{index}]: ") for index, each in enumerate(tables)]
        else:
            values[name] = _checked(name, value, kind, fields[name], f"{where}{key}")
    return values


def _checked(name: str, value: Any, table: inspect.StructType, kind: inspect.Type, label: str) -> Any:
    read = value
    try:
        read = read_value(value, kind)
        msgspec.convert({name: read}, table.cls, strict=False)
    except AmbiguousNumber as error:
        raise ConfigError(f"{label} cannot be {value!r}. {error}") from None
    except (ValueError, msgspec.ValidationError):
        raise ConfigError(f"{label} cannot be {value!r}. {advice(read, kind)}") from None
    return read


def _listed_table(kind: inspect.Type) -> inspect.StructType | None:
    is_list = isinstance(kind, inspect.VarTupleType) and isinstance(kind.item_type, inspect.StructType)
    return kind.item_type if is_list else None  # type: ignore[attr-defined]


def _right_key(name: str, table: inspect.StructType) -> str:
    """A key may be right but misplaced: in TOML, one that follows a table belongs to that table."""
    if name in Config.__struct_fields__:
        return "It belongs at the top of the file, above the first table."
    for field in inspect.type_info(Config).fields:  # type: ignore[attr-defined]
        listed = _listed_table(field.type)
        if name in (each.name for each in getattr(listed or field.type, "fields", ())):
            return f"It belongs under [[{field.name}]]." if listed else f"It belongs under [{field.name}]."
    return f"The nearest is {difflib.get_close_matches(name, [each.name for each in table.fields], 1, 0)[0]!r}."
