import pytest

from ktlite.engine.cache import Match, PrefixCache, SnapshotKind
from tests.ktlite.engine.cache.rig import Rig, keys_of


def test_allocation_skips_the_padding_page_and_is_all_or_nothing():
    cache = PrefixCache(5, 0, False)
    assert cache.allocate(5) is None
    pages = cache.allocate(4)
    assert sorted(pages) == [1, 2, 3, 4]
    assert (cache.available_pages, cache.held_pages, cache.allocate(1)) == (0, 4, None)
    cache.release(pages)
    assert (cache.available_pages, cache.held_pages) == (4, 0)


def test_a_refused_allocation_evicts_nothing():
    rig, keys = Rig(4, 0), keys_of((1, 3))
    rig.serve(keys)
    assert rig.cache.allocate(5) is None
    assert rig.resumable(keys) == 3


def test_resuming_needs_a_snapshot():
    rig = Rig(20, 4)
    rig.serve(keys_of((1, 8)), {3: SnapshotKind.MARK, 7: SnapshotKind.PROMPT_END})
    assert rig.cache.peek(keys_of((1, 9)), 9) == Match(pages=7, matched_pages=8, cost=7)
    assert rig.cache.peek(keys_of((1, 9)), 6) == Match(pages=3, matched_pages=6, cost=3)
    assert rig.cache.peek(keys_of((1, 2), (2, 5)), 7) == Match(pages=0, matched_pages=2, cost=0)
    assert rig.cache.peek(keys_of((1, 9), salt="other"), 9) == Match(0, 0, 0)


def test_a_family_without_snapshots_resumes_at_any_page():
    rig = Rig(20, 0)
    rig.serve(keys_of((1, 8)))
    assert rig.serve(keys_of((1, 5), (2, 2))) == 5


def test_shared_pages_cost_nothing_and_outlast_one_of_their_holders():
    rig = Rig(6, 0)
    first = rig.start(keys_of((1, 4)))
    rig.compute(first, 4)
    assert rig.cache.peek(first.keys, 4).cost == 0
    second = rig.start(first.keys)
    assert second.pages == first.pages
    rig.cache.release(first.pages)
    assert (rig.cache.held_pages, rig.cache.allocate(3)) == (4, None)


def test_a_prefix_computed_twice_survives_the_eviction_of_the_first_copy():
    rig = Rig(9, 2)
    first, second = rig.start(keys_of((1, 3))), rig.start(keys_of((1, 5)))
    rig.compute(first, 3, SnapshotKind.PROMPT_END)
    rig.compute(second, 5, SnapshotKind.PROMPT_END)
    third = rig.start(second.keys)
    assert third.pages == first.pages + second.pages[3:]
    rig.cache.release(third.pages + first.pages)
    assert rig.cache.allocate(4)
    assert rig.start(second.keys).pages == second.pages
    rig.cache.audit()


def test_reserved_snapshots_are_never_evicted():
    cache = PrefixCache(4, 2, True)
    slots = [cache.reserve_snapshot() for _ in range(3)]
    assert slots == [0, 1, None]
    cache.discard_snapshot(1)
    assert cache.reserve_snapshot() == 1


def test_forgotten_pages_stay_with_their_holder_and_are_not_published_again():
    rig, keys = Rig(10, 4), keys_of((1, 6))
    run = rig.start(keys)
    rig.compute(run, 2, SnapshotKind.MARK)
    rig.compute(run, 5, SnapshotKind.PROMPT_END)
    rig.cache.forget(keys, 3)
    rig.compute(run, 6, SnapshotKind.REPLY_END)
    assert rig.cache.peek(keys, 6)[:2] == (2, 3)
    assert rig.cache.held_pages == 6
    rig.cache.release(run.pages)
    assert (rig.serve(keys), rig.resumable(keys)) == (2, 6)
    rig.cache.audit()


def test_misuse_is_an_error_and_leaves_the_books_balanced():
    cache = PrefixCache(5, 1, True)
    pages = cache.allocate(2)
    cache.publish(keys_of((1, 2)), pages)
    with pytest.raises(ValueError, match="no sequence holds it"):
        cache.release([4])
    with pytest.raises(ValueError, match="no sequence holds it"):
        cache.publish(keys_of((2, 1)), [4])
    with pytest.raises(ValueError, match="other tokens"):
        cache.publish(keys_of((2, 2)), pages)
    with pytest.raises(ValueError, match="only 1 keys"):
        cache.publish(keys_of((1, 1)), pages)
    with pytest.raises(ValueError, match="not reserved"):
        cache.discard_snapshot(0)
    cache.audit()


def test_the_audit_notices_a_leak():
    cache = PrefixCache(5, 1, True)
    cache._residency.pages.free.pop()
    with pytest.raises(RuntimeError, match="page slot is lost"):
        cache.audit()
