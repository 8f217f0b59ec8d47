import numpy as np
import pytest

from ktlite.config import Promotion
from ktlite.experts.placement import Placement, Quota, Swap
from ktlite.experts.replay import replay

EAGER = Promotion(half_life=4, margin=0.5)


def one_class(layers, slots):
    return [Quota(range(layers), slots)]


def test_layers_start_with_equal_shares_or_with_the_most_used():
    assert sorted(Placement(one_class(3, 6), 4, EAGER).occupants[0]) == [0, 1, 4, 5, 8, 9]
    assert Placement(one_class(2, 2), 3, EAGER, np.array([[0, 0, 0.1], [0, 0.9, 0]])).occupants[0].tolist() == [4, 2]


def test_numbers_that_no_expert_has_get_no_slot():
    unused = np.array([[False] * 4, [False, False, True, True]]).reshape(-1)
    assert sorted(Placement(one_class(2, 6), 4, EAGER, unused=unused).occupants[0]) == [0, 1, 2, 3, 4, 5]


def test_a_score_halves_in_a_half_life_and_a_prompt_counts_like_decode():
    decoded, warmed = Placement(one_class(1, 1), 4, EAGER), Placement(one_class(1, 1), 4, EAGER)
    tokens = np.array([[1], [2], [2], [3], [2]])
    for used in tokens:
        decoded.observe(used)
    warmed.warm(tokens, np.arange(5)[::-1])
    assert decoded.scores[1] == pytest.approx(0.5)
    assert warmed.scores == pytest.approx(decoded.scores)


def test_one_use_displaces_nobody_and_two_displace_the_weakest():
    placement = Placement(one_class(1, 2), 8, Promotion())
    placement.observe(np.array([0, 5]))
    assert placement.swap() == []
    placement.observe(np.array([5]))
    assert placement.swap() == [Swap(size_class=0, slot=1, victim=1, newcomer=5)]


@pytest.mark.parametrize(("slots", "most_swaps"), [(0, None), (10, None), (10, 1), (10, 0), (32, None)])
def test_the_books_balance_and_busy_slots_are_left_alone(slots, most_swaps):
    rng, arriving, moved = np.random.default_rng(0), [], 0
    quotas = [Quota([0, 2], slots, most_swaps), Quota([1], slots // 2, most_swaps)]
    placement = Placement(quotas, 16, Promotion(half_life=4, margin=0, uploads_per_step=4))
    for _ in range(200):
        placement.observe(rng.integers(0, 48, 12))
        swaps = placement.swap(arriving)
        assert len(swaps) + len(arriving) <= (4 if most_swaps is None else 2 * most_swaps)
        assert not {swap.victim for swap in swaps}.intersection(arriving)
        for quota, occupants in zip(quotas, placement.occupants, strict=True):
            assert placement.slot_of[occupants].tolist() == list(range(quota.slots))
            assert set(occupants // 16) <= set(quota.layers)
        assert (placement.slot_of >= 0).sum() == slots + slots // 2
        arriving = [swap.newcomer for swap in swaps]
        moved += len(swaps)
    assert bool(moved) == (0 < slots < 32 and most_swaps != 0)


def test_the_uploads_of_a_step_go_to_the_class_that_gains_most():
    placement = Placement([Quota([0], 1), Quota([1], 1)], 4, Promotion(margin=0, uploads_per_step=1))
    placement.observe(np.array([2, 7, 7]))
    assert placement.swap() == [Swap(size_class=1, slot=0, victim=4, newcomer=7)]
    assert placement.swap() == [Swap(size_class=0, slot=0, victim=0, newcomer=2)]


@pytest.mark.parametrize(("second", "hits"), [(1, [0, 0, 0, 1]), (0, [0, 1, 0, 0])])
def test_replay_drops_the_victim_two_steps_later_and_has_the_newcomer_after_three(second, hits):
    trace = np.array([1, second, second, second]).reshape(4, 1, 1)
    result = replay(trace, one_class(1, 1), EAGER, np.zeros((1, 2)))
    assert result.hits[:, 0].tolist() == hits
    assert result.uploads[:3].tolist() == [0, 1, 0]


@pytest.mark.parametrize(("copies", "hits"), [(4, [4, 4, 4, 4]), (1.5, [1, 3, 4, 4]), (0.5, [0, 1, 1, 2])])
def test_replay_lets_copies_wait_for_a_slow_link(copies, hits):
    trace = np.tile(np.arange(4, 8), (7, 1, 1))
    result = replay(trace, one_class(1, 4), Promotion(margin=0), np.zeros((1, 8)), copies_per_step=copies)
    assert (4 * result.hits[:, 0]).tolist() == [0, 0, 0, *hits]


def test_promotion_follows_a_shift_that_a_static_placement_misses():
    trace = np.random.default_rng(0).integers(0, 8, (600, 2, 2))
    trace[300:] += 40
    usage = np.tile(np.arange(64) < 8, (2, 1)) / 4
    static = replay(trace, one_class(2, 16), Promotion(), usage, dynamic=False)
    assert (static.hit_rate, static.uploads_per_step) == (0.5, 0)
    assert replay(trace, one_class(2, 16), Promotion(), usage).hits[400:].mean() == 1


@pytest.mark.parametrize(("slots", "static", "least"), [(1024, 0.139, 0.585), (5120, 0.568, 0.925)])
def test_real_routing(shared_data, slots, static, least):
    decode = np.load(shared_data / "routing/v4_flash_decode.npz")
    counts = np.load(shared_data / "routing/v4_flash_agent_counts.npz")["counts"][decode["layers"]]
    arguments = decode["experts"], one_class(len(counts), slots), Promotion(), 6 * counts / counts.sum(1, keepdims=True)
    assert replay(*arguments, dynamic=False).hit_rate == pytest.approx(static, abs=1e-3)
    result = replay(*arguments)
    assert result.hit_rate >= least and result.uploads_per_step <= 20
