import threading
import time

import numpy as np
from numba import njit

from cpu_experts.compiling.intrinsics import await_value, fetch_add
from cpu_experts.compiling.native import inner
from cpu_experts.crew import Crew, claim, together
from cpu_experts.dense.linear import multiply


@inner
def meet(thread, signals, arrivals, claims):
    """No thread leaves until all have come."""
    claims[thread] = claim(signals)
    fetch_add(arrivals, 0, 1)
    nothing = np.int64(0)
    await_value(arrivals, nothing, len(claims), nothing, nothing)


def test_every_helper_joins_whether_spinning_or_asleep():
    crew, share = Crew(3), together(meet)
    run = njit(nogil=True)(lambda signals, arrivals, claims: share(signals, (signals, arrivals, claims)))
    for pause in (0, 0, 0.1, 0):
        time.sleep(pause)
        claims = np.full(3, -1)
        run(crew.signals, np.zeros(1, np.int32), claims)
        assert sorted(claims) == [0, 1, 2]


def test_many_short_tasks_give_what_one_thread_gives():
    rng, alone, crew = np.random.default_rng(0), Crew(1), Crew(4)
    weights = rng.standard_normal((200, 1024), np.float32)
    for x in rng.standard_normal((500, 1, 1024), np.float32):
        assert np.array_equal(multiply(crew, x, weights), multiply(alone, x, weights))


def test_helpers_end_with_their_crew():
    before = set(threading.enumerate())
    crew = Crew(3)
    helpers = set(threading.enumerate()) - before
    del crew
    for helper in helpers:
        helper.join(10)
    assert [helper.is_alive() for helper in helpers] == [False, False]
