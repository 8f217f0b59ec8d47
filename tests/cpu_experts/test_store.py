from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from cpu_experts import linux, store
from cpu_experts.layout import ExpertLayout
from cpu_experts.store import ExpertStore
from tests.cpu_experts.reference import random_matrix

LAYOUT = ExpertLayout(1024, (352, 160), 10.0)


def random_expert(seed):
    rng = np.random.default_rng(seed)
    return random_matrix(rng, 512, 1024), random_matrix(rng, 512, 1024), random_matrix(rng, 1024, 512)


def as_in_a_file(array):
    return np.frombuffer(b"\0" + array.tobytes(), np.uint8, offset=1).reshape(array.shape)


@pytest.mark.parametrize("huge_pages", [True, False])
def test_threads_write_slices_where_the_layout_says(huge_pages):
    def write(n):
        experts.write(n, *(tuple(map(as_in_a_file, matrix)) for matrix in random_expert(n)))

    with closing(ExpertStore(LAYOUT, 48, [0, None], huge_pages)) as experts, ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(48)))
        assert all((experts.memory.ctypes.data + start) % (2 << 20) == 0 for start in experts.region_starts)
        other_mapping, size = linux.map_shared(experts.descriptor), LAYOUT.slice_bytes[1]
        for n in range(48):
            gate, up, down = random_expert(n)
            pieces = gate[0][352:], up[0][352:], down[0][:, 176:], gate[1][352:], up[1][352:], down[1][:, 11:]
            want = np.concatenate([piece.ravel() for piece in pieces])
            assert np.array_equal(other_mapping[experts.region_starts[1] + n * size :][:size], want)
            assert np.array_equal(experts.slice(n, 1), want)


def test_a_refused_binding_warns_once_and_the_store_works(caplog):
    with closing(ExpertStore(LAYOUT, 1, [1000, 1001])) as experts:
        experts.write(0, *random_expert(0))
        assert experts.slice(0, 0).any()
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "cannot bind the experts to NUMA node 1000" in warning


def test_misplaced_pages_are_counted(monkeypatch):
    monkeypatch.setattr(store, "_has_other_nodes", lambda node: True)
    with closing(ExpertStore(LAYOUT, 4, [0, 1000])) as experts:
        try:
            linux.nodes_of(np.array([experts.memory.ctypes.data]))
        except OSError:
            pytest.skip("this system does not say where pages are")
        for n in range(4):
            experts.write(n, *random_expert(n))
        assert experts.misplaced_share() == 0.5


def test_bad_writes_are_refused():
    gate, up, down = random_expert(0)
    with closing(ExpertStore(LAYOUT, 1, [None, None])) as experts:
        with pytest.raises(ValueError, match=r"down codes must be uint8 \(1024, 256\)"):
            experts.write(0, gate, up, up)
        with pytest.raises(IndexError, match="no expert 1"):
            experts.write(1, gate, up, down)
