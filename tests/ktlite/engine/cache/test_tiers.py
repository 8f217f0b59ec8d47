import pytest
import torch

from ktlite.engine.cache import SnapshotKind
from tests.ktlite.engine.cache.rig import PAGE_BYTES, Rig, keys_of


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("snapshots", [0, 1])
@pytest.mark.parametrize(("ram_pages", "with_folder"), [(64, False), (0, True), (16, True)])
def test_conversations_come_back_bit_for_bit(tmp_path, device, snapshots, ram_pages, with_folder):
    rig = Rig(10, snapshots, ram_pages, tmp_path if with_folder else None, device=device)
    conversations = [keys_of((name, 10)) for name in range(4)]
    assert [rig.serve(keys) for keys in conversations * 3] == [0] * 4 + [10] * 8
    assert all(cell.is_pinned() == (device == "cuda") for cell in rig.tiers.ram.cells)
    rig.cache.audit()
    rig.cache.close()


def test_ram_is_allocated_when_first_needed_and_stays_within_its_limit():
    rig = Rig(10, 1, ram_pages=25)
    rig.serve(keys_of((0, 10)))
    assert not rig.tiers.ram.cells
    for name in range(1, 8):
        rig.serve(keys_of((name, 10)))
    assert sum(cell.nbytes for cell in rig.tiers.ram.cells) == 25 * PAGE_BYTES


def test_side_requests_do_not_evict_a_long_conversation_from_ram():
    rig, conversation = Rig(20, 1, ram_pages=26), keys_of((0, 20))
    rig.serve(conversation)
    rig.cache.release(rig.cache.allocate(20))
    for name in range(1, 100):
        rig.serve(keys_of((name, 2)))
    assert rig.serve(conversation) == 20


def test_a_hit_shrinks_to_the_room_there_is():
    rig, keys = Rig(10, 2, ram_pages=30), keys_of((0, 10))
    rig.serve(keys, {4: SnapshotKind.MARK, 10: SnapshotKind.PROMPT_END})
    rig.cache.allocate(3)
    assert rig.cache.peek(keys, 10).cost == 10
    assert rig.start(keys).cached == 4
    rig.cache.audit()


def test_a_hit_needs_a_slot_for_its_snapshot():
    rig, keys = Rig(10, 1, ram_pages=30), keys_of((0, 5))
    rig.serve(keys)
    slot = rig.cache.reserve_snapshot()
    assert (rig.start(keys).cached, rig.cache.held_pages) == (0, 0)
    rig.cache.discard_snapshot(slot)
    assert rig.start(keys).cached == 5


def test_ram_that_cannot_be_allocated_is_one_warning(monkeypatch, caplog):
    def refuse(*args, **kwargs):
        raise RuntimeError("out of memory")

    rig = Rig(4, 0, ram_pages=30)
    monkeypatch.setattr(torch, "empty", refuse)
    assert [rig.serve(keys_of((name, 4))) for name in (0, 1, 0, 1)] == [0] * 4
    assert len(caplog.records) == 1
    assert "out of memory" in caplog.text
