"""A report as one HTML page, which loads nothing and runs no script."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from ktlite.profile.format import decode
from ktlite.profile.ledger import LEAST_TOKENS
from ktlite.profile.report import charts, units
from ktlite.profile.report.analysis import analyse
from ktlite.profile.report.figures import Report
from ktlite.server.dashboard import Load
from ktlite.server.traffic import RECENT_MINUTES

_CODE = re.compile(r"(`[^`]+`|--[a-z-]+(?: (?:\d+|dynamic|lookup))?)")


def render(report: Report, load: Load | None = None) -> str:
    """Only a running server has a `load`."""
    parts = {"shape": report.shape, "setup": report.setup, "decoding": report.decoding}
    return _template().render(report=report, load=load, recent_minutes=RECENT_MINUTES, **parts)


class LiveReports:
    """Implements `server.dashboard.Reports`."""

    def __init__(self, profile: Callable[[], Awaitable[bytes]]) -> None:
        self._profile = profile

    async def profile(self) -> bytes:
        return await self._profile()

    async def page(self, load: Load) -> str:
        data = await self._profile()
        return await asyncio.to_thread(lambda: render(analyse(decode(data, "The server's profile")), load))


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    formats = (units.number, units.percent, units.milliseconds, units.bandwidth, units.size)
    environment.filters |= {each.__name__: each for each in formats} | {"split_at_code": _CODE.split}
    return environment.get_template("page.html", globals={"charts": charts, "least_tokens": LEAST_TOKENS})
