"""A stand-in for the scheduler, whose "model" fills pages and snapshots with bytes derived from their keys."""

import random
from dataclasses import dataclass, field

import torch

from ktlite.engine.cache import PAGE_TOKENS, PrefixCache, PrefixKeys, SnapshotKind, Tiers

PAGE_BYTES = 64
SNAPSHOT_BYTES = 150  # two cells of RAM and a part of a third


def keys_of(*runs, salt=""):
    """Each run is (name, pages). Equal runs at equal positions are equal tokens."""
    keys = PrefixKeys(salt)
    keys.extend([name for name, pages in runs for _ in range(pages * PAGE_TOKENS)])
    return keys


def content(key, size):
    return torch.frombuffer(bytearray(random.Random(key + str(size).encode()).randbytes(size)), dtype=torch.uint8)


@dataclass
class Run:
    keys: PrefixKeys
    pages: list[int] = field(default_factory=list)
    cached: int = 0


class Rig:
    """With `ram_pages=None` there are no tensors, only the books."""

    def __init__(
        self, pages, snapshots, ram_pages=None, folder=None, folder_bytes=1 << 30, identity="m", device="cpu", cost=1
    ):
        self.needs_snapshots = snapshots > 0
        self.tiers = None
        if ram_pages is not None:
            self.pages = torch.zeros(pages + 1, PAGE_BYTES, dtype=torch.uint8, device=device)
            self.snapshots = torch.zeros(
                snapshots, SNAPSHOT_BYTES if snapshots else 0, dtype=torch.uint8, device=device
            )
            self.tiers = Tiers(self.pages, self.snapshots, ram_pages * PAGE_BYTES, folder, folder_bytes, identity)
        self.cache = PrefixCache(pages + 1, snapshots, self.needs_snapshots, self.tiers, cost)

    def start(self, keys, max_pages=None):
        hit = self.cache.acquire(keys, len(keys) if max_pages is None else max_pages)
        run = Run(keys, hit.pages, len(hit.pages))
        assert (hit.snapshot is not None) == (self.needs_snapshots and run.cached > 0)
        if self.tiers and hit.snapshot is not None:
            assert torch.equal(self.snapshots[hit.snapshot].cpu(), content(keys[run.cached - 1], SNAPSHOT_BYTES))
        self.check(run)
        return run

    def check(self, run):
        if self.tiers and run.pages:
            expected = torch.stack([content(run.keys[i], PAGE_BYTES) for i in range(len(run.pages))])
            assert torch.equal(self.pages[run.pages].cpu(), expected)

    def compute(self, run, depth, kind=None):
        fresh = self.cache.allocate(max(depth - len(run.pages), 0))
        if fresh is None:
            return False
        for slot in fresh:
            if self.tiers:
                self.pages[slot] = content(run.keys[len(run.pages)], PAGE_BYTES)
            run.pages.append(slot)
        self.cache.publish(run.keys, run.pages)
        if kind is not None and self.needs_snapshots and not self.cache.has_snapshot(run.keys, depth):
            self.snapshot(run, depth, kind)
        return True

    def snapshot(self, run, depth, kind):
        slot = self.cache.reserve_snapshot()
        if slot is not None:
            if self.tiers:
                self.snapshots[slot] = content(run.keys[depth - 1], SNAPSHOT_BYTES)
            self.cache.publish_snapshot(run.keys, depth, slot, kind)

    def serve(self, keys, snapshots=None):
        """One whole request, with snapshots {depth: kind}. Returns how many pages were cached."""
        run = self.start(keys)
        for depth, kind in sorted((snapshots or {len(keys): SnapshotKind.PROMPT_END}).items()):
            assert depth <= run.cached or self.compute(run, depth, kind)
        assert self.compute(run, len(keys))
        self.cache.release(run.pages)
        return run.cached

    def resumable(self, keys):
        return self.cache.peek(keys, len(keys)).pages

    def write_behind(self):
        while self.cache.idle():
            pass
