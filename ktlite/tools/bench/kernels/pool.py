"""The CPU's pools on experts that are cold in cache, beside a plain read of the same memory by the same cores."""

import time
from collections.abc import Iterator, Sequence

import numpy as np

from cpu_experts.bandwidth import read_bandwidth
from ktlite.config import Config
from ktlite.experts.host import HostExperts
from ktlite.family.experts import ExpertShape
from ktlite.plan.machine import Machine
from ktlite.tools.bench.kernels.cases import row
from ktlite.tools.synthetic.trials import Trials, time_doorbell, time_zeromq

_DECODE_TOKENS = 16  # up to here a batch goes by the doorbell, and beyond by ZeroMQ
_SECONDS = 0.3  # for each case


def time_pools(config: Config, machine: Machine, shape: ExpertShape, counts: Sequence[int]) -> Iterator[str]:
    trials = Trials(shape, machine, shape.per_layer)  # a prefill spreads over a whole layer
    with trials.open_pools(config, max(counts)) as host:
        specs = trials.cores(config).pools
        mailbox = host.mailbox
        mailbox.x[:] = np.random.default_rng(0).standard_normal(mailbox.x.shape)
        mailbox.weights[:] = 1
        limit = read_bandwidth([host.store.region(part) for part in range(len(specs))], specs)
        threads = " + ".join(str(len(spec.cpus)) for spec in specs)
        title = f"CPU pools ({shape.formats[0]}, {host.tier}, threads: {threads})"
        yield f"{title}. The limit is a plain read: {limit / 1e9:.1f} GB/s"
        for tokens, each in [(1, 1), *((count, shape.top_k) for count in sorted(set(counts)))]:
            seconds, touched = _time_batches(host, tokens, each)
            yield row(f"pool, {tokens} tokens, {touched:.0f} experts", seconds, touched * trials.expert_bytes, limit)


def _time_batches(host: HostExperts, tokens: int, each: int) -> tuple[float, float]:
    """The median seconds of a batch, and the mean number of experts that it reads."""
    mailbox = host.mailbox
    count = host.store.count
    rng = np.random.default_rng(0)
    mailbox.tokens[0] = tokens
    mailbox.experts[:] = -1
    if doorbell := tokens <= _DECODE_TOKENS:
        host.pools.open_burst()
    seconds: list[float] = []
    touched = []
    order = rng.permutation(count)
    end = time.monotonic() + _SECONDS
    while len(seconds) < 3 or time.monotonic() < end:
        if tokens <= _DECODE_TOKENS:  # in turn, since a random choice would often find its expert still in the L3 cache
            experts = order.take(np.arange(tokens * each) + len(seconds) * tokens * each, mode="wrap")
        else:
            experts = rng.random((tokens, count)).argsort()[:, :each]
        mailbox.experts[:tokens, :each] = experts.reshape(tokens, each)
        seconds.append(max(time_doorbell(mailbox) if doorbell else time_zeromq(host, tokens)))
        touched.append(len(np.unique(experts)))
    host.pools.close_burst()
    return float(np.median(seconds)), float(np.mean(touched))
