import logging
import sys

import click

from ktlite import __version__
from ktlite.config import load_config
from ktlite.logs import start_logging
from ktlite.waiting import waiting


@click.command("doctor")
@click.option("--device", default="auto", show_default=True, help="auto, cpu or cuda[:N].")
def command(device: str) -> None:
    """Check the driver, card, CPU, limits and kernels, and print a report to paste into a bug report.

    The first run compiles the kernels, which takes a few minutes.
    """
    device = load_config(device=device).device
    start_logging("doctor")
    logging.getLogger().setLevel(logging.WARNING)
    click.echo(f"ktlite {__version__}")
    with waiting("Importing torch"):
        from ktlite.tools.doctor import examine

    failed = False
    for subject, verdict, text in examine(device):
        click.echo(f"{verdict:<8} {subject + ':':<14} {text}")
        failed |= verdict == "FAILED"
    if failed:
        sys.exit(1)
