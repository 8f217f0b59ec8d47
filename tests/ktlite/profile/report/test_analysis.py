import numpy as np
import pytest

from ktlite.profile.format import Pool
from ktlite.profile.report.analysis import analyse
from tests.ktlite.profile.made_up import blank, recorded

# Each token's layers miss none, one and two experts.
STEADY = np.tile([[0, 1], [0, 9], [8, 9]], (300, 1, 1))


def advice(profile):
    return " ".join(analyse(profile).advice)


def test_a_tokens_time_by_hand():
    profile = recorded(STEADY)
    profile.run.waiting_seconds = 0.9
    report = analyse(profile)
    time = report.decoding.token_time
    # One miss is 1 ms in the pools. Two are 1 ms there beside 2 ms of PCIe, which contention makes 2.5 ms in all.
    milliseconds = [1000 * part for part in (time.total, time.waiting, time.pools, time.pcie, time.gpu)]
    assert milliseconds == pytest.approx([13, 3, 1 + 2.5 / 3, 5 / 3, 6.5])
    assert report.decoding.layer_hit_rates == [1, 0.5, 0]
    assert (report.pools[0].bandwidth, report.pools[0].average) == pytest.approx((1e10, 2e9))
    assert "23% of their time waiting" in advice(profile)


def test_rates_that_were_measured_too_slow_leave_no_part_negative():
    time = analyse(recorded(pool_seconds=1.0)).decoding.token_time
    assert time.gpu > 0 and time.gpu + time.pools + time.pcie == pytest.approx(time.total)


def test_predictions_pass_through_the_run_and_end_without_misses():
    decoding = analyse(recorded()).decoding
    none, now, double, every = decoding.predictions
    assert (now.hit_rate, now.tokens_per_second) == pytest.approx((decoding.hit_rate, 100))
    assert (none.hit_rate, double.hit_rate, every.hit_rate) == pytest.approx((0, 0.5, 1), abs=0.04)
    assert every.tokens_per_second == pytest.approx(1 / decoding.token_time.gpu, rel=0.1)
    assert (double.more_bytes, double.fits, every.fits) == (12 * 10**7, True, False)


def test_speculation():
    profile = recorded(status={"drafted_tokens": 200, "accepted_tokens": 150, "saved_seconds": 1.5})
    drafts = analyse(profile).decoding.speculation
    assert (drafts.acceptance, drafts.gain) == (0.75, 1.5)
    assert "75% of drafts were right, for 1.50× the speed" in advice(profile)
    assert "did not pay" in advice(recorded(status={"drafted_tokens": 9, "saved_seconds": -0.1}, speculate="mtp"))


def test_advice_follows_the_figures():
    assert "Nothing has been decoded" in advice(blank())
    assert "Only 40 tokens" in advice(recorded(STEADY[:40]))
    assert "Try --gpu-experts 8." in advice(recorded())
    assert "With 114 MB more, --gpu-experts 8" in advice(recorded(most_gpu_experts=4))
    assert "--gpu-experts 4 should decode as fast" in advice(recorded(STEADY % 4, gpu_experts=8))
    assert "Use --placement dynamic" in advice(recorded(STEADY, dynamic=False))
    assert "no GPU" in advice(recorded(gpu=None)) and "Try" not in advice(recorded(gpu=None))


@pytest.mark.parametrize(
    ("limits", "words"), [((11, 12), "as fast as their cores can"), ((40, 50), "only 25%"), ((11, 50), "Pool 1 has")]
)
def test_advice_on_pools(limits, words):
    pools = [Pool(node=0, threads=4, slice_bytes=10**7, limit=limit * 1e9) for limit in limits]
    assert words in advice(recorded(pools=pools, fetches=[0]))
