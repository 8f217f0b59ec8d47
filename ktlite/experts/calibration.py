"""Measuring at start-up how fast this machine's pools, PCIe link and GPU move experts."""

import itertools
import time
from collections.abc import Iterator
from statistics import median

import numpy as np
import torch
from torch import Tensor

from ktlite.experts.host import HostExperts
from ktlite.experts.split import Rates

_ROUNDS = 5
_SHORT_TOKENS = 2
_LONG_TOKENS = 16
_MANY_TOKENS = 48


def measure_rates(host: HostExperts, staging: Tensor) -> Rates:
    """For an expert of mean size. `staging` is slots for the host's commonest size class, which is what is timed."""
    # Each round takes other experts, since the last ones are still in the CPU's cache.
    experts = itertools.cycle(host.experts_of(host.commonest_class))
    top_k = host.mailbox.top_k
    distinct = _LONG_TOKENS * top_k
    host.mailbox.x[:_MANY_TOKENS] = np.random.default_rng(0).standard_normal((_MANY_TOKENS, host.shape.hidden))
    host.mailbox.weights[:_MANY_TOKENS] = 1

    def pool_seconds(tokens: int, different: int) -> float:
        chosen = host.homes[list(itertools.islice(experts, different))]
        host.mailbox.experts[:tokens] = np.resize(chosen, (tokens, top_k))
        started = time.perf_counter()
        host.pools.submit(tokens)
        host.pools.wait()
        return time.perf_counter() - started

    # Differences leave out ZeroMQ's trip and the pools' waking, which the doorbell does not pay.
    short, long = (
        median(pool_seconds(size, size * top_k) for _ in range(_ROUNDS)) for size in (_SHORT_TOKENS, _LONG_TOKENS)
    )
    read = max((long - short) / (distinct - _SHORT_TOKENS * top_k), long / distinct / 2)
    trip = long - distinct * read
    busy = median(pool_seconds(_MANY_TOKENS, top_k) for _ in range(3))
    pair = max(busy - trip, busy / 2) / (_MANY_TOKENS * top_k)
    laps = [_elapsed(_start_uploads(host, experts, staging, len(staging))) for _ in range(_ROUNDS)]
    upload = median(laps) / len(staging)

    slowdowns = []
    for _ in range(_ROUNDS):
        # As many uploads as would last as long as the pools' work.
        count = min(max(round(distinct * read / upload), 1), 2 * distinct)
        marks = _start_uploads(host, experts, staging, count)
        pool = pool_seconds(_LONG_TOKENS, distinct) / long
        slowdowns.append((pool + _elapsed(marks) / count / upload) / 2)
    rates = Rates(upload, read, pair, float(np.clip(median(slowdowns), 1, 2)), device_read=_device_read(staging))
    return rates.scaled(host.shape.mean_bytes / staging.shape[1])


def _device_read(staging: Tensor) -> float:
    """Half of the slots are copied to the others, which moves as many bytes as reading them all."""
    half = len(staging) // 2
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS + 1)]
    for mark in marks:
        staging[:half].copy_(staging[half : 2 * half])
        mark.record()
    return median(_elapsed(list(pair)) for pair in itertools.pairwise(marks)) / len(staging)


def _start_uploads(host: HostExperts, experts: Iterator[int], staging: Tensor, count: int) -> list[torch.cuda.Event]:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    marks[0].record()
    for index in range(count):
        host.upload(next(experts), staging[index % len(staging)])
    marks[1].record()
    return marks


def _elapsed(marks: list[torch.cuda.Event]) -> float:
    marks[1].synchronize()
    return marks[0].elapsed_time(marks[1]) / 1000
