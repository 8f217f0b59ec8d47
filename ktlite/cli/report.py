from pathlib import Path

import click

from ktlite.tools.output import OutputFile, begins_with

_PAGE_OPENING = r'\s*<!doctype html>\n(.*\n){4}<link rel="icon" href="data:,">\n<title>ktlite: '


@click.command("report")
@click.argument("source", metavar="FILE|URL")
@click.option("--html", type=Path, metavar="FILE", help="Also write one self-contained page.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the summary.")
def command(source: str, html: Path | None, as_json: bool) -> None:
    """Show where the experts are and where a token's time goes.

    Give the FILE that `serve --profile` keeps, or the URL of a running server.
    """
    from ktlite.cli.profiles import load_profile
    from ktlite.profile.report.analysis import analyse
    from ktlite.profile.report.page import render
    from ktlite.profile.report.summary import as_json_text, as_text

    report = analyse(load_profile(source))
    if html:
        OutputFile(html, "--html", lambda path: begins_with(path, _PAGE_OPENING)).write(render(report))
    click.echo(as_json_text(report) if as_json else as_text(report))
