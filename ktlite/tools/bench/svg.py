"""Line charts as one self-contained SVG file."""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from ktlite.tools.output import begins_with

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("", "7 4", "2 3", "10 3 2 3", "14 5", "2 7")

_COLUMNS = 3
_LEGEND_ROW = 20
_WIDTH, _HEIGHT = 400, 280  # of a panel
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 376, 40, 230  # a panel's axes
_OPENING = (
    r'<svg xmlns="http://www.w3.org/2000/svg" width="1200" height="\d+" viewBox="0 0 1200 \d+" '
    r'font-family="sans-serif" font-size="12" fill="#333">\n<rect '
)


class Line(NamedTuple):
    points: Sequence[tuple[float, float]]
    colour: str
    dash: str = ""


class Panel(NamedTuple):
    title: str
    x_title: str
    lines: Sequence[Line]
    is_sweep: bool = False  # x takes a few chosen values, which are marked and spread on a log scale


def picture(panels: Sequence[Panel], legend: Sequence[tuple[str, str, str]]) -> str:
    """Each entry of the legend is a label, a colour and a dash."""
    top = _LEGEND_ROW * (1 + math.ceil(len(legend) / _COLUMNS))
    width = _COLUMNS * _WIDTH
    height = top + _HEIGHT * math.ceil(len(panels) / _COLUMNS)
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for number, (label, colour, dash) in enumerate(legend):
        x, y = number % _COLUMNS * _WIDTH + _LEFT, (number // _COLUMNS + 1) * _LEGEND_ROW
        parts.append(_stroke([(x, y), (x + 32, y)], colour, dash))
        parts.append(_text(x + 40, y + 4, label if len(label) < 52 else f"{label[:50]}…", "start"))
    for number, panel in enumerate(panels):
        x, y = number % _COLUMNS * _WIDTH, top + number // _COLUMNS * _HEIGHT
        parts += [f'<g transform="translate({x} {y})">', *_panel(panel), "</g>"]
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    return "\n".join([f'<svg {frame} font-family="sans-serif" font-size="12" fill="#333">', *parts, "</svg>\n"])


def is_picture(path: Path) -> bool:
    """Whether `picture` made this file."""
    return begins_with(path, _OPENING)


def _panel(panel: Panel) -> Iterator[str]:
    xs, ys = zip(*(point for line in panel.lines for point in line.points), strict=True)
    x_ticks = sorted(set(xs)) if panel.is_sweep else _round_ticks(max(xs))
    y_ticks = _round_ticks(max(ys))
    across = _scale(x_ticks, _LEFT, _RIGHT, math.log if panel.is_sweep else float)
    up = _scale(y_ticks, _BOTTOM, _TOP, float)
    yield f'<g font-weight="bold">{_text(_LEFT, _TOP - 14, panel.title, "start")}</g>'
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 36, panel.x_title, "middle")
    for tick in y_ticks:
        yield _stroke([(_LEFT, up(tick)), (_RIGHT, up(tick))], "#e2e2e2" if tick else "#888", width=1)
        yield _text(_LEFT - 8, up(tick) + 4, f"{tick:,g}", "end")
    for tick in x_ticks:
        yield _text(across(tick), _BOTTOM + 18, f"{tick:,.8g}", "middle")
    for line in panel.lines:
        places = [(across(x), up(y)) for x, y in line.points]
        yield _stroke(places, line.colour, line.dash, width=2 if panel.is_sweep else 1.2)
        if panel.is_sweep:
            for (x, y), (_, value) in zip(places, line.points, strict=True):
                yield _mark(x, y, line.colour, value)


def _round_ticks(most: float) -> list[float]:
    """From zero, in at most five steps of a round size."""
    most = most or 1
    power = 10 ** math.floor(math.log10(most / 5))
    step = next(factor * power for factor in (1, 2, 2.5, 5, 10) if 5 * factor * power >= most)
    return [step * number for number in range(math.ceil(most / step) + 1)]


def _scale(ticks: Sequence[float], start: int, end: int, warp: Callable[[float], float]) -> Callable[[float], float]:
    low, high = warp(ticks[0]), warp(ticks[-1])
    return lambda value: start + (end - start) * ((warp(value) - low) / (high - low) if high > low else 0.5)


def _stroke(points: Sequence[tuple[float, float]], colour: str, dash: str = "", width: float = 2) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    style = f'fill="none" stroke="{colour}" stroke-width="{width}" stroke-dasharray="{dash or "none"}"'
    return f'<polyline points="{path}" {style}/>'


def _mark(x: float, y: float, colour: str, value: float) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"><title>{value:.4g}</title></circle>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
