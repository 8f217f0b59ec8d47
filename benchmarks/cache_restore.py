"""Times the prefix cache at V4-Flash's sizes: a conversation's return from RAM and from a folder to the device."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated

import torch
import typer

from ktlite.engine.cache import PAGE_TOKENS, PrefixCache, PrefixKeys, SnapshotKind, Tiers

PAGE_BYTES = 455_000
SNAPSHOT_BYTES = 4_500_000


class Bench:
    """A device with room for one conversation, which two take turns to use."""

    def __init__(self, page_count: int, device: torch.device, ram_bytes: int, folder: Path | None) -> None:
        self.device = device
        self.pages = torch.zeros(page_count + 1, PAGE_BYTES, dtype=torch.uint8, device=device)
        self.snapshots = torch.zeros(1, SNAPSHOT_BYTES, dtype=torch.uint8, device=device)
        tiers = Tiers(self.pages, self.snapshots, ram_bytes, folder, 1 << 40, "benchmark")
        self.cache = PrefixCache(page_count + 1, 1, True, tiers)
        self.conversations = [self._compute(salt, page_count) for salt in "ab"]
        while self.cache.idle():
            pass

    def restore(self, turn: int, device_is_full: bool) -> float:
        keys, pages, snapshot = self.conversations[turn % 2]
        if not device_is_full:
            self.cache.release(self.cache.allocate(len(keys)) or [])
        start = self._now()
        hit = self.cache.acquire(keys, len(keys))
        seconds = self._now() - start
        if hit.snapshot is None or not (self.pages[hit.pages].equal(pages) and self.snapshots[0].equal(snapshot)):
            raise RuntimeError("the conversation did not come back bit for bit")
        self.cache.release(hit.pages)
        return seconds

    def _compute(self, salt: str, page_count: int) -> tuple[PrefixKeys, torch.Tensor, torch.Tensor]:
        keys = PrefixKeys(salt)
        keys.extend(range(page_count * PAGE_TOKENS))
        pages, slot = self.cache.allocate(page_count), self.cache.reserve_snapshot()
        if pages is None or slot is None:
            raise RuntimeError("the cache has no room for a conversation")
        self.pages.view(torch.int64).random_()
        self.snapshots.random_()
        self.cache.publish(keys, pages)
        self.cache.publish_snapshot(keys, page_count, slot, SnapshotKind.PROMPT_END)
        self.cache.release(pages)
        return keys, self.pages[pages], self.snapshots[slot].clone()

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def report(case: str, seconds: list[float], size: int) -> None:
    median = statistics.median(seconds)
    print(f"{case}: median {median * 1e3:.1f} ms, worst {max(seconds) * 1e3:.1f} ms, {size / median / 1e9:.1f} GB/s")


def main(
    tokens: Annotated[int, typer.Option(min=PAGE_TOKENS, help="The conversation's length.")] = 100_000,
    repeats: Annotated[int, typer.Option(min=1)] = 6,
    folder: Annotated[Path | None, typer.Option(help="Also time the disk tier, in a temporary folder here.")] = None,
) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    page_count = tokens // PAGE_TOKENS
    size = page_count * PAGE_BYTES + SNAPSHOT_BYTES
    name = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU, since there is no GPU"
    print(f"Restoring {page_count} pages and a snapshot, {size / 1e6:.0f} MB, to {name}")
    bench = Bench(page_count, device, 4 * size, None)
    report("From RAM, evicting as much to RAM", [bench.restore(turn, True) for turn in range(repeats)], size)
    report("From RAM, into free pages", [bench.restore(turn, False) for turn in range(repeats)], size)
    if folder:
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            bench = Bench(page_count, device, 0, Path(temporary))
            seconds = [bench.restore(turn, True) for turn in range(repeats)]
            bench.cache.close()
        report("From files in the system's page cache", seconds, size)


if __name__ == "__main__":
    typer.run(main)
