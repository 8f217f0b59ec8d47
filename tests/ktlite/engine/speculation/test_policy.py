import random

import pytest

from ktlite.engine.speculation.policy import Policy

MISS_COST = 0.05


def speedup(
    acceptance,
    draft_cost,
    token_cost,
    confidence=0.7,
    tokens=4000,
    cold_steps=0,
    jump=0,
    misses=lambda at: 0,
    more_misses=1,
):
    """Of a simulated reply. A plain step takes one second, and any drafts add `jump`.

    A miss costs both alike, but drafted steps meet `more_misses` times as many.
    """
    rng, policy, made, spent = random.Random(0), Policy(), 0, 0.0
    while made < tokens:
        if not policy.wants_drafts(1):
            seconds = 1 + MISS_COST * misses(made)
            policy.record_plain(1, 5.0 if made < cold_steps else seconds, misses(made))
            made, spent = made + 1, spent + seconds
            continue
        width = policy.width([[confidence] * 5], 16)
        chance = acceptance(made) if callable(acceptance) else acceptance
        outcomes = [rng.random() < chance for _ in range(5)]
        right = min([*outcomes, False].index(False), width)
        policy.record_drafts([confidence] * 5, outcomes[: right + 1])
        missed = [more_misses * misses(made + row) for row in range(1 + width)]
        seconds = 1 + jump * bool(width) + token_cost * width + MISS_COST * sum(missed)
        policy.record_step(1, width, 1 + right, sum(missed[: 1 + right]), draft_cost, seconds)
        made, spent = made + 1 + right, spent + draft_cost + seconds
    return (made + MISS_COST * sum(map(misses, range(made)))) / spent


def best_speedup(acceptance, draft_cost, token_cost, jump=0):
    return max(
        sum(acceptance**n for n in range(width + 1)) / (1 + draft_cost + jump * bool(width) + token_cost * width)
        for width in range(6)
    )


def draft_in_vain(policy):
    while policy.expects_drafts:
        policy.record_step(1, 0, 1, 0, 0.25, 1.0)


def paused_after_gains():
    policy = Policy(lead_in=128)
    policy.record_plain(1, 1.0, 0)
    for _ in range(1000):
        policy.record_step(1, 5, 4, 0, 0.5, 2.75)
    draft_in_vain(policy)
    return policy


def sit_out_pause(policy):
    """The plain steps before the lead-in, and those in it."""
    states = []
    while not policy.wants_drafts(1):
        states.append(policy.expects_drafts)
        policy.record_plain(1, 1.0, 0)
    assert states == sorted(states)
    return states.count(False), states.count(True)


@pytest.mark.parametrize("costs", [(0.8, 0.2, 0.1), (0.9, 0.1, 0.5), (0.6, 0.0, 0.2)])
@pytest.mark.parametrize("confidence", [0.3, 0.95])
def test_it_comes_near_the_best_fixed_width(costs, confidence):
    assert speedup(*costs, confidence) > 0.9 * best_speedup(*costs)


@pytest.mark.parametrize("costs", [(0.2, 0.4, 0.2), (0.8, 0.3, 0.9), (0.0, 2.0, 1.0)])
def test_it_loses_little_where_drafts_do_not_pay(costs):
    assert speedup(*costs, confidence=0.99) > 0.985


def test_a_dear_first_draft_does_not_keep_steps_narrow():
    assert speedup(0.8, 0.1, 0.1, jump=0.5) > 0.9 * best_speedup(0.8, 0.1, 0.1, jump=0.5)


def test_a_burst_of_misses_is_not_blamed_on_drafts():
    def misses(at):
        return at % 4 * 3 + 30 * (at % 400 >= 300)

    plain = 1 + MISS_COST * sum(map(misses, range(400))) / 400
    assert speedup(0.9, 0.4, 0.2, misses=misses) > 0.9 * best_speedup(0.9, 0.4 / plain, (0.2 + plain - 1) / plain)


def test_the_misses_that_drafting_brings_are_blamed_on_it():
    # Without those misses the drafts would gain 1%, and with them they lose 5%.
    assert speedup(1, 2.4, 0.5, tokens=20000, misses=lambda at: 10 + at % 7 * 5, more_misses=1.11) > 0.98


def test_gains_carry_drafting_through_a_bad_spell_whose_loss_is_bounded():
    policy, bad_steps = Policy(), 0
    policy.record_plain(1, 1.0, 0)
    for _ in range(1000):
        policy.record_step(1, 5, 4, 0, 0.5, 2.75)
    saved = policy.saved_seconds
    while policy.expects_drafts:
        policy.record_step(1, 5, 1, 0, 0.5, 2.75)
        bad_steps += 1
    assert bad_steps > 20
    assert saved - policy.saved_seconds < 63


def test_it_comes_back_when_drafts_begin_to_pay():
    assert speedup(lambda made: 0.9 * (made > 1000), 0.2, 0.1, tokens=10000) > 1.8


def test_the_width_settles_only_while_confidence_makes_no_difference():
    policy, settled = Policy(), []
    for confidence in [0.95] * 6 + [0.94, 0.01]:
        policy.width([[confidence] * 5], 16)
        settled.append(policy.settled_width(1))
        assert policy.settled_width(2) is None
    assert settled == [None] * 4 + [5] * 3 + [None]


def test_a_paused_drafter_gets_its_lead_in():
    policy = Policy(lead_in=128)
    policy.record_plain(1, 1.0, 0)
    policy.record_step(1, 0, 1, 0, 6.0, 1.0)
    assert sit_out_pause(policy) == pytest.approx((800, 128), abs=1)


def test_earlier_gains_shorten_pauses_until_they_are_spent():
    policy, pauses = paused_after_gains(), []
    for _ in range(30):
        pauses.append(sit_out_pause(policy))
        draft_in_vain(policy)
    idle, lead_ins = zip(*pauses, strict=True)
    assert max(idle[:20]) < 135 and min(idle[-3:]) >= 600
    assert lead_ins == pytest.approx([128] * 30, abs=5)


def test_attempts_from_the_reserve_cost_under_three_percent():
    policy = paused_after_gains()
    saved, steps = policy.saved_seconds, 0
    for _ in range(10):
        steps += sum(sit_out_pause(policy))
        draft_in_vain(policy)
    assert 0.01 < (saved - policy.saved_seconds) / steps < 0.025  # keeping the windows up takes the rest


def test_one_stall_does_not_pause_drafting_but_many_do():
    policy, expected = Policy(), []
    policy.record_plain(1, 1.0, 0)
    for seconds in [2.0] * 3 + [500.0] * 11:
        policy.record_step(1, 5, 4, 0, 0.3, seconds)
        expected.append(policy.expects_drafts)
    assert expected == [True] * 13 + [False]


def test_slow_first_steps_do_not_make_drafts_look_cheap_for_long():
    assert speedup(0.2, 0.4, 0.4, cold_steps=8) > 0.96


def test_confident_drafts_get_a_wider_step_within_its_room():
    policy = Policy()
    assert policy.width([[0.01] * 5], 16) == 0
    assert policy.width([[0.99, 0.99, 0.01, 0.9]], 16) == 2
    assert policy.width([[0.99] * 5] * 5, 16) == 2
