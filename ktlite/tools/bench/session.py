"""What the workloads for a server share: finding out what it is, sampling beside it, and saving each case."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec import Struct

from ktlite import __version__
from ktlite.errors import KtliteError
from ktlite.llm.remote import Remote
from ktlite.tools.bench import table
from ktlite.tools.bench.about import ask_about
from ktlite.tools.bench.lengths import Tokenizer
from ktlite.tools.bench.monitor import Monitor
from ktlite.tools.bench.plot import draw
from ktlite.tools.bench.prompts import Counting, Prompts, Prose
from ktlite.tools.bench.results import Case, Figures, Run, RunFolder, Workload
from ktlite.tools.bench.timing import Api, Timed, Timer
from ktlite.waiting import echo, waiting

# Takes a length of prompt and a concurrency. Gives the figures, and the reasons why they may mislead.
Measure = Callable[[int, int], tuple[Figures, list[str]]]


class Target(Struct, frozen=True, kw_only=True):
    """The flags that all workloads have."""

    url: str
    new_tokens: int
    api: Api
    model: str | None
    text: str | None
    extra: dict[str, Any]
    gpu: int | None
    timeout: float


class Session:
    def __init__(self, target: Target, folder: Path, usual_text: Callable[[], str]) -> None:
        self._target = target
        self._name = folder.resolve().name
        self._server = Remote(target.url, target.timeout)
        with waiting("Trying the server"):
            self._model = target.model or self._server.first_model()
            self.timer = Timer(self._server, target.api, self._model, target.extra)
            self.prompts = self._choose_prompts(usual_text)
            self._about = ask_about(self._server, self._model)
            self._output = RunFolder(folder)
            self.monitor = Monitor(self._server, target.gpu)

    def run(
        self,
        workload: Workload,
        rounds: int,
        turn_tokens: int | None,
        cases: Iterable[tuple[int, int]],
        measure: Measure,
    ) -> Run:
        """Saves after each case, so that an interrupted run keeps what it has measured."""
        notes = self.monitor.notes
        if self._about.version is None:
            notes = [*notes, "The server does not tell its version."]
        run = Run(
            name=self._name,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            url=self._server.url,
            model=self._model,
            api=self._target.api,
            prompts=self.prompts.kind,
            workload=workload,
            new_tokens=self._target.new_tokens,
            turn_tokens=turn_tokens,
            rounds=rounds,
            gpu=self.monitor.gpu.name if self.monitor.gpu else None,
            client=f"ktlite {__version__}",
            server=self._about,
            notes=notes,
        )
        echo(table.heading(run))
        with self.monitor:
            for length, streams in cases:
                run.cases.append(self._run_case(length, streams, measure))
                echo(table.row(run, run.cases[-1]))
                samples = list(self.monitor.samples)
                self._output.save(run, samples, draw([(run, samples)]))
        return run

    def _choose_prompts(self, usual_text: Callable[[], str]) -> Prompts:
        target = self._target
        if target.api == "completions" and target.text is None and (counting := Counting.detect(self.timer.time)):
            return counting
        return Prose(self.timer.time, Tokenizer.find(self._server, self._model), target.text or usual_text())

    def _run_case(self, length: int, streams: int, measure: Measure) -> Case:
        self.monitor.case = f"{length}x{streams}"
        before = self.timer.replies
        try:
            with waiting(f"Timing {self.monitor.case}", lambda: f"{self.timer.replies - before} replies have ended"):
                figures, notes = measure(length, streams)
        except KtliteError as error:
            return Case(prompt_tokens=length, concurrency=streams, notes=[str(error)])
        return Case(prompt_tokens=length, concurrency=streams, figures=figures, notes=notes)


def reply_caveats(replies: list[Timed], new_tokens: int) -> list[str]:
    if any(reply.prompt_tokens is None for reply in replies):
        return ["The server reports no usage, so each chunk counts as one token."]
    if short := sum(reply.new_tokens < new_tokens for reply in replies):
        return [f"{short} of {len(replies)} replies ended early: the context is full, or ignore_eos is ignored."]
    return []


def length_caveats(replies: list[Timed], length: int) -> list[str]:
    counts = {reply.prompt_tokens or length for reply in replies}
    if counts == {length}:
        return []
    spread = f"{min(counts)} to {max(counts)}" if len(counts) > 1 else f"{min(counts)}"
    return [f"Prompts had {spread} tokens, not {length}: the server has no /tokenize, or adds too many of its own."]
