"""A leader and its helper threads, who join each job that it opens.

Helpers sleep on a futex, except during a burst, when they spin and the leader polls the doorbell. Nobody waits for
a helper that has not joined, so one that is slow to wake or has lost its core holds nothing up.
Instead of spinning, all first read any guessed experts into their caches.
"""

import numpy as np

from cpu_experts.compiling.intrinsics import (
    await_zero,
    fetch_add,
    load,
    sleep_while,
    spin,
    store,
    wake_all,
    wake_other_processes,
)
from cpu_experts.compiling.native import entry, inner
from cpu_experts.kernels.job import WORD_PITCH, PoolJob, aligned_zeros
from cpu_experts.kernels.stages import plan, work
from cpu_experts.kernels.warming import warm
from cpu_experts.pool.mailbox import ABSENT

RESTING, BURSTING, DISBANDED = range(3)

# _ROUND changes whenever helpers should look up, and is odd while a job is open. _INSIDE counts those at work.
_ROUND, _INSIDE, _MODE = np.arange(3) * WORD_PITCH


def create_signals() -> np.ndarray:
    return aligned_zeros(3 * WORD_PITCH, np.int32)


@entry
def set_mode(signals: np.ndarray, mode: int) -> None:
    store(signals, _MODE, mode)
    fetch_add(signals, _ROUND, 2)
    wake_all(signals, _ROUND)


@entry
def lead(
    signals: np.ndarray, job: PoolJob, x: np.ndarray, experts: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> bool:
    """Compute out[:len(experts)]. False, with nothing written, if `plan` refuses the experts."""
    if not plan(job, x, experts, weights):
        return False
    shared = job.sizes[0].threads > 1 and job.batch[0].groups > 0
    if shared:
        fetch_add(signals, _ROUND, 1)
        if load(signals, _MODE) != BURSTING:
            wake_all(signals, _ROUND)
    work(job, np.int64(0), out)
    if shared:
        fetch_add(signals, _ROUND, 1)
        await_zero(signals, _INSIDE)
    return True


@entry
def assist(signals: np.ndarray, job: PoolJob, thread: int, guesses: np.ndarray, out: np.ndarray) -> None:
    """A helper's whole life."""
    seen = np.int32(0)
    spins = np.int64(0)
    while True:
        current = load(signals, _ROUND)
        mode = load(signals, _MODE)
        if mode == DISBANDED:
            return
        if current != seen and current & 1:
            fetch_add(signals, _INSIDE, 1)
            # The leader closes a job and then waits for _INSIDE to empty, so one still open now cannot be replaced.
            if load(signals, _ROUND) == current:
                work(job, thread, out)
            fetch_add(signals, _INSIDE, -1)
            seen = current
            spins = np.int64(0)
        elif mode == BURSTING:
            if not warm(job, thread, guesses):
                spins = spin(spins)
        else:
            sleep_while(signals, _ROUND, current)


@entry
def answer_doorbell(signals: np.ndarray, job: PoolJob, doorbell: tuple, payload: tuple, out: np.ndarray) -> None:
    """Lead a job for each ticket that differs from the last one answered, until the burst ends."""
    request, tokens, stalled, done, guesses = doorbell
    x, experts, weights = payload
    spins = np.int64(0)
    while load(signals, _MODE) == BURSTING:
        ticket = load(request, 0)
        if ticket == done[0]:
            if not warm(job, np.int64(0), guesses):
                spins = spin(spins)
            continue
        count = load(tokens, 0)
        is_in_range = 0 <= count <= len(x)
        if is_in_range and _names_absent(experts[:count]):
            if store(stalled, 0, ticket) != ticket:
                wake_other_processes(stalled, 0)
            spins = spin(spins)
            continue
        if not (is_in_range and lead(signals, job, x, experts[:count], weights[:count], out)):
            out[:] = np.nan
        store(done, 0, ticket)
        spins = np.int64(0)


@inner
def _names_absent(experts: np.ndarray) -> bool:
    found = False
    for choice in range(experts.size):
        found |= load(experts, choice) <= ABSENT
    return found
