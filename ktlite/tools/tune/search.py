"""Looking for the fastest pools, one question at a time: cores, threads, layout, kernels, pages and shares."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from ktlite.config import Config, Pool
from ktlite.errors import ConfigError
from ktlite.plan.cores import Cores, choose_tier, format_cpu_list
from ktlite.plan.machine import Machine
from ktlite.tools.synthetic.trials import Timing, Trials

_WORTHWHILE = 1.03  # a smaller gain may be noise, and is no reason to leave the default
_TIMED_SHARE = 1 / 30  # of the whole time, for each trial; the rest starts pools and fills their memory

Candidates = Iterator[tuple[str, Config]]


@dataclass(frozen=True)
class Trial:
    name: str
    config: Config  # with every pool spelt out
    timing: Timing


@dataclass(frozen=True)
class Findings:
    trials: list[Trial]
    best: Trial
    skipped: list[str]  # for lack of time


def search(config: Config, machine: Machine, trials: Trials, seconds: float, tell: Callable[[Trial], None]) -> Findings:
    """Begins with the pools that `config` means."""
    deadline = time.monotonic() + seconds
    done: list[Trial] = []
    skipped = []

    def attempt(name: str, spelt_out: Config) -> Trial:
        done.append(Trial(name, spelt_out, trials.time_pools(spelt_out, seconds * _TIMED_SHARE)))
        tell(done[-1])
        return done[-1]

    cores = trials.cores(config)
    best = attempt(f"as planned, {_threads(sum(len(pool.cpus) for pool in cores.pools))}", _spelt_out(config, cores))
    for question in (_kinds_of_core, _thread_counts, _layouts, _kernels_and_pages, _shares):
        for name, candidate in list(question(best, trials.cores(best.config), machine)):
            try:
                candidate = _spelt_out(candidate, trials.cores(candidate))
            except ConfigError:  # this model or machine cannot be laid out that way
                continue
            if any(candidate == trial.config for trial in done):
                continue
            if time.monotonic() > deadline:
                skipped.append(name)
            elif (trial := attempt(name, candidate)).timing.bandwidth > _WORTHWHILE * best.timing.bandwidth:
                best = trial
    return Findings(done, best, skipped)


def _spelt_out(config: Config, cores: Cores) -> Config:
    """Equal widths for equal threads go without saying."""
    even = len({width / len(pool.cpus) for pool, width in zip(cores.pools, cores.widths, strict=True)}) == 1
    pools = tuple(
        Pool(node=pool.node, cores=format_cpu_list(pool.cpus), share=None if even else width)
        for pool, width in zip(cores.pools, cores.widths, strict=True)
    )
    return replace(config, pools=pools, cpu_threads=None)


def _threads(count: int) -> str:
    return f"{count} thread{'s' if count > 1 else ''}"


def _thread_counts(best: Trial, cores: Cores, machine: Machine) -> Candidates:
    for quarters in (3, 2, 1):
        pools = tuple(
            Pool(node=pool.node, cores=format_cpu_list(pool.cpus), threads=max(len(pool.cpus) * quarters // 4, 1))
            for pool in cores.pools
        )
        yield _threads(sum(pool.threads or 0 for pool in pools)), replace(best.config, pools=pools)


def _kinds_of_core(best: Trial, cores: Cores, machine: Machine) -> Candidates:
    all_cores = [core for node in machine.topology.nodes for core in node.cores]
    siblings = {cpu: core.cpus for core in all_cores for cpu in core.cpus}
    fast = {cpu for core in all_cores if not core.efficiency for cpu in core.cpus}
    variations = {"performance cores only": [fast.intersection(pool.cpus) or set(pool.cpus) for pool in cores.pools]}
    if machine.topology.cpu_limit is None:
        variations["both threads of each core"] = [
            {each for cpu in pool.cpus for each in siblings[cpu]} for pool in cores.pools
        ]
    for name, chosen in variations.items():
        pools = tuple(
            Pool(node=pool.node, cores=format_cpu_list(cpus)) for pool, cpus in zip(cores.pools, chosen, strict=True)
        )
        yield name, replace(best.config, pools=pools)


def _layouts(best: Trial, cores: Cores, machine: Machine) -> Candidates:
    if all(len(pool.cpus) > 1 for pool in cores.pools):
        halves = tuple(
            Pool(node=pool.node, cores=format_cpu_list(half))
            for pool in cores.pools
            for half in (pool.cpus[: len(pool.cpus) // 2], pool.cpus[len(pool.cpus) // 2 :])
        )
        yield f"{len(halves)} pools", replace(best.config, pools=halves)
    if len(cores.pools) > 1:
        joined = Pool(cores=format_cpu_list(cpu for pool in cores.pools for cpu in pool.cpus))
        yield "one pool", replace(best.config, pools=(joined,))


def _kernels_and_pages(best: Trial, cores: Cores, machine: Machine) -> Candidates:
    if choose_tier(best.config, machine) in ("amx", "avx512"):  # some CPUs slow their clock for it
        yield "avx2 kernels", replace(best.config, cpu_tier="avx2")
    if best.config.huge_pages:
        yield "small pages", replace(best.config, huge_pages=False)


def _shares(best: Trial, cores: Cores, machine: Machine) -> Candidates:
    seconds = best.timing.pool_seconds
    if max(seconds) > _WORTHWHILE * min(seconds):
        pools = tuple(
            replace(pool, share=width / lap)
            for pool, width, lap in zip(best.config.pools, cores.widths, seconds, strict=True)
        )
        yield "shares by each pool's speed", replace(best.config, pools=pools)
