import numpy as np
import pytest

from cpu_experts.activation import Activation
from cpu_experts.compiling.simd import CACHE_LINE
from cpu_experts.kernels import warming
from cpu_experts.kernels.job import Slices, create_job
from cpu_experts.layout import ExpertLayout
from cpu_experts.tiers import Tier
from tests.cpu_experts.reference import ALL_MXFP4, MIXED

THREADS = 3
LAYOUTS = [ExpertLayout(256, (160,), Activation(7.0), formats) for formats in (ALL_MXFP4, MIXED)]


@pytest.fixture
def lines(monkeypatch):
    """Runs `warm` as Python, and lists what it prefetches."""
    addresses = []
    monkeypatch.setattr(warming, "prefetch", addresses.append)
    monkeypatch.setattr(warming, "load", np.ndarray.__getitem__)
    for name in "warm", "share_of", "_read_piece":
        monkeypatch.setattr(warming, name, getattr(warming, name).py_func)
    return addresses


def test_the_threads_read_gate_and_up_of_each_guess_once_and_nothing_else(lines):
    classes = [Slices(layout, np.zeros((2, layout.expert_bytes), np.uint8)) for layout in LAYOUTS]
    job = create_job(classes, np.arange(4, dtype=np.int32), 0, Tier.PORTABLE, THREADS, 1, 1)
    job = job._replace(**{name: getattr(job, name).view(np.recarray) for name in ("sizes", "classes", "planes")})
    for guess, (layout, memory) in zip((1, 3), classes, strict=True):
        lines.clear()
        for thread in range(THREADS):
            while warming.warm(job, thread, np.array([-1, guess, 4, -7], np.int32)):
                pass
        size = sum(each.matrix_bytes(160, 256) for each in layout.formats[:2])
        assert sorted(lines) == list(range(memory[1].ctypes.data, memory[1].ctypes.data + size, CACHE_LINE))
