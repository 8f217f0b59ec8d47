import itertools
import math

import numpy as np
import pytest

from ktlite.experts.split import Rates, fetch_shares, plan_layer

EVEN = Rates(upload=1, pool_read=1, pool_pair=0.1)
MACHINES = [
    Rates(upload, read, read * pair, contention)
    for upload, read, pair, contention in itertools.product((1, 4), (0.2, 1, 9), (0.02, 0.5), (1, 1.4, 2))
]


def seconds(rates, uploads, pooled_counts):
    """Both sides run slowly until one is done, and then the other finishes at full speed."""
    pool = sum(math.hypot(rates.pool_read, (count - 1) * rates.pool_pair) for count in pooled_counts)
    first, last = sorted([uploads * rates.upload, pool])
    return first * rates.contention + last - first


@pytest.mark.parametrize("slots", [0, 4, 100])
def test_decode_takes_the_best_split_that_its_slots_allow(slots):
    for rates in MACHINES:
        for misses, fetched in enumerate(fetch_shares(rates, None, 4, 6, slots)[0]):
            times = [seconds(rates, count, [1] * (misses - count)) for count in range(min(misses, slots) + 1)]
            assert times[fetched] == pytest.approx(min(times))


def test_the_stronger_side_takes_more_misses():
    shares = [fetch_shares(Rates(1, read, 0.1), None, 2, 6, 16)[0, 12] for read in (0.01, 0.5, 1, 2, 100)]
    assert shares == [0, 4, 6, 8, 12]


def test_the_pools_take_more_of_a_wide_step_while_the_gpu_computes():
    # Beside the first token's, five more tokens' experts take the GPU as long as two misses take the pools.
    shares = fetch_shares(Rates(upload=1.5, pool_read=1, pool_pair=0.1, device_read=2 / 30), None, 6, 6, 16)
    assert shares[0, :7].tolist() == [0, 0, 1, 1, 1, 2, 2]
    assert shares[5, :9].tolist() == [0, 0, *shares[0, :7]]


@pytest.mark.parametrize(("share", "expected"), [(0, [0, 0, 0]), (0.5, [0, 1, 4]), (1, [0, 2, 5])])
def test_a_forced_share_of_decode(share, expected):
    assert fetch_shares(EVEN, share, 2, 4, slots=5)[:, [0, 2, 8]].tolist() == [expected] * 2


@pytest.mark.parametrize("capacity", [0, 30, 10**6])
def test_prefill_beats_both_extremes_and_every_other_cut_that_fits_the_pools(capacity):
    generator = np.random.default_rng(0)
    for rates in MACHINES:
        counts, is_resident = generator.zipf(1.6, 40).clip(max=500) - 1, generator.random(40) < 0.2
        plan = plan_layer(counts, is_resident, rates, None, capacity)
        assert sorted(np.concatenate(plan)) == np.flatnonzero(counts).tolist()
        assert is_resident[plan.resident].all()
        assert not is_resident[[*plan.uploaded, *plan.pooled]].any()
        assert counts[plan.pooled].sum() <= capacity

        falling = sorted(counts[(counts > 0) & ~is_resident], reverse=True)
        cuts = [cut for cut in range(len(falling) + 1) if sum(falling[cut:]) <= capacity]
        best = min(seconds(rates, cut, falling[cut:]) for cut in cuts)
        assert seconds(rates, len(plan.uploaded), counts[plan.pooled]) == pytest.approx(best)


@pytest.mark.parametrize(
    ("share", "capacity", "uploaded"),
    [(None, 999, [3, 0]), (0, 999, []), (0, 60, [3]), (0.75, 999, [3, 0, 5]), (1, 999, [3, 0, 5, 2])],
)
def test_the_most_used_experts_are_the_ones_uploaded(share, capacity, uploaded):
    counts = np.array([50, 0, 1, 90, 70, 2])
    plan = plan_layer(counts, counts == 70, EVEN, share, capacity)
    assert (plan.resident.tolist(), plan.uploaded.tolist()) == ([4], uploaded)


def test_uploads_under_way_leave_more_to_the_pools():
    counts = np.ones(20, int)
    plans = [plan_layer(counts, counts == 0, EVEN, None, 999, under_way) for under_way in (0, 6, 30)]
    assert [len(plan.uploaded) for plan in plans] == [10, 7, 0]


def test_a_layer_without_misses_moves_nothing():
    plan = plan_layer(np.array([3, 0]), np.array([True, False]), EVEN, None, 10)
    assert [part.tolist() for part in plan] == [[0], [], []]
