"""Time a pool process on experts that are cold in cache, beside a plain read of the same memory by the same cores.

Run: python -m benchmarks.pool --threads N [--tier T]. The default shapes are DeepSeek-V4-Flash's.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from cpu_experts.bandwidth import read_bandwidth
from cpu_experts.layout import BLOCK, ExpertLayout, split_width
from cpu_experts.mailbox import Mailbox
from cpu_experts.pools import Pools
from cpu_experts.store import ExpertStore
from cpu_experts.tiers import Tier, best_tier
from cpu_experts.topology import plan_cpus, read_topology

DOORBELL_TOKENS = 16  # larger batches go by ZeroMQ
SECONDS_A_CASE = 0.4


def fill(store: ExpertStore, threads: int) -> float:
    """Returns bytes per second."""
    rng, hidden, inter = np.random.default_rng(0), store.layout.hidden, store.layout.inter
    matrices = [
        (rng.integers(0, 256, (rows, n // 2), np.uint8), rng.integers(118, 122, (rows, n // BLOCK), np.uint8))
        for rows, n in ((inter, hidden), (inter, hidden), (hidden, inter))
    ]
    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as executor:
        list(executor.map(lambda expert: store.write(expert, *matrices), range(store.count)))
    return store.count * store.layout.expert_bytes / (time.perf_counter() - start)


def ring(mailbox: Mailbox) -> None:
    ticket = int(mailbox.request[0]) + 1
    mailbox.request[0] = ticket
    deadline = time.monotonic() + 10
    for done in map(memoryview, mailbox.done):
        while done[0] != ticket:
            if time.monotonic() > deadline:
                raise TimeoutError("a pool did not answer the doorbell")


def time_case(
    pools: Pools, mailbox: Mailbox, count: int, tokens: int, top_k: int, doorbell: bool
) -> tuple[float, float]:
    """The median seconds of a batch, and the mean number of experts that it reads."""
    rng, times, touched = np.random.default_rng(0), [], []
    mailbox.tokens[0], mailbox.experts[:] = tokens, -1
    if doorbell:
        pools.open_burst()
    order, end = rng.permutation(count), time.perf_counter() + SECONDS_A_CASE
    while len(times) < 3 or time.perf_counter() < end:
        if tokens == 1:  # in turn, since a random choice would often find its expert still in the L3 cache
            experts = order[(len(times) * top_k + np.arange(top_k)) % count]
        else:
            experts = np.argsort(rng.random((tokens, count)))[:, :top_k]
        mailbox.experts[:tokens, :top_k] = experts
        start = time.perf_counter()
        if doorbell:
            ring(mailbox)
        else:
            pools.submit(tokens)
            pools.wait()
        times.append(time.perf_counter() - start)
        touched.append(len(np.unique(experts)))
    pools.close_burst()
    return float(np.median(times)), float(np.mean(touched))


def report(pools: Pools, mailbox: Mailbox, store: ExpertStore, limit: float) -> None:
    cases = [(tokens, mailbox.top_k, tokens <= DOORBELL_TOKENS) for tokens in (1, 8, 64, 512)]
    for tokens, top_k, doorbell in [(1, 0, False), (1, 0, True), (1, 1, True), (1, 2, True), *cases]:
        took, touched = time_case(pools, mailbox, store.count, tokens, top_k, doorbell)
        rate = touched * store.layout.expert_bytes / took
        print(
            f"{tokens:3} tokens x {top_k} experts by {'doorbell' if doorbell else 'ZeroMQ':8}: {took * 1e6:7.0f} us, "
            f"{rate / 1e9:5.1f} GB/s, {rate / limit:4.0%} of the plain read",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, help="in all pools; by default every core but one")
    parser.add_argument("--tier", type=Tier, choices=list(Tier), default=best_tier())
    for name, default in (("hidden", 4096), ("inter", 2048), ("experts", 256), ("top-k", 6)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    plan = plan_cpus(read_topology(), options.threads, reserve=1)
    threads = [len(spec.cpus) for spec in plan.pools]
    layout = ExpertLayout(options.hidden, split_width(options.inter, threads), 10.0)
    with (
        closing(ExpertStore(layout, options.experts, [spec.node for spec in plan.pools])) as store,
        closing(Mailbox(layout.hidden, options.top_k, len(plan.pools), 512)) as mailbox,
        tempfile.TemporaryDirectory() as folder,
        closing(Pools(store, mailbox, plan.pools, options.tier, Path(folder))) as pools,
    ):
        filled = fill(store, sum(threads))
        mailbox.x[:], mailbox.weights[:] = np.random.default_rng(0).standard_normal(mailbox.x.shape), 1
        pools.wait_ready()
        limit = read_bandwidth(store, plan.pools)
        print(f"{options.tier}, threads {threads}, huge pages: {store.huge_pages}, filled at {filled / 1e9:.1f} GB/s")
        print(f"plain read: {limit / 1e9:.1f} GB/s", flush=True)
        if plan.spare:
            os.sched_setaffinity(0, plan.spare)
        report(pools, mailbox, store, limit)


if __name__ == "__main__":
    main()
