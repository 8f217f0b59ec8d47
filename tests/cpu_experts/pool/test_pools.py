import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from cpu_experts import linux
from cpu_experts.activation import Activation
from cpu_experts.layout import ExpertLayout
from cpu_experts.pool.mailbox import ABSENT, Mailbox
from cpu_experts.pool.pools import PoolError, Pools, PoolSpec
from cpu_experts.tiers import Tier, best_tier
from tests.cpu_experts.reference import ALL_MXFP4, ALL_Q8_0, MIXED, TOLERANCE, Bank, relative_error

CPUS = sorted(os.sched_getaffinity(0))
# More threads than a small machine has cores, so that they lose their cores in the middle of a job.
SPECS = [PoolSpec(None, tuple((CPUS * 3)[:3])), PoolSpec(None, (CPUS[-1],))]
TOP_K = 3
CAPACITY = 80


class Rig:
    def __init__(self, bank, folder, tier, specs=SPECS, in_process=False):
        self.bank = bank
        self.folder = folder
        self.mailbox = Mailbox(bank.hidden, TOP_K, len(specs), CAPACITY, bank.store.count)
        self.pools = Pools(bank.store, self.mailbox, specs, tier, folder, in_process)
        self.locals = {size_class: bank.local(tier, 1, size_class) for size_class in (0, 2)}

    def load(self, tokens, seed=1):
        """Seeds take turns between the size classes that have experts."""
        self.size_class = 2 * (seed % 2)
        self.batch = self.bank.batch(tokens, TOP_K, seed, self.size_class)
        box = self.mailbox
        box.x[:tokens], box.experts[:tokens], box.weights[:tokens] = self.batch
        box.tokens[0], box.out[:] = tokens, 7.0

    def ring(self, ticket):
        self.mailbox.request[0] = ticket
        eventually(lambda: (self.mailbox.done[:, 0] == ticket).all())

    def compute(self, tokens, seed=1):
        self.load(tokens, seed)
        self.pools.submit(tokens)
        self.pools.wait()
        return self.answer()

    def answer(self):
        """Any number of threads must give the very bits that one does."""
        x, places, weights = self.batch
        tokens = len(x)
        slots = np.maximum(places - self.bank.store.places[self.size_class].start, -1)
        got = self.mailbox.out[:, :tokens].sum(0)
        np.testing.assert_array_equal(got, self.locals[self.size_class].compute(x, slots, weights))
        assert (self.mailbox.out[:, tokens:] == 7).all()
        return got


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


@contextmanager
def running(bank, tier, **options):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are too long for a socket's name
        rig = Rig(bank, Path(folder), tier, **options)
        with closing(rig.mailbox), closing(rig.pools):
            yield rig


@pytest.fixture(scope="module")
def bank():
    return Bank(
        [
            ExpertLayout(256, (160, 96), Activation(7.0, 1.702, 1.0), formats)
            for formats in (ALL_MXFP4, MIXED, ALL_Q8_0)
        ],
        [3, 0, 3],
    )


@pytest.fixture(scope="module")
def shared_rig(bank):
    with running(bank, best_tier()) as rig:
        rig.pools.wait_ready()
        yield rig


@pytest.fixture
def rig(shared_rig):
    yield shared_rig
    shared_rig.pools.close_burst()


def test_batches_match_float64(rig):
    for seed, tokens in enumerate([1, 2, 7, 20, CAPACITY] * 8):
        got = rig.compute(tokens, seed)
        if tokens == CAPACITY:
            assert relative_error(got, rig.bank.expected(*rig.batch)) < TOLERANCE[best_tier()]


def test_threads_in_place_of_processes(bank):
    before = set(threading.enumerate())  # earlier tests' threads may end meanwhile
    with running(bank, Tier.PORTABLE, in_process=True) as rig:
        assert relative_error(rig.compute(9), bank.expected(*rig.batch)) < TOLERANCE[Tier.PORTABLE]
        assert not rig.pools.revive()
        rig.pools.open_burst()
        rig.load(2)
        rig.ring(1)
        rig.answer()
    eventually(lambda: set(threading.enumerate()) <= before)


def test_doorbell_takes_tickets_in_any_order(rig):
    rig.pools.open_burst()
    for seed, ticket in enumerate([2**31 - 1, -(2**31), 0, 5, 4, 5, -1] * 20):
        rig.load(seed % 5, seed)
        rig.ring(ticket)
        rig.answer()


def test_guesses_change_no_bit_whether_right_wrong_or_nonsense(rig):
    rig.pools.open_burst()
    rng = np.random.default_rng(0)
    for seed in range(60):
        rig.mailbox.guesses[:] = rng.integers(-3, 9, len(rig.mailbox.guesses))
        rig.load(1 + seed % 4, seed)
        time.sleep(0.001)
        rig.ring(rig.mailbox.request[0] ^ 1)
        rig.answer()
    rig.mailbox.guesses[:] = -1


def test_doorbell_answers_zeros_to_tokens_without_experts(rig):
    rig.pools.open_burst()
    rig.load(3)
    rig.mailbox.experts[:] = -1
    rig.ring(rig.mailbox.request[0] ^ 1)
    assert (rig.mailbox.out[:, :3] == 0).all()


def test_doorbell_is_heard_only_when_rung_in_a_burst(rig):
    rig.pools.open_burst()
    rig.load(1)
    rig.ring(100)
    rig.pools.close_burst()
    rig.load(1, seed=2)
    rig.mailbox.request[0] = 101
    rig.pools.open_burst()
    time.sleep(0.1)
    assert (rig.mailbox.out == 7).all()
    rig.ring(100)  # the ticket that the pools last answered
    rig.answer()


@pytest.mark.parametrize(("tokens", "experts"), [(1, 6), (1, (2, -1, 3)), (CAPACITY + 1, 0), (-1, 0)])
def test_bad_batches_are_refused_or_answered_with_nan(rig, tokens, experts):
    rig.load(1)
    rig.mailbox.tokens[0] = tokens
    rig.mailbox.experts[0] = experts
    with pytest.raises(ValueError, match=r"experts must be|holds up to"):
        rig.pools.submit(tokens)
    rig.pools.open_burst()
    rig.ring(rig.mailbox.request[0] ^ 1)
    assert np.isnan(rig.mailbox.out[:, 0]).all()


def test_a_request_that_names_an_absent_expert_waits_for_its_place(rig):
    rig.load(2)
    mailbox = rig.mailbox
    place = mailbox.experts[1, 2]
    mailbox.experts[1, 2] = ABSENT - 5
    with pytest.raises(ValueError, match="experts must be"):
        rig.pools.submit(2)
    rig.pools.open_burst()
    sleeper = threading.Thread(target=linux.sleep_while, args=(mailbox.stalled, int(mailbox.stalled[0])), daemon=True)
    sleeper.start()
    mailbox.request[0] = ticket = 12345
    eventually(lambda: mailbox.stalled[0] == ticket and not sleeper.is_alive())
    assert (mailbox.out == 7).all() and ticket not in mailbox.done[:, 0]
    mailbox.experts[1, 2] = place
    rig.ring(ticket)
    rig.answer()


def test_submit_during_a_burst(rig):
    rig.pools.open_burst()
    for seed in range(10):
        rig.compute(20, seed)
        rig.load(1, seed)
        rig.ring(rig.mailbox.request[0] ^ 1)
        rig.answer()


def test_idle_pools_are_pinned_asleep_and_deaf_to_ctrl_c(rig):
    rig.pools.open_burst()
    rig.pools.close_burst()
    process = psutil.Process(rig.pools.pids[0])
    process.send_signal(signal.SIGINT)
    time.sleep(0.1)
    before = sum(process.cpu_times()[:2])
    time.sleep(0.5)
    assert sum(process.cpu_times()[:2]) - before < 0.05
    masks = [os.sched_getaffinity(thread.id) for thread in process.threads()]
    assert all(masks.count({cpu}) >= SPECS[0].cpus.count(cpu) for cpu in SPECS[0].cpus)
    assert not rig.pools.revive()
    assert not list(rig.folder.iterdir())


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_wait_replaces_a_lost_pool_and_redoes_its_work(rig, blow, caplog):
    victim, other = rig.pools.pids
    os.kill(victim, blow)
    struck = time.time()
    rig.compute(30)
    (record,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert f"pool 0 (pid {victim})" in record.message
    assert record.created - struck < 5
    assert not psutil.pid_exists(victim)
    assert rig.pools.pids[1] == other


def test_check_notices_an_idle_pool_that_froze(rig):
    assert not rig.pools.check()
    os.kill(rig.pools.pids[1], signal.SIGSTOP)
    eventually(rig.pools.check)
    rig.compute(3)


def test_a_pool_that_freezes_as_it_starts_is_replaced(bank, caplog):
    with running(bank, best_tier()) as rig:
        os.kill(rig.pools.pids[0], signal.SIGSTOP)
        rig.compute(3)
    assert "was frozen as it started" in caplog.text


def test_a_revived_pool_answers_the_doorbell_left_ringing(rig):
    rig.pools.open_burst()
    victim = psutil.Process(rig.pools.pids[1])
    victim.kill()
    eventually(lambda: victim.status() == psutil.STATUS_ZOMBIE)
    rig.load(2)
    ticket = rig.mailbox.request[0] = rig.mailbox.request[0] ^ 1
    # From a thread that then ends, which must not take the new pool with it.
    reviver = threading.Thread(target=rig.pools.revive)
    reviver.start()
    reviver.join()
    rig.ring(ticket)
    rig.answer()
    assert victim.pid not in rig.pools.pids
    assert not rig.pools.revive()


def test_a_pool_that_keeps_dying_is_an_error(bank, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with running(bank, best_tier()) as rig, pytest.raises(PoolError, match=r"3 times in a row.*exit status 1"):
        rig.pools.wait_ready()


def test_a_missing_core_is_named(bank):
    specs = [PoolSpec(None, (CPUS[0], 1023)), SPECS[1]]
    with running(bank, best_tier(), specs=specs, in_process=True) as rig, pytest.raises(PoolError, match="core 1023"):
        rig.pools.wait_ready()


def test_mismatched_parts_are_refused(bank, tmp_path):
    with pytest.raises(ValueError, match="do not fit together"):
        Pools(bank.store, Mailbox(256, 2, 1, 4, bank.store.count), SPECS, best_tier(), tmp_path)


PARENT = """
import sys, time
from pathlib import Path
from cpu_experts.formats import Q8_0
from cpu_experts.layout import ExpertFormats, ExpertLayout
from cpu_experts.pool.pools import ExpertStore, Mailbox, Pools, PoolSpec, Tier
from cpu_experts.activation import Activation
store = ExpertStore([ExpertLayout(32, (32,), Activation(), ExpertFormats(Q8_0, Q8_0, Q8_0))], [0], [None])
pools = Pools(store, Mailbox(32, 1, 1, 1, 0), [PoolSpec(None, (int(sys.argv[2]),))], Tier.PORTABLE, Path(sys.argv[1]))
pools.wait_ready()
print(pools.pids[0], flush=True)
time.sleep(600)
"""


def test_a_frozen_pool_dies_with_its_killed_parent():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", PARENT, folder, str(CPUS[0])]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[3]) as parent:
            try:
                pool = psutil.Process(int(parent.stdout.readline()))
                pool.suspend()
            finally:
                parent.kill()
        eventually(lambda: has_ended(pool), seconds=10)
        assert not list(Path(folder).iterdir())


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
