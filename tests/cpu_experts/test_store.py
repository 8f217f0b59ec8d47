from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from cpu_experts import linux, store
from cpu_experts.activation import Activation
from cpu_experts.formats import Quantized
from cpu_experts.layout import ExpertLayout
from cpu_experts.store import ExpertStore
from tests.cpu_experts.reference import ALL_MXFP4, ALL_Q8_0, MIXED, random_expert

LAYOUTS = [ExpertLayout(1024, (352, 160), Activation(10.0), formats) for formats in (ALL_MXFP4, ALL_Q8_0, MIXED)]
LAYOUT = LAYOUTS[0]


def expert(seed, layout=LAYOUT):
    return random_expert(np.random.default_rng(seed), layout)


def as_in_a_file(matrix):
    planes = (np.frombuffer(b"\0" + each.tobytes(), np.uint8, offset=1).reshape(each.shape) for each in matrix.planes)
    return Quantized(matrix.format, tuple(planes))


@pytest.mark.parametrize("huge_pages", [True, False])
def test_threads_write_slices_where_the_layout_says(huge_pages):
    matrices = [expert(place, LAYOUTS[0 if place < 20 else 2]) for place in range(36)]
    with closing(ExpertStore(LAYOUTS, [20, 0, 16], [0, None], huge_pages)) as experts, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda place: experts.write(place, *map(as_in_a_file, matrices[place])), range(36)))
        assert (experts.count, experts.places) == (36, (range(20), range(20, 20), range(20, 36)))
        assert all(experts.region(part).ctypes.data % (2 << 20) == 0 for part in range(2))
        slices = []
        for gate, up, down in matrices:
            pieces = [plane[352:] for plane in (*gate.planes, *up.planes)]
            pieces += [plane[:, plane.shape[1] * 352 // 512 :] for plane in down.planes]
            slices.append(np.concatenate([piece.ravel() for piece in pieces]))
        assert np.array_equal(experts.region(1), np.concatenate(slices))
        assert all(np.array_equal(experts.slice(place, 1), slices[place]) for place in range(36))
        other_mapping = linux.map_shared(experts.descriptor)
        for size_class, place in [(0, 0), (2, 20)]:
            size = LAYOUTS[size_class].slice_bytes[1]
            assert np.array_equal(other_mapping[experts.start(size_class, 1) :][:size], slices[place])


def test_a_refused_binding_warns_once_and_the_store_works(caplog):
    with closing(ExpertStore([LAYOUT], [1], [1000, 1001])) as experts:
        experts.write(0, *expert(0))
        assert experts.slice(0, 0).any()
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "cannot bind the experts to NUMA node 1000" in warning


def test_misplaced_pages_are_counted(monkeypatch):
    monkeypatch.setattr(store, "_has_other_nodes", lambda node: True)
    with closing(ExpertStore([LAYOUT], [4], [0, 1000])) as experts:
        try:
            linux.nodes_of(np.array([experts.memory.ctypes.data]))
        except OSError:
            pytest.skip("this system does not say where pages are")
        for n in range(4):
            experts.write(n, *expert(n))
        assert experts.misplaced_share() == 0.5


def test_bad_writes_are_refused_before_a_byte_changes():
    gate, up, down = expert(0)
    with closing(ExpertStore(LAYOUTS, [1, 1, 0], [None, None])) as experts:
        with pytest.raises(ValueError, match=r"down needs uint8 planes \[\(1024, 256\), \(1024, 16\)\], not uint8"):
            experts.write(0, gate, up, up)
        with pytest.raises(ValueError, match="gate must be Q8_0, not MXFP4"):
            experts.write(1, gate, up, down)
        for place in (2, -1):
            with pytest.raises(IndexError, match=f"no place {place}"):
                experts.write(place, gate, up, down)
        assert not experts.memory.any()


@pytest.mark.parametrize(
    ("layouts", "counts", "nodes", "reason"),
    [
        ([], [], [None], "share their hidden size and widths"),
        (
            [LAYOUT, ExpertLayout(1024, (256, 256), Activation(10.0), MIXED)],
            [1, 1],
            [None, None],
            "share their hidden size",
        ),
        ([LAYOUT], [1], [None], "as many NUMA nodes"),
        ([LAYOUT], [1, 1], [None, None], "cannot hold"),
        ([LAYOUT], [-1], [None, None], "cannot hold"),
    ],
)
def test_impossible_stores_are_refused(layouts, counts, nodes, reason):
    with pytest.raises(ValueError, match=reason):
        ExpertStore(layouts, counts, nodes)
