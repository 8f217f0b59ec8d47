"""Timing real pools, on random experts of the model's shape."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cpu_experts.pool.mailbox import Mailbox
from ktlite.config import Config
from ktlite.engine.machine import confined_to
from ktlite.errors import KtliteError
from ktlite.experts.calibration import measure_rates
from ktlite.experts.host import HostExperts
from ktlite.experts.split import Rates
from ktlite.family.experts import ExpertShape
from ktlite.plan.cores import Cores, choose_cores, choose_tier
from ktlite.plan.machine import GB, Machine
from ktlite.tools.synthetic.experts import random_expert

_SAMPLE_BYTES = 2 * GB  # for each node: well beyond the largest caches
_MAILBOX_TOKENS = 64
_STAGING_SLOTS = 8
_DEADLINE_S = 10


@dataclass(frozen=True)
class Timing:
    bandwidth: float  # bytes of experts per second
    pool_seconds: tuple[float, ...]  # until each pool had answered


class Trials:
    def __init__(self, shape: ExpertShape, machine: Machine, least_experts: int = 0) -> None:
        """The experts are of the model's commonest size class."""
        self._machine = machine
        self._model_shape = shape
        timed = max(shape.classes, key=lambda each: each.count)
        wanted = max(_SAMPLE_BYTES * len(machine.topology.nodes), least_experts * timed.expert_bytes)
        size = min(wanted, machine.topology.available_memory // 2)
        count = max(min(size // timed.expert_bytes, shape.count), shape.top_k)
        self._shape = ExpertShape((timed.formats,), count, shape.top_k, shape.hidden, shape.inter, shape.activation)
        self.expert_bytes = timed.expert_bytes
        self._matrices = random_expert(timed.formats, shape.hidden, shape.inter, np.random.default_rng(0))

    def cores(self, config: Config) -> Cores:
        return choose_cores(config, self._machine, self._model_shape)

    def time_pools(self, config: Config, seconds: float) -> Timing:
        """One token that misses half of its experts, sent as the engine would send it."""
        misses = max(self._shape.top_k // 2, 1)
        doorbell = self._machine.gpu is not None
        order = np.random.default_rng(0).permutation(self._shape.count)
        laps: list[list[float]] = []
        with self.open_pools(config) as host:
            mailbox = host.mailbox
            end = time.monotonic() + seconds
            mailbox.tokens[0] = 1
            mailbox.experts[0] = -1
            mailbox.weights[0] = 1
            mailbox.x[0] = np.random.default_rng(0).standard_normal(self._shape.hidden)
            if doorbell:
                host.pools.open_burst()
            while len(laps) < 5 or time.monotonic() < end:
                # In turn, since a random choice would often find its expert still in a cache.
                mailbox.experts[0, :misses] = order.take(
                    range(len(laps) * misses, (len(laps) + 1) * misses), mode="wrap"
                )
                laps.append(time_doorbell(mailbox) if doorbell else time_zeromq(host, 1))
            host.pools.close_burst()
        lap = float(np.median(np.max(laps, 1)))
        return Timing(misses * self.expert_bytes / lap, tuple(np.median(laps, 0).tolist()))

    def time_link(self, config: Config) -> Rates:
        with self.open_pools(config) as host:
            host.pin()
            staging = torch.empty(_STAGING_SLOTS, host.shape.mean_bytes, dtype=torch.uint8, device="cuda")
            return measure_rates(host, staging)

    @contextmanager
    def open_pools(self, config: Config, tokens: int = _MAILBOX_TOKENS) -> Iterator[HostExperts]:
        cores = self.cores(config)
        tier = choose_tier(config, self._machine)
        with ExitStack() as resources:
            sockets = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="ktlite-")))
            options: dict[str, Any] = {"huge_pages": config.huge_pages, "in_process": config.in_process}
            host = HostExperts(self._shape, cores.widths, cores.pools, tier, tokens, sockets, **options)
            resources.enter_context(closing(host))
            host.fill(lambda layer, expert: self._matrices, sum(len(pool.cpus) for pool in cores.pools))
            host.pools.wait_ready()
            resources.enter_context(confined_to(cores.spare))
            yield host


def time_doorbell(mailbox: Mailbox) -> list[float]:
    waiting = {pool: line.data for pool, line in enumerate(mailbox.done)}  # quicker to read than an array
    seconds = [0.0] * len(waiting)
    ticket = int(mailbox.request[0]) + 1
    started = time.perf_counter()
    mailbox.request[0] = ticket
    while waiting:
        waited = time.perf_counter() - started
        if waited > _DEADLINE_S:
            raise KtliteError("A pool did not answer. Try again when nothing else keeps the cores busy.")
        for pool in [pool for pool, done in waiting.items() if done[0] == ticket]:
            seconds[pool] = time.perf_counter() - started
            del waiting[pool]
    return seconds


def time_zeromq(host: HostExperts, tokens: int) -> list[float]:
    started = time.perf_counter()
    host.pools.submit(tokens)
    host.pools.wait()
    return [time.perf_counter() - started] * host.mailbox.pools
