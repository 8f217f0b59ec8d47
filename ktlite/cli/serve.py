from pathlib import Path
from typing import Any

import click

from ktlite.cli.flags import config_flags, config_from
from ktlite.logs import start_logging


@click.command("serve")
@config_flags
def command(config: Path | None, **flags: Any) -> None:
    """Serve MODEL, a folder or a Hugging Face id, over OpenAI's and Anthropic's APIs."""
    settings = config_from(config, flags)
    start_logging("server")
    from ktlite.launch.serve import serve

    serve(settings)
