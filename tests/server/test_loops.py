import random

import pytest

from ktlite.server.loops import LoopWatch


def found(tokens):
    watch = LoopWatch()
    return [period for token in tokens if (period := watch.push(token))]


def noise(count, seed=0):
    return random.Random(seed).choices(range(250_000), k=count)


@pytest.mark.parametrize("period", [1, 2, 37, 128, 700, 2048])
def test_a_loop_is_named_once_with_its_length(period):
    assert found(noise(333) + noise(period, seed=1) * max(5, 1000 // period)) == [period]


def test_a_loop_that_holds_a_shorter_repeat():
    assert found((noise(50) + [1, 2] * 150) * 6) == [350]


def test_near_repeats_and_short_ones_are_no_loop():
    assert not found(token for row in range(300) for token in (*noise(20), row))
    assert not found(noise(600) * 3 + [0] * 400 + noise(600, seed=1))
