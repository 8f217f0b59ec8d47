import os

import numpy as np

from cpu_experts import bandwidth
from cpu_experts.topology import PoolSpec


def test_every_pattern_reads_each_cache_line_once():
    region = np.random.default_rng(0).integers(0, 256, 4 << 20, np.uint8)
    for pattern in bandwidth._PATTERNS:
        assert bandwidth._read(region, np.zeros(1, np.int32), *pattern) == region[::64].sum()


def test_measuring_leaves_the_caller_unpinned():
    cpus = os.sched_getaffinity(0)
    regions = [np.ones(size, np.uint8) for size in (2_500_000, 100)]
    assert bandwidth.read_bandwidth(regions, [PoolSpec(None, (min(cpus),)), PoolSpec(None, tuple(cpus))]) > 0
    assert os.sched_getaffinity(0) == cpus
