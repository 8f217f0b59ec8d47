import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktlite.engine.speculation.estimates import TIMED_STEPS, PlainStepTime


def fitted(steps):
    time = PlainStepTime()
    for misses, seconds in steps:
        time.add(misses, seconds)
    return time


def test_the_price_of_a_miss_is_found_through_noise_and_stalls():
    rng = random.Random(0)
    steps = [(misses, (2 + 0.1 * misses) * rng.gauss(1, 0.02)) for misses in rng.choices(range(30), k=64)]
    steps[10] = steps[-2] = (3, 500)
    assert [fitted(steps).seconds_with(misses) for misses in (0, 40)] == pytest.approx([2, 6], rel=0.1)


def test_the_latest_steps_say_how_long_one_takes():
    assert fitted([(5, 2)] * 50 + [(5, 3)] * TIMED_STEPS).seconds_with(5) == 3


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 4000), st.floats(1e-4, 100)), min_size=TIMED_STEPS))
def test_any_timings_give_a_positive_time_that_never_falls_with_misses(steps):
    time = fitted(steps)
    assert 0 < time.seconds_with(0) <= time.seconds_with(1)
