"""The `ktlite` command. Each subcommand is the `command` of its module, and imports torch only once it runs."""

import sys
from importlib import import_module

import click

from ktlite import __version__
from ktlite.errors import KtliteError

_COMMANDS = ("serve", "chat", "plan", "tune", "report", "bench", "doctor")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"{__name__}.{cmd_name}").command if cmd_name in _COMMANDS else None


@click.group(cls=_Commands)
@click.version_option(__version__)
def ktlite() -> None:
    """Serve large mixture-of-experts models on one workstation."""


def main() -> None:
    try:
        ktlite()
    except KtliteError as error:
        sys.exit(f"Error: {error}")
