"""A flag for each setting of the config."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from msgspec import inspect

from ktlite.config import Config, load_config
from ktlite.config.values import is_numeric, unit_of, words_of

Command = Callable[..., None]


def config_flags(command: Command, without: Collection[str] = ()) -> Command:
    """Adds MODEL, --config and the flags. Values stay text here; the config reads them as it does a file's."""
    for field in reversed(inspect.type_info(Config).fields):  # type: ignore[attr-defined]
        if isinstance(field.type, inspect.Metadata) and field.type.extra_json_schema and field.name not in without:
            command = _option(field, field.type.extra_json_schema["description"])(command)
    command = click.option("--config", type=Path, metavar="FILE", help="TOML file of settings. Flags win.")(command)
    return click.argument("model", required=False)(command)


def config_from(file: Path | None, flags: dict[str, Any]) -> Config:
    return load_config(file, **given_flags(flags))


def given_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Those that were typed. A default must not win over the config file."""
    source = click.get_current_context().get_parameter_source
    return {name: value for name, value in flags.items() if source(name) is ParameterSource.COMMANDLINE}


def _option(field: inspect.Field, text: str) -> Callable[[Command], Command]:
    name = field.name.replace("_", "-")
    if isinstance(field.default, bool):
        names = f"--{name}/--no-{name}" if field.default else f"--{name}"
        return click.option(names, is_flag=True, default=field.default, show_default=field.default, help=text)
    if isinstance(field.default, tuple):
        return click.option(f"--{name}", multiple=True, metavar="TEXT", help=f"{text} May be repeated.")
    forms = words_of(field.type)
    if is_numeric(field.type):
        forms.insert(0, "GB" if unit_of(field.type) == "GB" else "N")
    metavar = "|".join(forms) or "TEXT"
    return click.option(f"--{name}", type=str, default=field.default, show_default=True, metavar=metavar, help=text)
