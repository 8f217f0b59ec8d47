import json
from pathlib import Path
from typing import Any

import click

from ktlite.cli.flags import config_flags, config_from
from ktlite.logs import start_logging
from ktlite.waiting import waiting


@click.command("plan")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes.")
@config_flags
def command(config: Path | None, as_json: bool, **flags: Any) -> None:
    """Show what `serve` would put where, without reading MODEL's weights.

    With --gpu-memory and --ram it plans for a machine that has that much, whatever this one has.
    """
    settings = config_from(config, flags)
    start_logging("plan")
    with waiting("Planning"):
        from ktlite.engine.headers import summarize_plan
        from ktlite.plan.summary import as_text

        summary = summarize_plan(settings)
    click.echo(json.dumps(summary, indent=2) if as_json else as_text(summary))
