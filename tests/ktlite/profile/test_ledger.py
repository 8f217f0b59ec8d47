from collections import Counter

import numpy as np
import pytest

from ktlite.profile.format import decode, encode
from ktlite.profile.ledger import LEAST_TOKENS, Ledger
from tests.ktlite.profile.made_up import blank, recorded, routing, steps_of


@pytest.mark.parametrize("width", [1, 5])
def test_totals_match_plain_counting(width):
    experts = routing(300)
    profile = decode(encode(recorded(experts, width)), "it")
    assert (profile.run.steps, profile.run.routed) == (300 // width, 300)
    assert profile.run.layer_hits == [(experts[:, layer] < 4).sum() for layer in range(3)]
    misses = Counter(
        len(set(experts[first : first + width, layer].flat) - {0, 1, 2, 3})
        for first in range(0, 300, width)
        for layer in range(3)
    )
    assert profile.run.misses == [misses[count] for count in range(max(misses) + 1)]
    assert profile.usage.counts[2] == [(experts[:, 2] == expert).sum() for expert in range(16)]
    assert profile.usage.resident[2] == [0, 1, 2, 3]


def test_nothing_says_which_experts_a_table_layer_chose_or_in_what_order_others_did():
    def kept(experts):
        ledger = Ledger(blank())
        ledger.add(steps_of(experts))
        return encode(ledger.profile)

    experts = routing(300)
    other = experts[np.random.default_rng(1).permutation(300)]
    other[:, 0] ^= 3  # other experts, which hit and miss as often
    assert kept(other) == kept(experts)
    other[:, 1] ^= 3
    assert kept(other) != kept(experts)


def test_counts_never_single_out_a_few_tokens():
    ledger, seen = Ledger(blank()), set()
    for token in routing(2 * LEAST_TOKENS + 9):
        ledger.add(steps_of(token[None]))
        seen.add((ledger.profile.usage.tokens, sum(ledger.profile.usage.counts[1])))
    assert seen == {(tokens, 2 * tokens) for tokens in (0, LEAST_TOKENS, 2 * LEAST_TOKENS)}


def test_a_long_run_stays_small_and_loses_nothing_but_detail():
    ledger, steps = Ledger(blank(slots={4: 12})), steps_of(routing(40))
    for batch in range(1, 1001):
        steps.status.promotions = 3 * batch
        ledger.add(steps)
    ledger.predict()
    run = ledger.profile.run
    assert 64 <= len(run.timeline) < 128 and run.what_if.routed < 1100
    assert sum(stretch.routed for stretch in run.timeline) > 0.98 * run.routed == 0.98 * 40000
    rates = {(stretch.hits / stretch.routed, stretch.promotions / stretch.routed) for stretch in run.timeline}
    assert rates == {(sum(run.layer_hits) / 40000, 3 / 40)}
