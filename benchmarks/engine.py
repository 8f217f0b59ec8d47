"""Time the engine without HTTP, and show where the GPU's time goes.

    python -m benchmarks.engine CHECKPOINT --gpu-experts 43 --case 64:512 --case 4096:1 --kernels

It takes the flags of `ktlite serve`. A case is PROMPT:NEW[xSTREAMS]; a first run of it warms up, and is not reported.
Prompts count up through the vocabulary, which makes a replay checkpoint follow its routing trace.
"""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import click
import torch

from ktlite.checkpoint.locate import locate
from ktlite.cli.flags import config_flags, config_from
from ktlite.engine.assembly import open_engine
from ktlite.engine.engine import Engine
from ktlite.engine.speculation.drafters import MOST_DRAFTS
from ktlite.engine.speculation.policy import Policy
from ktlite.logs import start_logging
from ktlite.messages import Generate, Sampling

PROFILED_STEPS = 20


class Timing(NamedTuple):
    tokens_per_s: float
    report: str


class Race:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._cursor = engine, 10

    def time(self, prompt: int, new: int, streams: int) -> Timing:
        engine, started = self._engine, time.perf_counter()
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        resting, before = torch.cuda.memory_allocated(), engine.status()
        self._add(prompt, new, streams)
        stamps: dict[str, list[float]] = {}
        while engine.has_work:
            for output in engine.step():
                if output.error:
                    raise click.ClickException(output.error)
                stamps.setdefault(output.id, []).extend([time.perf_counter()] * len(output.tokens))
        after, firsts = engine.status(), [each[0] for each in stamps.values()]
        steps = streams * (new - 1)
        speed, report = steps / (time.perf_counter() - min(firsts)), f"first token {max(firsts) - started:.3f} s"
        if steps:
            report += (
                f", decode {speed:.1f} tok/s"
                f", {(after.expert_hits - before.expert_hits) / (after.expert_uses - before.expert_uses):.1%} hits"
                f", {(after.promotions - before.promotions) / steps:.1f} promotions a token"
            )
        if drafted := after.drafted_tokens - before.drafted_tokens:
            report += f", {after.accepted_tokens - before.accepted_tokens} of {drafted} drafts accepted"
        if peak := torch.cuda.max_memory_allocated():
            report += f", scratch {(peak - resting) / 2**30:.2f} GB, peak {peak / 2**30:.2f} GB"
        return Timing(speed, report)

    def kernels(self, prompt: int, new: int, streams: int) -> str:
        """Of a decode step, or of the whole prefill if the case decodes nothing."""
        engine, steps = self._engine, PROFILED_STEPS if new > 1 else 1
        self._add(prompt, new if new == 1 else (2 + 2 * (1 + MOST_DRAFTS)) * steps, streams)
        while new > 1 and not self._all_decoded(2 * steps):
            engine.step()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(steps if new > 1 else 1 << 30):
                if not engine.has_work:
                    break
                engine.step()
            torch.cuda.synchronize()
        while engine.has_work:
            engine.step()
        microseconds, calls = Counter[str](), Counter[str]()
        for event in profile.events():
            if event.device_time:
                microseconds[event.name[:60]] += event.device_time
                calls[event.name[:60]] += 1
        lines = [
            f"{total / steps:10.1f} us {calls[name] / steps:6.1f} x {total / calls[name]:8.1f}  {name}"
            for name, total in microseconds.most_common(30)
        ]
        return "\n".join([*lines, f"{microseconds.total() / steps:10.1f} us in all"])

    @contextmanager
    def without_drafts(self) -> Iterator[None]:
        """The steps of `--speculate off`, on the same expert slots."""
        speculation = self._engine.speculation
        drafter, speculation.drafter = speculation.drafter, None
        policy, speculation.policy = speculation.policy, Policy()
        yield
        speculation.drafter, speculation.policy = drafter, policy

    def _all_decoded(self, tokens: int) -> bool:
        running = self._engine.scheduler.running
        return bool(running) and all(sequence.generated >= tokens for sequence in running)

    def _add(self, prompt: int, new: int, streams: int) -> None:
        for stream in range(streams):
            ids = [token % self._engine.limits.vocab_size for token in range(self._cursor, self._cursor + prompt)]
            self._engine.add(Generate(id=str(stream), prompt=ids, max_tokens=new, sampling=Sampling(temperature=0)))
            self._cursor += prompt + new + (997 if streams > 1 else 1)


def announce(name: str, timing: Timing) -> float:
    print(f"{name}: {timing.report}", flush=True)
    return timing.tokens_per_s


@click.command(help=__doc__)
@click.option("--case", "cases", multiple=True, default=["64:512", "512:1", "64:128x8"])
@click.option("--kernels", is_flag=True, help="Run each case once more under the profiler.")
@click.option("--once", is_flag=True, help="Do without the warm-up, for cases that take long.")
@click.option("--runs", type=click.IntRange(1), default=1, help="Reported runs of each case.")
@click.option("--plain-too", is_flag=True, help="Alternate with runs without drafts, so that both share any drift.")
@config_flags
def main(
    cases: list[str], kernels: bool, once: bool, runs: int, plain_too: bool, config: Path | None, **flags: Any
) -> None:
    settings = config_from(config, flags)
    start_logging("benchmark")
    with (
        tempfile.TemporaryDirectory() as sockets,
        open_engine(settings, locate(settings.model), Path(sockets)) as engine,
    ):
        race, sizes = Race(engine), {}
        for case in cases:
            lengths, _, streams = case.partition("x")
            sizes[case] = (*map(int, lengths.split(":")), int(streams or 1))
            if not once:
                race.time(*sizes[case])
            speeds, plain_speeds = [], []
            for _ in range(runs):
                speeds.append(announce(case, race.time(*sizes[case])))
                if plain_too:
                    with race.without_drafts():
                        plain_speeds.append(announce(f"{case}, plain", race.time(*sizes[case])))
            if any(plain_speeds):
                speed, plain = fmean(speeds), fmean(plain_speeds)
                print(f"{case}: {speed:.1f} tok/s with drafts and {plain:.1f} without, {speed / plain:.3f} times")
        for case in cases if kernels else ():
            print(f"{case}:\n{race.kernels(*sizes[case])}", flush=True)


if __name__ == "__main__":
    main()
