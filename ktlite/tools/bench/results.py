"""A run's figures, and the folder that holds them."""

import csv
import io
import statistics
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from ktlite.errors import KtliteError
from ktlite.tools.bench.svg import is_picture
from ktlite.tools.bench.timing import Timed
from ktlite.tools.output import OutputFile, begins_with

VERSION = 1  # of both files
RESULTS = "results.json"
SAMPLES = "samples.csv"
PLOT = "plot.svg"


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
    prefill_tok_s: float | None  # until a round's last request has its first token
    decode_tok_s: float | None  # from a round's first token to its last, over all its requests
    output_tok_s: float  # over the whole of each round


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
    new_tokens: int
    rounds: int
    gpu: str | None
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


class _Versioned(Struct):
    version: int


def summarize(rounds: Sequence[Sequence[Timed]]) -> Figures:
    replies = [reply for batch in rounds for reply in batch]
    starts = np.array([min(reply.sent for reply in batch) for batch in rounds])
    firsts = np.array([[reply.arrivals[0] for reply in batch] for batch in rounds])
    ends = np.array([max(reply.arrivals[-1] for reply in batch) for batch in rounds])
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
        prefill_tok_s=prompt / float(sum(firsts.max(1) - starts)) or None,
        decode_tok_s=(new - len(replies)) / float(sum(ends - firsts.min(1))) if streamed else None,
        output_tok_s=new / float(sum(ends - starts)),
    )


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
    return begins_with(path, ",".join(Sample.__struct_fields__) + "\r\n")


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
