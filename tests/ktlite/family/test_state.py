import pytest
import torch

from ktlite.family.batch import SnapshotOrder
from ktlite.family.state import RING_SLACK, Field, Ring, State, StateLayout

LAYOUT = StateLayout(
    paged={"odd": Field((0, 2), 3, torch.uint8, 7), "wide": Field((1, 2), 2, torch.float32, 5)},
    rings={
        "window": Ring((0, 1, 2), 128, torch.float32, 3, reach=128),
        "recent": Ring((2,), 4, torch.float32, 2, reach=8),
        "unsaved": Ring((1,), 0, torch.float32, 2, reach=128),
    },
    running={"sums": Field((0, 2), 3, torch.float32, 5)},
)
RINGS = [(name, layer) for name, ring in LAYOUT.rings.items() for layer in ring.layers]


@pytest.fixture
def state():
    state = State(LAYOUT, pages=4, snapshots=3, lanes=3, pages_per_lane=2, device=torch.device("cpu"))
    state.snapshots[:] = 0xFF
    return state


def write(state, lane, positions):
    for name, layer in RINGS:
        ring = state.ring(name, layer)[lane]
        for position in positions:
            ring[position % len(ring)] = 10 * position + layer


def test_fields_fill_their_own_page_without_overlap(state):
    views = [state.paged(name, layer) for name, field in LAYOUT.paged.items() for layer in field.layers]
    state.pages[:] = 0
    for number, view in enumerate(views, 1):
        view[2] = number
    assert [view[2].unique().tolist() for view in views] == [[1], [2], [3], [4]]
    assert state.pages.any(1).tolist() == [False, False, True, False]


def test_the_layout_counts_the_bytes_of_a_lane(state):
    rings = sum(state.ring(name, layer)[0].nbytes for name, layer in RINGS)
    assert LAYOUT.lane_bytes == rings + 2 * state.running("sums", 0)[0].nbytes


def test_a_snapshot_carries_each_layers_running_state_as_it_was_then(state):
    for layer in (0, 1, 2):
        state.running("sums", 0)[1] = state.running("sums", 2)[1] = 10 + layer
        state.save(SnapshotOrder(1, 128, slot=2), layer)
    state.restore(SnapshotOrder(2, 128, slot=2))
    assert [state.running("sums", layer)[2].unique().tolist() for layer in (0, 2)] == [[10], [12]]
    assert not state.running("sums", 0)[0].any()


@pytest.mark.parametrize("by_layer", [False, True])
@pytest.mark.parametrize("ahead", [0, RING_SLACK])
@pytest.mark.parametrize("position", [128, 256, 640, 128 * 35])  # the last ends exactly where the window's ring does
def test_a_snapshot_carries_the_latest_positions_to_another_lane(state, position, ahead, by_layer):
    write(state, 1, range(position - 128, position + ahead))
    for layer in (0, 1, 2) if by_layer else (None,):
        state.save(SnapshotOrder(1, position, slot=1), layer)
    write(state, 1, range(200))
    state.restore(SnapshotOrder(2, position, slot=1))
    for name, layer in RINGS:
        ring, kept = state.ring(name, layer), torch.arange(position - LAYOUT.rings[name].rows, position)
        assert (ring[2, kept % ring.shape[1]] == 10 * kept[:, None] + layer).all()
        assert not ring[0].any()
    assert (state.snapshots[[0, 2]] == 0xFF).all()
