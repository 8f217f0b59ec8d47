"""The limit that the pools are measured against: how fast their cores can read their memory, computing nothing."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np

from cpu_experts.compiling.intrinsics import address_of, fetch_add, prefetch
from cpu_experts.compiling.native import entry
from cpu_experts.compiling.simd import CACHE_LINE
from cpu_experts.topology import PoolSpec

_CHUNK = 1 << 20  # threads claim this many bytes at a time
_BYTES_A_THREAD = 256 << 20  # so many that it hardly matters that the threads start one after another
# Streams that a thread reads side by side, and how far ahead it prefetches each. CPUs differ in which is best.
_PATTERNS = ((1, 2048), (1, 8192), (2, 4096), (4, 2048), (8, 1024))


def read_bandwidth(regions: Sequence[np.ndarray], specs: Sequence[PoolSpec]) -> float:
    """Bytes per second while each pool reads its region, by the best of several patterns.

    The regions should be filled, and far larger than the caches. Less than a MiB in all gives 0.
    """
    samples = [
        region[: min(len(region) // _CHUNK * _CHUNK, _BYTES_A_THREAD * len(spec.cpus))]
        for region, spec in zip(regions, specs, strict=True)
    ]
    if not any(map(len, samples)):
        return 0
    _read(samples[0][:0], np.zeros(1, np.int32), 1, 0)  # compiles
    return max(_measure(samples, specs, *pattern) for pattern in _PATTERNS for _ in range(2))


def _measure(regions: list[np.ndarray], specs: Sequence[PoolSpec], streams: int, distance: int) -> float:
    cursors = [np.zeros(1, np.int32) for _ in specs]
    readers = [(part, cpu) for part, spec in enumerate(specs) for cpu in spec.cpus]
    barrier = Barrier(len(readers))

    def run(part: int, cpu: int) -> tuple[float, float]:
        try:
            os.sched_setaffinity(0, {cpu})
        finally:
            barrier.wait()
        start = time.perf_counter()
        _read(regions[part], cursors[part], streams, distance)
        return start, time.perf_counter()

    with ThreadPoolExecutor(len(readers)) as threads:
        spans = np.array(list(threads.map(run, *zip(*readers, strict=True))))
    return sum(region.size for region in regions) / float(spans.max() - spans.min())


@entry
def _read(region: np.ndarray, cursor: np.ndarray, streams: int, distance: int) -> int:
    """One byte of each cache line brings in all of it."""
    total = 0
    length = _CHUNK // streams
    while True:
        start = np.int64(fetch_add(cursor, 0, 1)) * _CHUNK
        if start >= len(region):
            return total
        for offset in range(start, start + length, CACHE_LINE):
            for stream in range(streams):
                prefetch(address_of(region, offset + stream * length + distance))
                total += region[offset + stream * length]
