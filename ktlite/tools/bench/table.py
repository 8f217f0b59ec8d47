"""A sweep in the terminal, printed a row at a time."""

from ktlite.tools.bench.results import Case, Run, Spread

_HEADINGS = """\
                     first token, s          per token, ms     gap, ms         tokens a second
 prompt streams     p50     p90     p99     p50     p90     p99     p99 prefill  decode  output"""


def heading(run: Run) -> str:
    setting = f"{run.model} at {run.url}: {run.prompts} prompts, {run.new_tokens} new tokens, {run.rounds} rounds"
    return "\n".join([setting, *run.notes, "", _HEADINGS])


def row(case: Case) -> str:
    if (figures := case.figures) is None:
        cells = [str(case.prompt_tokens), str(case.concurrency), "failed"]
    else:
        cells = [
            f"{figures.prompt_tokens or case.prompt_tokens:.0f}",
            str(case.concurrency),
            *_percentiles(figures.first_token_s, 3),
            *_percentiles(figures.per_token_ms, 2),
            _percentiles(figures.gap_ms, 1)[-1],
            _number(figures.prefill_tok_s, 0),
            _number(figures.decode_tok_s, 1),
            _number(figures.output_tok_s, 1),
        ]
    return "\n".join([" ".join(f"{cell:>7}" for cell in cells), *(f"        {note}" for note in case.notes)])


def _percentiles(spread: Spread | None, places: int) -> list[str]:
    return [_number(getattr(spread, name, None), places) for name in ("p50", "p90", "p99")]


def _number(value: float | None, places: int) -> str:
    return "-" if value is None else f"{value:.{places}f}"
