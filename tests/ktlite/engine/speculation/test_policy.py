"""The policy is judged by what simulated replies take, beside the best fixed width and plain decoding."""

import random
from dataclasses import replace

import pytest

from ktlite.engine.speculation.policy import DraftPolicy
from tests.ktlite.engine.speculation.simulation import (
    CPU_LOOKUP,
    HEAD,
    LOOKUP,
    MOST_DRAFTS,
    Simulation,
    bursty_misses,
    drafts_with,
)

TOKENS = 4000
MISSES = {"100%": [0], "50%": bursty_misses(5), "17%": bursty_misses(20)}  # by the share of experts that is resident
GOOD = drafts_with([0.8] * TOKENS)
BAD = drafts_with([0.2] * TOKENS, confidence=0.8)

drafters = pytest.mark.parametrize("costs", [HEAD, LOOKUP, CPU_LOOKUP], ids=["head", "lookup", "lookup on a CPU"])
residencies = pytest.mark.parametrize("resident", MISSES)


class Fixed(DraftPolicy):
    """Always drafts, and checks so many."""

    def __init__(self, width):
        super().__init__()
        self.width = lambda *_: width
        self.settled_width = lambda *_: width

    def wants_drafts(self, sequences):
        return True

    def record_step(self, *measured):
        pass


def simulation(costs, resident="100%"):
    return Simulation(DraftPolicy(costs.window), costs, MISSES[resident])


def best_speedup(costs, drafts, resident="100%"):
    """With hindsight: of any fixed width, or of never drafting."""
    widths = range(1, MOST_DRAFTS + 1)
    return max(1, *(Simulation(Fixed(width), costs, MISSES[resident]).speedup(drafts) for width in widths))


@drafters
@residencies
def test_good_drafts_come_near_the_best_fixed_width(costs, resident):
    assert simulation(costs, resident).speedup(GOOD) > 0.95 * best_speedup(costs, GOOD, resident)


@drafters
@residencies
def test_bad_drafts_cost_under_three_percent(costs, resident):
    assert simulation(costs, resident).speedup(BAD) > 0.97


@pytest.mark.parametrize(
    "costs", [replace(HEAD, drafting=5), replace(HEAD, first_draft=9), replace(LOOKUP, later_draft=3, first_draft=3)]
)
def test_so_do_good_drafts_that_are_too_dear(costs):
    assert simulation(costs).speedup(GOOD) > 0.97


def test_so_do_drafts_that_lose_only_by_the_misses_that_they_bring():
    perfect = drafts_with([1.0] * 20000)
    assert simulation(replace(HEAD, miss=1, drafting=18), "17%").speedup(perfect) > 0.97


@pytest.mark.parametrize("confidence", [0.3, 0.99])
def test_a_drafter_may_misjudge_itself(confidence):
    drafts = drafts_with([0.7] * TOKENS, confidence=confidence)
    assert simulation(LOOKUP, "50%").speedup(drafts) > 0.95 * best_speedup(LOOKUP, drafts, "50%")


def test_a_drafter_that_knows_its_chances_beats_every_fixed_width():
    drafts = drafts_with(random.Random(1).choices([0.98, 0.1], [4, 1], k=TOKENS))
    assert simulation(HEAD, "50%").speedup(drafts) > 1.03 * best_speedup(HEAD, drafts, "50%")


def test_a_dear_first_draft_does_not_keep_steps_narrow():
    costs = replace(LOOKUP, first_draft=1.2)
    assert simulation(costs).speedup(GOOD) > 0.9 * best_speedup(costs, GOOD)


def test_a_burst_of_misses_is_not_blamed_on_drafts():
    misses = [token % 4 * 3 + 30 * (token >= 300) for token in range(400)]
    drafts = drafts_with([0.95] * TOKENS)
    always = Simulation(Fixed(MOST_DRAFTS), HEAD, misses).speedup(drafts)
    assert Simulation(DraftPolicy(HEAD.window), HEAD, misses).speedup(drafts) > 0.97 * always > 1


@drafters
def test_it_follows_replies_whose_drafts_turn_bad_and_good_again(costs):
    stream = simulation(costs)
    first, bad, again = map(stream.speedup, (GOOD, BAD, GOOD))
    assert bad > 0.97
    assert again > 0.9 * first > 1.4


def test_a_few_bad_drafts_do_not_pause_good_ones():
    spoilt = [*GOOD[:2000], *BAD[:20], *GOOD[2000:]]
    assert simulation(HEAD).speedup(spoilt) > 0.98 * simulation(HEAD).speedup(GOOD)


@pytest.mark.parametrize("stalled", [range(3, 4), range(1000, 1006)], ids=["plain", "drafted"])
def test_a_stall_does_not_pause_good_drafts(stalled):
    stream = simulation(HEAD)
    stream.stalls = {stalled: 1000}
    assert stream.speedup(GOOD) > 0.99 * simulation(HEAD).speedup(GOOD)
    assert not stream.stalls


def test_slow_first_steps_do_not_make_drafts_look_cheap_for_long():
    stream = simulation(HEAD)
    stream.stalls = {range(token, token + 1): 4 * HEAD.plain for token in range(9)}
    assert stream.speedup(BAD) > 0.96


@residencies
def test_the_time_that_it_reports_as_saved_is_true(resident):
    stream = simulation(LOOKUP, resident)
    speedup = stream.speedup(GOOD)
    assert 1 + stream.policy.saved_seconds / stream.spent == pytest.approx(speedup, rel=0.03)


def test_a_paused_head_gets_its_lead_in_and_no_more():
    stream = simulation(HEAD)
    while stream.policy.expects_drafts:
        stream.speedup(BAD[:1])
    expected = []
    while not stream.policy.wants_drafts(1):
        expected.append(stream.policy.expects_drafts)
        stream.policy.record_plain(1, 1.0, 0)
    assert expected == sorted(expected)
    assert expected.count(True) == HEAD.window


def trained_policy(sequences):
    policy = DraftPolicy()
    while not policy.wants_drafts(sequences):
        policy.record_plain(sequences, 1.0, 0)
    policy.record_step(sequences, 5 * sequences, 4 * sequences, 0, 0.2, 1.5)
    return policy


def test_each_number_of_sequences_is_timed_for_itself():
    assert not trained_policy(1).wants_drafts(2)


def test_confident_drafts_get_a_wider_step_within_its_room():
    assert trained_policy(1).width([[0.01] * 5], 16) == 0
    assert trained_policy(1).width([[0.99, 0.99, 0.01, 0.9]], 16) == 2
    assert trained_policy(5).width([[0.99] * 5] * 5, 16) == 2


def test_the_width_is_settled_only_while_confidence_makes_no_difference():
    policy = trained_policy(1)
    assert policy.settled_width(1) is None
    for confidence in [0.95, 0.94] * 5:
        policy.width([[confidence] * 5], 16)
    assert (policy.settled_width(1), policy.settled_width(2)) == (5, None)
    policy.width([[0.01] * 5], 16)
    assert policy.settled_width(1) is None
