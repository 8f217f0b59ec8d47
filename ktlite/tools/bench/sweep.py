"""`ktlite bench URL`: every prompt length at every concurrency."""

import itertools
import threading
from concurrent.futures import Future
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click
from msgspec import Struct

from ktlite.errors import KtliteError
from ktlite.llm.remote import Remote
from ktlite.tools.bench import results, table
from ktlite.tools.bench.monitor import Monitor
from ktlite.tools.bench.plot import draw
from ktlite.tools.bench.prompts import Counting, Prompts, Prose
from ktlite.tools.bench.results import Case, Run
from ktlite.tools.bench.timing import Api, Timed, Timer


class Sweep(Struct, frozen=True, kw_only=True):
    """The command's flags."""

    url: str
    prompt_tokens: list[int]
    concurrency: list[int]
    new_tokens: int
    rounds: int
    warmup: int
    api: Api
    model: str | None
    text: str | None
    extra: dict[str, Any]
    gpu: int | None
    timeout: float


def run_sweep(sweep: Sweep, folder: Path) -> Run:
    """Saves after each case, so that an interrupted sweep keeps what it has measured."""
    server = Remote(sweep.url, sweep.timeout)
    model = sweep.model or server.first_model()
    timer = Timer(server, sweep.api, model, sweep.extra)
    prompts = _choose_prompts(sweep, timer)
    output = results.RunFolder(folder)
    with Monitor(server, sweep.gpu) as monitor:
        run = Run(
            name=folder.resolve().name,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            url=server.url,
            model=model,
            api=sweep.api,
            prompts=prompts.kind,
            new_tokens=sweep.new_tokens,
            rounds=sweep.rounds,
            gpu=monitor.gpu.name if monitor.gpu else None,
            notes=monitor.notes,
        )
        click.echo(table.heading(run))
        for length, streams in itertools.product(sweep.prompt_tokens, sweep.concurrency):
            monitor.case = f"{length}x{streams}"
            run.cases.append(_run_case(sweep, timer, prompts, length, streams))
            click.echo(table.row(run.cases[-1]))
            samples = list(monitor.samples)
            output.save(run, samples, draw([(run, samples)]))
    return run


def _choose_prompts(sweep: Sweep, timer: Timer) -> Prompts:
    if sweep.api == "completions" and sweep.text is None and (counting := Counting.detect(timer.time)):
        return counting
    return Prose(timer.time, sweep.text)


def _run_case(sweep: Sweep, timer: Timer, prompts: Prompts, length: int, streams: int) -> Case:
    rounds = []
    try:
        for _ in range(sweep.warmup + sweep.rounds):
            batch = [prompts.make(length, sweep.new_tokens) for _ in range(streams)]
            rounds.append(_at_once(timer, batch, sweep.new_tokens))
            for prompt, reply in zip(batch, rounds[-1], strict=True):
                if not prompts.is_right(prompt, reply.text):
                    raise KtliteError(f"Wrong output: {prompt[-20:]!r} went on {reply.text[:80]!r}.")
    except KtliteError as error:
        return Case(prompt_tokens=length, concurrency=streams, notes=[str(error)])
    timed = rounds[sweep.warmup :]
    notes = _caveats([reply for batch in timed for reply in batch], sweep.new_tokens)
    return Case(prompt_tokens=length, concurrency=streams, figures=results.summarize(timed), notes=notes)


def _at_once(timer: Timer, prompts: list[str], new_tokens: int) -> list[Timed]:
    def ask(prompt: str, outcome: Future[Timed]) -> None:
        try:
            outcome.set_result(timer.time(prompt, new_tokens))
        except Exception as error:
            outcome.set_exception(error)

    outcomes = [Future[Timed]() for _ in prompts]
    # Not an executor, whose threads would hold up Ctrl-C until their replies end.
    threads = [threading.Thread(target=ask, args=pair, daemon=True) for pair in zip(prompts, outcomes, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [outcome.result() for outcome in outcomes]


def _caveats(replies: list[Timed], new_tokens: int) -> list[str]:
    notes = []
    if any(reply.prompt_tokens is None for reply in replies):
        notes.append("The server reports no usage, so each chunk counts as one token.")
    elif short := sum(reply.new_tokens < new_tokens for reply in replies):
        notes.append(f"{short} of {len(replies)} replies ended early: the context is full, or ignore_eos is ignored.")
    cached = sum(reply.cached_tokens for reply in replies)
    if cached > 0.05 * sum(reply.prompt_tokens or 0 for reply in replies):
        notes.append(f"{cached} prompt tokens came from the server's cache.")
    return notes
