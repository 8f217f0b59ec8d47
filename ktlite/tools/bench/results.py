"""A run's figures, and the folder that holds them."""

import csv
import io
import math
import statistics
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from msgspec import Struct

from ktlite.errors import KtliteError
from ktlite.tools.bench.about import About
from ktlite.tools.bench.svg import is_picture
from ktlite.tools.bench.timing import Timed
from ktlite.tools.output import OutputFile, begins_with

VERSION = 2  # of both files. Version 1 lacks the fields that have defaults here, and the last column
RESULTS = "results.json"
SAMPLES = "samples.csv"
PLOT = "plot.svg"

Workload = Literal["bursts", "sustained", "agents"]


class Spread(Struct, frozen=True):
    mean: float
    p50: float
    p90: float
    p99: float


class Figures(Struct, frozen=True, kw_only=True):
    requests: int
    prompt_tokens: float | None  # means, by the server's count
    new_tokens: float
    first_token_s: Spread
    per_token_ms: Spread | None  # of each reply's mean after its first token
    gap_ms: Spread | None  # between one chunk and the next
    latency_s: Spread | None = None  # from sending a request to its last token
    prefill_tok_s: float | None  # over the time in which a request awaits its first token
    decode_tok_s: float | None  # over the time between a burst's first token and its last
    output_tok_s: float  # over the time in which a request is open
    requests_per_minute: float | None = None  # likewise
    tokens_per_joule: float | None = None  # new tokens, and the card's energy alone
    hottest_c: float | None = None
    opening_s: float | None = None  # for an agent's first prompt, which no other figure counts


class CardUse(Struct):
    joules: float | None = None
    hottest_c: float | None = None


class Case(Struct, frozen=True, kw_only=True):
    prompt_tokens: int
    concurrency: int
    figures: Figures | None = None  # None if it failed
    notes: list[str] = []  # why it failed, or why the figures may mislead


class Run(Struct, kw_only=True):
    version: int = VERSION
    name: str
    started: str
    url: str
    model: str
    api: str
    prompts: str
    workload: Workload = "bursts"
    new_tokens: int
    turn_tokens: int | None = None  # what an agent's turn adds
    rounds: int  # or turns
    gpu: str | None  # the one that was sampled
    client: str | None = None
    server: About | None = None
    notes: list[str]
    cases: list[Case] = []


class Sample(Struct, kw_only=True):
    """A row of the CSV file. What has no source is left empty."""

    seconds: float
    case: str = ""
    gpu_power_w: float | None = None
    gpu_busy_percent: float | None = None
    gpu_memory_gb: float | None = None
    pcie_to_gpu_gb_s: float | None = None
    pcie_from_gpu_gb_s: float | None = None
    cache_use_percent: float | None = None
    expert_hit_percent: float | None = None  # since the last sample that had one
    running: float | None = None
    waiting: float | None = None
    gpu_temperature_c: float | None = None


class _Versioned(Struct):
    version: int


def summarize(bursts: Sequence[Sequence[Timed]], card: CardUse) -> Figures:
    """A burst's requests were sent together. Under sustained load each is a burst of its own, and they overlap."""
    replies = [reply for burst in bursts for reply in burst]
    prefill_s = _covered((reply.sent, reply.arrivals[0]) for reply in replies)
    open_s = _covered((reply.sent, reply.arrivals[-1]) for reply in replies)
    decode_s = _covered(
        (min(reply.arrivals[0] for reply in burst), max(reply.arrivals[-1] for reply in burst)) for burst in bursts
    )
    new = sum(reply.new_tokens for reply in replies)
    prompt = sum(reply.prompt_tokens or 0 for reply in replies)
    streamed = [reply for reply in replies if len(reply.arrivals) > 1 and reply.new_tokens > 1]
    return Figures(
        requests=len(replies),
        prompt_tokens=prompt / len(replies) or None,
        new_tokens=new / len(replies),
        first_token_s=_spread([reply.arrivals[0] - reply.sent for reply in replies]),
        per_token_ms=_spread_ms([(each.arrivals[-1] - each.arrivals[0]) / (each.new_tokens - 1) for each in streamed]),
        gap_ms=_spread_ms([later - earlier for reply in streamed for earlier, later in pairwise(reply.arrivals)]),
        latency_s=_spread([reply.arrivals[-1] - reply.sent for reply in replies]),
        prefill_tok_s=prompt / prefill_s or None,
        decode_tok_s=(new - len(replies)) / decode_s if streamed else None,
        output_tok_s=new / open_s,
        requests_per_minute=60 * len(replies) / open_s,
        tokens_per_joule=new / card.joules if card.joules else None,
        hottest_c=card.hottest_c,
    )


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """The seconds that lie in at least one of them."""
    seconds = 0.0
    reached = -math.inf
    for start, end in sorted(spans):
        if end > reached:
            seconds += end - max(start, reached)
            reached = end
    return seconds


def _spread(values: Sequence[float]) -> Spread:
    return Spread(statistics.fmean(values), *np.percentile(values, [50, 90, 99]).tolist())


def _spread_ms(seconds: Sequence[float]) -> Spread | None:
    return _spread([1000 * each for each in seconds]) if seconds else None


class RunFolder:
    """Refuses at once a folder in which saving would fail, or would replace a run or a file that is not ours."""

    def __init__(self, path: Path) -> None:
        self._results = OutputFile(path / RESULTS, "--out", _is_results)
        self._samples = OutputFile(path / SAMPLES, "--out", _is_samples)
        self._plot = OutputFile(path / PLOT, "--out", is_picture)
        for file in (self._results, self._samples, self._plot):
            file.check()
        if self._results.path.exists():
            raise KtliteError(f"{path} holds an earlier run. Choose another --out.")
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise KtliteError(f"Cannot make the folder {path}: {error.strerror}. Choose another --out.") from None
        self._samples.write("")

    def save(self, run: Run, samples: Sequence[Sample], plot: str) -> None:
        rows = ([round(x, 3) if isinstance(x, float) else x for x in msgspec.structs.astuple(row)] for row in samples)
        table = io.StringIO()
        csv.writer(table).writerows([Sample.__struct_fields__, *rows])
        self._results.write(msgspec.json.format(msgspec.json.encode(run)).decode() + "\n")
        self._samples.write(table.getvalue())
        self._plot.write(plot)


def _is_results(path: Path) -> bool:
    return begins_with(path, r'\{\n  "version": \d+,\n  "name": .*\n  "started": ')


def _is_samples(path: Path) -> bool:
    *in_every_version, last = Sample.__struct_fields__
    return begins_with(path, f"{','.join(in_every_version)}(,{last})?\r\n")


def load(path: Path) -> tuple[Run, list[Sample]]:
    """`path` is a run's folder, or its results file."""
    results = path / RESULTS if path.is_dir() else path
    try:
        data = results.read_bytes()
        if (version := msgspec.json.decode(data, type=_Versioned).version) > VERSION:
            raise KtliteError(f"{results} has version {version}, and this ktlite reads up to {VERSION}. Upgrade it.")
        samples = results.with_name(SAMPLES)
        rows = csv.DictReader(samples.read_text().splitlines() if samples.exists() else [])
        filled = [{key: value for key, value in row.items() if value} for row in rows]
        return msgspec.json.decode(data, type=Run), msgspec.convert(filled, list[Sample], strict=False)
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise KtliteError(f"{path} does not hold the results of `ktlite bench`: {error}") from None
