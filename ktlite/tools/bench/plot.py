"""Runs side by side in one picture. A colour is a run, and a kind of dash is a concurrency."""

from collections.abc import Callable, Iterator, Sequence

from ktlite.tools.bench.results import Case, Figures, Run, Sample
from ktlite.tools.bench.svg import COLOURS, DASHES, Line, Panel, picture

Recorded = tuple[Run, Sequence[Sample]]

_BY_PROMPT: dict[str, Callable[[Figures], float | None]] = {
    "First token, median s": lambda figures: figures.first_token_s.p50,
    "Time per token, median ms": lambda figures: figures.per_token_ms.p50 if figures.per_token_ms else None,
    "Whole request, median s": lambda figures: figures.latency_s.p50 if figures.latency_s else None,
    "Decode, tokens a second in all": lambda figures: figures.decode_tok_s,
    "Prefill, tokens a second in all": lambda figures: figures.prefill_tok_s,
    "New tokens for each joule of the card": lambda figures: figures.tokens_per_joule,
}
_OVER_TIME = {
    "gpu_power_w": "GPU power, W",
    "gpu_temperature_c": "GPU temperature, °C",
    "gpu_busy_percent": "GPU busy, %",
    "pcie_to_gpu_gb_s": "PCIe to the GPU, GB/s",
    "cache_use_percent": "Cache in use, %",
    "expert_hit_percent": "Expert hits, %",
}


def draw(runs: Sequence[Recorded]) -> str:
    colours = [COLOURS[number % len(COLOURS)] for number in range(len(runs))]
    levels = sorted({case.concurrency for run, _ in runs for case in run.cases})
    dashes = {level: DASHES[number % len(DASHES)] for number, level in enumerate(levels)}
    measured = [
        ([case for case in run.cases if case.figures], colour) for (run, _), colour in zip(runs, colours, strict=True)
    ]
    panels = [
        Panel(title, "prompt tokens", list(_by_prompt(measured, dashes, figure)), is_sweep=True)
        for title, figure in _BY_PROMPT.items()
    ]
    panels += _by_concurrency(measured)
    for field, title in _OVER_TIME.items():
        series = [[(sample.seconds, getattr(sample, field)) for sample in samples] for _, samples in runs]
        panels.append(Panel(title, "seconds", [_line(*pair) for pair in zip(series, colours, strict=True)]))
    legend = [(_label(run), colour, "") for (run, _), colour in zip(runs, colours, strict=True)]
    legend += [(f"{level} at once", "#555", dash) for level, dash in dashes.items()]
    return picture([panel for panel in panels if any(line.points for line in panel.lines)], legend)


def _label(run: Run) -> str:
    return f"{run.name}: {run.model}" if run.workload == "bursts" else f"{run.name}, {run.workload}: {run.model}"


def _by_prompt(
    measured: list[tuple[list[Case], str]], dashes: dict[int, str], figure: Callable[[Figures], float | None]
) -> Iterator[Line]:
    for cases, colour in measured:
        for level, dash in dashes.items():
            chosen = [case for case in cases if case.concurrency == level]
            yield _line([(case.prompt_tokens, figure(case.figures)) for case in chosen if case.figures], colour, dash)


def _by_concurrency(measured: list[tuple[list[Case], str]]) -> Iterator[Panel]:
    for length in sorted({case.prompt_tokens for cases, _ in measured for case in cases}):
        lines = []
        for cases, colour in measured:
            chosen = [case for case in cases if case.prompt_tokens == length]
            points = [(case.concurrency, case.figures.output_tok_s) for case in chosen if case.figures]
            lines.append(_line(points, colour))
        yield Panel(f"Output after {length:,} tokens, tokens a second", "requests at once", lines, is_sweep=True)


def _line(points: Sequence[tuple[float, float | None]], colour: str, dash: str = "") -> Line:
    return Line(sorted((x, y) for x, y in points if y is not None), colour, dash)
