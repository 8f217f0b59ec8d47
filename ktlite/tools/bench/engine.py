"""`ktlite bench engine`: the engine's speed without HTTP, with and without drafts, and its GPU time by kernel."""

import copy
import itertools
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any, NamedTuple

import torch
from msgspec import Struct

from ktlite.config import Config
from ktlite.engine.assembly import open_engine
from ktlite.engine.engine import Engine
from ktlite.engine.machine import choose_device
from ktlite.errors import ConfigError, KtliteError
from ktlite.launch.preflight import obtain_model
from ktlite.launch.sockets import socket_folder
from ktlite.messages import Generate, Sampling
from ktlite.plan.machine import GB

_FIRST_TOKEN = 10  # past a vocabulary's control tokens
_STREAM_GAP = 997  # tokens between concurrent prompts, so that they do not share their experts
_PROFILED_STEPS = 20
_LISTED_KERNELS = 30


class EngineSweep(Struct, frozen=True, kw_only=True):
    """The command's own flags."""

    prompt_tokens: list[int]
    concurrency: list[int]
    new_tokens: int
    rounds: int
    warmup: int
    plain_too: bool
    kernels: bool


class Timing(NamedTuple):
    decode_tok_s: float | None  # None if each reply has one token
    line: str


class Workload:
    """Greedy requests whose prompts count through the vocabulary, so a synthetic checkpoint replays its routing."""

    def __init__(self, engine: Engine, new_tokens: int) -> None:
        self._engine = engine
        self._new_tokens = new_tokens
        self._next_token = _FIRST_TOKEN
        self._replies: dict[str, list[int]] = {}  # of the current round, by request id
        self._counts: dict[str, list[int]] = {}  # what a model that counts would reply

    def time_round(self, length: int, streams: int) -> Timing:
        before = self._engine.status()
        device = self._engine.runner.state.pages.device
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        resting_bytes = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0

        self._add(length, streams)
        started = time.perf_counter()
        first_token_at: dict[str, float] = {}
        prefilled = None  # the status at the first token
        while self._engine.has_work:
            for request_id in self._step():
                first_token_at.setdefault(request_id, time.perf_counter())
                prefilled = prefilled or self._engine.status()
        ended = time.perf_counter()
        after = self._engine.status()

        parts = [f"first token {max(first_token_at.values()) - started:.3f} s"]
        prefilled = prefilled or after
        expert_bytes = self._engine.runner.experts.host.shape.mean_bytes
        if read := (prefilled.disk_reads - before.disk_reads) * expert_bytes:
            parts.append(f"prefill read {read / 1e9 / (min(first_token_at.values()) - started):.2f} GB/s")
        speed = None
        if decoded := streams * (self._new_tokens - 1):
            speed = decoded / (ended - min(first_token_at.values()))
            hit_rate = (after.expert_hits - before.expert_hits) / (after.expert_uses - before.expert_uses)
            promotions = (after.promotions - before.promotions) / decoded
            parts += [f"decode {speed:.1f} tok/s", f"{hit_rate:.1%} hits", f"{promotions:.1f} promotions a token"]
            if read := (after.disk_reads - prefilled.disk_reads) * expert_bytes:
                waited = after.disk_seconds - before.disk_seconds
                parts.append(f"{read / 1e6 / decoded:.1f} MB read in {1000 * waited / decoded:.1f} ms a token")
        if drafted := after.drafted_tokens - before.drafted_tokens:
            parts.append(f"{after.accepted_tokens - before.accepted_tokens} of {drafted} drafts accepted")
        if device.type == "cuda":
            peak_bytes = torch.cuda.max_memory_allocated(device)
            parts += [f"scratch {(peak_bytes - resting_bytes) / GB:.2f} GB", f"peak {peak_bytes / GB:.2f} GB"]
        parts.append("counted" if self._replies == self._counts else "did not count")
        return Timing(speed, ", ".join(parts))

    def profile_round(self, length: int, streams: int) -> str:
        """The kernels of a decode step from the middle of the replies, or of the whole prefill if nothing decodes."""
        decodes = self._new_tokens > 1
        self._add(length, streams)
        while min(map(len, self._replies.values())) < self._new_tokens // 2:
            self._step()
        steps = 0
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            while self._engine.has_work and not (decodes and steps == _PROFILED_STEPS):
                self._step()
                steps += 1
            torch.cuda.synchronize(self._engine.runner.state.pages.device)
        while self._engine.has_work:
            self._step()
        return kernel_table(profiler.events(), max(steps, 1) if decodes else 1)

    def _add(self, length: int, streams: int) -> None:
        vocab_size = self._engine.limits.vocab_size
        self._replies = {}
        self._counts = {}
        for _ in range(streams):
            first = self._next_token
            tokens = [token % vocab_size for token in range(first, first + length + self._new_tokens)]
            self._next_token += len(tokens) + (_STREAM_GAP if streams > 1 else 1)
            request = Generate(
                id=str(first),
                prompt=tokens[:length],
                max_tokens=self._new_tokens,
                sampling=Sampling(temperature=0),
                cache_salt=str(time.time_ns()),  # no earlier prompt may help, even from the cache folder
            )
            self._replies[request.id] = []
            self._counts[request.id] = tokens[length:]
            self._engine.add(request)

    def _step(self) -> list[str]:
        """Returns the ids of the requests that got tokens."""
        outputs = self._engine.step()
        for output in outputs:
            if output.error:
                raise KtliteError(output.error)
            self._replies[output.id] += output.tokens
        return [output.id for output in outputs if output.tokens]


def time_engine(config: Config, sweep: EngineSweep) -> Iterator[str]:
    """Gives the report a line at a time."""
    if sweep.kernels and choose_device(config.device).type != "cuda":
        raise ConfigError("--kernels profiles a GPU, and none is in use.")
    folder = obtain_model(config)
    with socket_folder() as sockets, open_engine(config, folder, sockets) as engine:
        workload = Workload(engine, sweep.new_tokens)
        cases = list(itertools.product(sweep.prompt_tokens, sweep.concurrency))
        for length, streams in cases:
            yield from _time_case(engine, workload, sweep, length, streams)
        if sweep.kernels:  # last, so that the profiler cannot slow a timed round
            for length, streams in cases:
                yield f"\n{length}x{streams}:\n{workload.profile_round(length, streams)}"


def kernel_table(events: Iterable[Any], steps: int) -> str:
    """From the events of torch's profiler, the slowest kernels' time and calls in one of `steps`."""
    microseconds = Counter[str]()
    calls = Counter[str]()
    for event in events:
        if event.device_time:
            microseconds[event.name] += event.device_time
            calls[event.name] += 1
    rows = [
        f"{total / steps:10.1f} {calls[name] / steps:7.1f} {total / calls[name]:9.1f}  {name[:60]}"
        for name, total in microseconds.most_common(_LISTED_KERNELS)
    ]
    return "\n".join(["        µs   calls   µs each", *rows, f"{microseconds.total() / steps:10.1f} in all"])


def _time_case(engine: Engine, workload: Workload, sweep: EngineSweep, length: int, streams: int) -> Iterator[str]:
    name = f"{length}x{streams}"
    for _ in range(sweep.warmup):
        workload.time_round(length, streams)
    pairs = []
    for _ in range(sweep.rounds):
        timing = workload.time_round(length, streams)
        yield f"{name}: {timing.line}"
        if sweep.plain_too:
            with _without_drafts(engine):
                plain = workload.time_round(length, streams)
            yield f"{name}, plain: {plain.line}"
            if timing.decode_tok_s and plain.decode_tok_s:
                pairs.append((timing.decode_tok_s, plain.decode_tok_s))
    if pairs:
        speed, plain_speed = map(fmean, zip(*pairs, strict=True))
        yield f"{name}: {speed:.1f} tok/s with drafts and {plain_speed:.1f} without, {speed / plain_speed:.3f} times"


@contextmanager
def _without_drafts(engine: Engine) -> Iterator[None]:
    """The steps of `--speculate off`, in the same expert slots. The drafting policy learns nothing from them."""
    speculation = engine.speculation
    drafter = speculation.drafter
    policy = copy.deepcopy(speculation.policy)
    speculation.drafter = None
    yield
    speculation.drafter = drafter
    speculation.policy = policy
