"""Random traffic through caches that are too small for it. The rig checks the bytes of every hit."""

import random
from collections import Counter

import pytest

from ktlite.engine.cache import SnapshotKind
from tests.ktlite.engine.cache.rig import Rig, keys_of

PAGES = 24


class Traffic:
    def __init__(self, seed, snapshots, ram_pages, folder):
        self.random = random.Random(seed)
        self.boot = lambda: Rig(PAGES, snapshots, ram_pages, folder, folder_bytes=16_000)
        self.rig = self.boot()
        self.runs, self.reserved, self.histories = [], [], [[]]
        self.seen = Counter()

    def start(self):
        """A turn that repeats, continues or branches from an earlier one."""
        history = self.random.choice(self.histories)
        history = history[: self.random.choice([0, 1, 3, 3, 3])]
        history = history + [(self.random.randrange(3), self.random.randint(1, 3))] * self.random.randint(
            not history, 1
        )
        self.histories = [*self.histories[-11:], history]
        keys, cache = keys_of(*history), self.rig.cache
        max_pages = len(keys) - self.random.choice([0, 0, 0, 1, len(keys)])
        available, match = cache.available_pages, cache.peek(keys, max_pages)
        run = self.rig.start(keys, max_pages)
        self.runs.append(run)
        # The folder's writer may trim it at any moment.
        if match.cost <= available and not self.reserved and not self.rig.tiers.folder:
            assert (run.cached, cache.available_pages) == (match.pages, available - match.cost)
        self.seen["hit" if run.cached else "miss"] += 1

    def compute(self):
        if self.runs:
            run = self.random.choice(self.runs)
            depth = self.random.randint(max(len(run.pages), 1), len(run.keys))
            kind = self.random.choice([None, *SnapshotKind])
            if self.rig.compute(run, depth, kind) and kind is not None and self.random.random() < 0.1:
                self.rig.snapshot(run, depth, kind)

    def finish_or_cancel(self):
        if self.runs:
            run = self.runs.pop(self.random.randrange(len(self.runs)))
            self.rig.check(run)
            self.rig.cache.release(run.pages)

    def squeeze(self):
        pages = self.rig.cache.allocate(self.random.randint(0, self.rig.cache.available_pages))
        self.rig.pages[pages] = 0
        self.rig.cache.release(pages)

    def reserve_or_discard(self):
        if self.reserved:
            self.rig.cache.discard_snapshot(self.reserved.pop())
        elif (slot := self.rig.cache.reserve_snapshot()) is not None:
            self.rig.snapshots[slot] = 0
            self.reserved.append(slot)

    def forget(self):
        if self.runs:
            keys = self.random.choice(self.runs).keys
            from_page = self.random.randrange(len(keys))
            self.rig.cache.forget(keys, from_page)
            assert self.rig.cache.peek(keys, len(keys)).matched_pages <= from_page

    def idle(self):
        self.rig.cache.idle()

    def restart(self):
        self.stop()
        self.rig = self.boot()

    def stop(self):
        while self.runs:
            self.finish_or_cancel()
        assert (self.rig.cache.held_pages, self.rig.cache.available_pages) == (0, PAGES)
        self.rig.cache.close()
        self.rig.cache.audit()
        assert sorted(self.rig.cache.allocate(PAGES)) == list(range(1, PAGES + 1))
        self.reserved = []

    def step(self):
        weights = {self.start: 25, self.compute: 50, self.finish_or_cancel: 10 * len(self.runs), self.squeeze: 5}
        weights |= {self.reserve_or_discard: 4, self.forget: 1, self.idle: 2, self.restart: 0.3}
        self.random.choices(list(weights), list(weights.values()))[0]()
        self.rig.cache.audit()
        assert self.rig.cache.held_pages == len({slot for run in self.runs for slot in run.pages})


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("snapshots", [0, 1, 4])
@pytest.mark.parametrize(("ram_pages", "with_folder"), [(0, False), (14, False), (60, False), (0, True), (14, True)])
def test_hits_are_exact_and_nothing_leaks(tmp_path, seed, snapshots, ram_pages, with_folder):
    traffic = Traffic(seed, snapshots, ram_pages, tmp_path if with_folder else None)
    for _ in range(800):
        traffic.step()
    traffic.stop()
    assert traffic.seen["hit"] and traffic.seen["miss"]
