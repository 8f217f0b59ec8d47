from pathlib import Path
from typing import Any

import click

from ktlite.cli.flags import config_flags, config_from
from ktlite.logs import start_logging


@click.command("serve")
@config_flags
def command(config: Path | None, **flags: Any) -> None:
    """Serve MODEL over OpenAI's and Anthropic's APIs.

    MODEL is a folder, a GGUF file, a Hugging Face id, or owner/name:QUANT for GGUF files there.
    """
    settings = config_from(config, flags)
    start_logging("server", settings.log_level)
    from ktlite.launch.serve import serve

    serve(settings)
