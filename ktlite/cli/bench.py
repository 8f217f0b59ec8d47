from pathlib import Path
from typing import Any

import click

from ktlite.logs import start_logging


@click.group("bench")
def command() -> None:
    """Time a server or the kernels, with nothing to download."""
    start_logging("bench")


@command.command()
@click.argument("folder", type=Path)
@click.option("--width", type=click.Choice(["flash", "pro", "tiny"]), default="flash", show_default=True)
@click.option("--layers", type=int, metavar="N", help="Default: all. A layer takes 3.6 GB in flash and 13.8 GB in pro.")
@click.option("--experts", type=int, metavar="N", help="In each layer. Default: as many as the real model has.")
@click.option(
    "--pattern",
    type=click.Choice(["official", "repeating"]),
    help="Begin with the real model's hash and ratio-0 layers, or leave them out. Default: official at full depth.",
)
@click.option("--trace", type=Path, metavar="FILE", help="Replay this routing, an .npz file, and not a generated one.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N")
def checkpoint(folder: Path, **choices: Any) -> None:
    """Write a synthetic DeepSeek-V4 checkpoint to FOLDER. It counts: "w500 w501" goes on "w502"."""
    from ktlite.bench.synthetic import write_checkpoint

    write_checkpoint(folder, **choices)
