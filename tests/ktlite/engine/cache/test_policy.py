import itertools

import pytest

from ktlite.engine.cache import SnapshotKind
from tests.ktlite.engine.cache.rig import Rig, keys_of

MARK, TURN, PROMPT_END, REPLY_END, INTERVAL = SnapshotKind


def snapshot_depths(rig, keys):
    return [depth for depth in range(1, len(keys) + 1) if rig.cache.has_snapshot(keys, depth)]


@pytest.mark.parametrize("snapshots", [0, 4])
def test_side_requests_do_not_evict_a_long_conversation_until_it_is_long_abandoned(snapshots):
    rig, conversation = Rig(64, snapshots), keys_of((0, 60))
    rig.serve(conversation)
    left = []
    for name in range(1, 3000):
        rig.serve(keys_of((name, 2)))
        left.append(rig.resumable(conversation))
    assert (left[2000], left[-1]) == (60, 0)


@pytest.mark.parametrize(("pages", "snapshots"), [(60, 0), (60, 8), (200, 2)])
def test_an_abandoned_conversation_soon_gives_way_to_shorter_ones_that_keep_missing(pages, snapshots):
    rig = Rig(pages, snapshots)
    rig.serve(keys_of((0, 50)))
    cached = [rig.serve(keys_of((name, 10))) for _ in range(10) for name in (1, 2)]
    assert cached[-10:] == [10] * 10


def test_of_equal_conversations_the_least_recently_used_loses_its_tail():
    rig, conversations = Rig(30, 0), [keys_of((name, 10)) for name in range(3)]
    for keys in [*conversations, conversations[0]]:
        rig.serve(keys)
    rig.cache.allocate(4)
    assert [rig.resumable(keys) for keys in conversations] == [10, 6, 10]


def test_pages_beyond_the_last_snapshot_go_first():
    rig, short, long = Rig(22, 4), keys_of((1, 2)), keys_of((2, 20))
    rig.serve(short)
    rig.serve(long, {10: INTERVAL})
    rig.cache.allocate(10)
    assert (rig.resumable(short), rig.resumable(long)) == (2, 10)


def test_pages_that_lose_their_snapshot_go_before_a_shorter_conversation():
    rig, short, long = Rig(22, 4), keys_of((1, 2)), keys_of((2, 20))
    rig.serve(long, {8: INTERVAL, 20: PROMPT_END})
    rig.cache.allocate(3)
    rig.cache.release(list(range(20, 23)))
    rig.serve(short)
    rig.cache.allocate(12)
    assert (rig.resumable(short), rig.resumable(long)) == (2, 8)


def test_intervals_are_thinned_and_the_mark_and_the_latest_stay():
    rig, keys = Rig(300, 10), keys_of((1, 260))
    rig.serve(keys, {**dict.fromkeys(range(8, 256, 8), INTERVAL), 3: MARK, 257: PROMPT_END, 260: REPLY_END})
    depths = snapshot_depths(rig, keys)
    assert {3, 257, 260} < set(depths)
    assert max(later - earlier for earlier, later in itertools.pairwise(depths)) <= 64


def test_a_prompt_end_outlasts_the_intervals_of_a_long_reply():
    rig, keys = Rig(100, 3), keys_of((1, 90))
    rig.serve(keys, {33: PROMPT_END, **dict.fromkeys(range(40, 90, 8), INTERVAL), 90: REPLY_END})
    assert {33, 90} < set(snapshot_depths(rig, keys))


@pytest.mark.parametrize("reply_is_sent_back", [True, False])
def test_the_old_turns_of_one_conversation_do_not_crowd_out_another(reply_is_sent_back):
    rig, other = Rig(400, 8), keys_of((0, 30))
    rig.serve(other)
    for depth in range(60, 120, 3):
        keys = keys_of((1, depth), (1 if reply_is_sent_back else 2, 2))
        cached = rig.serve(keys, {depth: PROMPT_END, depth + 2: REPLY_END})
        assert depth == 60 or cached == depth - (1 if reply_is_sent_back else 3)
    assert rig.resumable(other) == 30


def test_five_costly_snapshots_carry_a_conversation_whose_user_turns_drop_the_reasoning():
    rig, history = Rig(2000, 5, cost=7), [(0, 20)]
    for turn in range(1, 9):
        history.append((turn, 3))  # the last tool loop without its reasoning, and the user's message
        depth = 20 + 3 * turn
        cached = rig.serve(keys_of(*history, (100, 4)), {20: MARK, depth: TURN, depth + 4: REPLY_END})
        assert cached == (depth - 3 if turn > 1 else 0)
        for loop in range(4, 60, 5):
            snapshots = {depth + loop + 1: PROMPT_END, depth + loop + 5: REPLY_END}
            assert rig.serve(keys_of(*history, (100, loop + 5)), snapshots) == depth + loop
        rig.cache.audit()
    assert rig.resumable(keys_of((0, 20), (99, 1))) == 20


def test_a_snapshot_that_becomes_a_turn_outlasts_the_tool_loop():
    rig = Rig(200, 3, cost=7)
    rig.serve(keys_of((1, 9)), {9: REPLY_END})
    rig.cache.keep_for_next_turn(keys_of((1, 9)), 9)
    for depth in range(12, 90, 4):
        rig.serve(keys_of((1, depth)))
    assert rig.resumable(keys_of((1, 9), (2, 5))) == 9
