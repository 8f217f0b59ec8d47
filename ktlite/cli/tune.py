import logging
import os
from pathlib import Path
from typing import Any

import click

from ktlite.cli.flags import config_flags, config_from
from ktlite.config import Config, load_config
from ktlite.errors import ConfigError
from ktlite.logs import start_logging
from ktlite.tools.output import OutputFile
from ktlite.waiting import echo, waiting


@click.command("tune")
@click.option("--output", type=Path, default="ktlite.toml", show_default=True, metavar="FILE", help="What to write.")
@click.option("--force", is_flag=True, help="Replace that file if it is a config of ktlite.")
@click.option("--seconds", type=click.FloatRange(1, 3600), default=120, show_default=True, help="The time to take.")
@config_flags
def command(config: Path | None, output: Path, force: bool, seconds: float, **flags: Any) -> None:
    """Measure thread counts, pool layouts, PCIe and the drive for MODEL, and write the best as a config.

    It downloads no weights. Run it while the machine is otherwise idle.
    """
    settings = config_from(config, flags)
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise ConfigError(f"Cannot write {output}. Name a file in a writable folder with --output.")
    OutputFile(output, "--output", _is_config).check()
    if output.exists() and not force:
        raise ConfigError(f"{output} exists. Replace it with --force, or name another file with --output.")
    start_logging("tune")
    logging.getLogger().setLevel(logging.WARNING)  # each trial would log its loading
    with waiting(f"Measuring for about {seconds:g} s"):
        from ktlite.tools.tune.run import tune

        text = tune(settings, seconds, echo)
    OutputFile(output, "--output", lambda path: force and _is_config(path)).write(text)  # minutes have passed
    click.echo(f"Wrote {output}. Use it with: ktlite serve --config {output}")


def _is_config(path: Path) -> bool:
    try:
        return load_config(path) != Config()  # any file of # lines would give the defaults
    except ConfigError:
        return False
