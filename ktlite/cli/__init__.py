"""The `ktlite` command. Each subcommand imports what it needs when it runs, so that --help is quick."""

import sys
from pathlib import Path
from typing import Any

import click

from ktlite.cli.flags import config_flags, config_from
from ktlite.errors import KtliteError
from ktlite.logs import start_logging


@click.group()
@click.version_option(package_name="ktlite")
def ktlite() -> None:
    """Serve large mixture-of-experts models on one workstation."""


@ktlite.command()
@config_flags
def serve(config: Path | None, **flags: Any) -> None:
    """Serve MODEL, a folder or a Hugging Face id, over OpenAI's and Anthropic's APIs."""
    settings = config_from(config, flags)
    start_logging("server")
    from ktlite.launch.serve import serve

    serve(settings)


def main() -> None:
    try:
        ktlite()
    except KtliteError as error:
        sys.exit(f"Error: {error}")
