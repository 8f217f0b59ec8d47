"""A run in the terminal, printed a row at a time."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ktlite.tools.bench.results import Case, Figures, Run

_WIDTH = 8


class _Column(NamedTuple):
    heading: tuple[str, str]
    figure: Callable[[Figures], float | None]
    places: int


_FIRST_TOKEN = (
    _Column(("first, s", "p50"), lambda figures: figures.first_token_s.p50, 3),
    _Column(("", "p99"), lambda figures: figures.first_token_s.p99, 3),
)
_LATER_TOKENS = (
    _Column(("each, ms", "p50"), lambda figures: figures.per_token_ms.p50 if figures.per_token_ms else None, 2),
    _Column(("", "p99"), lambda figures: figures.per_token_ms.p99 if figures.per_token_ms else None, 2),
    _Column(("gap, ms", "p99"), lambda figures: figures.gap_ms.p99 if figures.gap_ms else None, 1),
    _Column(("whole, s", "p50"), lambda figures: figures.latency_s.p50 if figures.latency_s else None, 2),
    _Column(("", "p99"), lambda figures: figures.latency_s.p99 if figures.latency_s else None, 2),
)
_PREFILL = _Column(("prefill", "tok/s"), lambda figures: figures.prefill_tok_s, 0)
_DECODE = _Column(("decode", "tok/s"), lambda figures: figures.decode_tok_s, 1)
_OUTPUT = _Column(("output", "tok/s"), lambda figures: figures.output_tok_s, 1)
_OPENING = _Column(("opening", "s"), lambda figures: figures.opening_s, 2)
_TURNS = _Column(("turns a", "minute"), lambda figures: figures.requests_per_minute, 2)
_CARD = (
    _Column(("tokens", "a joule"), lambda figures: figures.tokens_per_joule, 3),
    _Column(("card", "°C"), lambda figures: figures.hottest_c, 0),
)


def heading(run: Run) -> str:
    software = f" ({run.server.software} {run.server.version})" if run.server and run.server.version else ""
    if run.workload == "agents":
        load = f"{run.rounds} turns that add {run.turn_tokens} tokens and get {run.new_tokens}"
        names = ("context", "agents")
    else:
        manner = "sustained" if run.workload == "sustained" else "in bursts"
        load = f"{run.new_tokens} new tokens, {run.rounds} rounds, {manner}"
        names = ("prompt", "streams")
    upper, lower = zip(*(("", name) for name in names), *(column.heading for column in _columns(run)), strict=True)
    setting = f"{run.model} at {run.url}{software}: {run.prompts} prompts, {load}"
    return "\n".join([setting, *run.notes, "", _aligned(upper), _aligned(lower)])


def row(run: Run, case: Case) -> str:
    cells = [str(case.prompt_tokens), str(case.concurrency)]
    if case.figures is None:
        cells.append("failed")
    else:
        cells += [_number(column.figure(case.figures), column.places) for column in _columns(run)]
    return "\n".join([_aligned(cells), *(f"{'':{_WIDTH}} {note}" for note in case.notes)])


def _columns(run: Run) -> list[_Column]:
    if run.workload == "agents":
        columns = [_OPENING, *_FIRST_TOKEN, *_LATER_TOKENS, _DECODE, _TURNS]
    else:
        columns = [*_FIRST_TOKEN, *_LATER_TOKENS, _PREFILL, _DECODE, _OUTPUT]
    return [*columns, *_CARD] if run.gpu else columns


def _aligned(cells: Iterable[str]) -> str:
    return " ".join(f"{cell:>{_WIDTH}}" for cell in cells)


def _number(value: float | None, places: int) -> str:
    return "-" if value is None else f"{value:.{places}f}"
