"""What the scheduler calls."""

import logging
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from ktlite.engine.cache.audit import audit
from ktlite.engine.cache.entry_file import Address
from ktlite.engine.cache.index import Entry, Page, SnapshotKind
from ktlite.engine.cache.keys import PrefixKeys
from ktlite.engine.cache.residency import Residency
from ktlite.engine.cache.tiers import Tiers
from ktlite.engine.cache.write_behind import WriteBehind

log = logging.getLogger(__name__)


class Match(NamedTuple):
    pages: int  # the longest prefix that a sequence could resume from
    matched_pages: int  # how far the tokens matched, resumable or not
    cost: int  # by how much `available_pages` would fall


class Hit(NamedTuple):
    pages: list[int]  # each with a reference, for the caller to release
    snapshot: int | None  # valid until the next call into the cache


class PrefixCache:
    """Hands out the device's pages and snapshot slots, and keeps what sequences publish for others to resume from.

    One thread calls it. Copies between tiers are queued on the current stream, in order with the model's work.
    """

    def __init__(
        self,
        page_count: int,
        snapshot_count: int,
        needs_snapshots: bool,
        tiers: Tiers | None = None,
        snapshot_cost: int = 1,
    ) -> None:
        self.snapshot_cost = snapshot_cost
        self._needs_snapshots = needs_snapshots
        self._residency = Residency(page_count, snapshot_count, needs_snapshots, tiers, snapshot_cost)
        self._index = self._residency.index
        self._folder = tiers.folder if tiers else None
        self._write_behind = None
        if tiers and tiers.folder:
            self._write_behind = WriteBehind(self._index, self._residency.policy, tiers, tiers.folder)

    @property
    def available_pages(self) -> int:
        """Free or evictable."""
        return self._residency.pages.available

    @property
    def held_pages(self) -> int:
        return self._residency.pages.held

    def allocate(self, count: int) -> list[int] | None:
        """Pages with one reference each. If there are too few, nothing changes."""
        if count > self.available_pages:
            return None
        return [self._residency.take_page() for _ in range(count)]

    def release(self, pages: Iterable[int]) -> None:
        for slot in pages:
            self._residency.release(slot)

    def peek(self, keys: PrefixKeys, max_pages: int) -> Match:
        return self._match(keys, max_pages, room=max_pages)

    def acquire(self, keys: PrefixKeys, max_pages: int) -> Hit:
        """The hit is shorter than `peek` said if a saved entry proves bad, or if the device lacks room."""
        path = self._bring_to_device(keys, self._match(keys, max_pages, room=self.available_pages).pages)
        slots = [page.slot for page in path if page.slot is not None]
        snapshot = None
        while self._needs_snapshots and path and (snapshot := self._residency.restore_snapshot(path[-1])) is None:
            path.pop()
            self._residency.release(slots.pop())
        if path:
            self._renew(path[-1])
            if path[-1].snapshot and path[-1].snapshot.kind is SnapshotKind.TURN:
                self._residency.policy.part_at(path[-1].snapshot)
        return Hit(slots, snapshot)

    def publish(self, keys: PrefixKeys, pages: Sequence[int]) -> None:
        """The caller holds these pages, all full and final, and goes on holding them. Only new ones cost time."""
        if len(pages) > len(keys):
            raise ValueError(f"{len(pages)} pages were published with only {len(keys)} keys")
        allocator = self._residency.pages
        known = len(pages)
        while known and pages[known - 1] not in allocator.published:
            known -= 1
        end = allocator.published[pages[known - 1]] if known else None
        if end and end.key != keys[known - 1]:
            raise ValueError(f"page {pages[known - 1]} is already published for other tokens")
        fresh = pages[known:]
        if not all(allocator.references[slot] for slot in fresh):
            raise ValueError("a page was published, but no sequence holds it")
        if not fresh or not allocator.spoilt.isdisjoint(fresh):
            return
        for position, slot in enumerate(fresh, start=known):
            self._residency.policy.count_computed(keys[position])
            end = self._residency.add_page(keys[position], end, slot)
        if end and not self._needs_snapshots:
            self._renew(end)

    def reserve_snapshot(self) -> int | None:
        """A slot to write into and then publish or discard. None if all are reserved."""
        slot = self._residency.take_snapshot()
        if slot is not None:
            self._residency.snapshots.reserved.add(slot)
        return slot

    def publish_snapshot(self, keys: PrefixKeys, page_count: int, slot: int, kind: SnapshotKind) -> None:
        """Gives a reserved slot to the cache. The `page_count` pages before it have to be published first."""
        page = self._index.get(keys[page_count - 1]) if page_count else None
        if page is None:
            log.warning("The snapshot after page %d is dropped, because that page is not cached", page_count)
            self.discard_snapshot(slot)
            return
        self._residency.snapshots.end_reservation(slot)
        self._residency.add_snapshot(page, slot, kind)
        if self._write_behind:
            self._write_behind.note(page)

    def discard_snapshot(self, slot: int) -> None:
        self._residency.snapshots.end_reservation(slot)
        self._residency.snapshots.free.append(slot)

    def keep_for_next_turn(self, keys: PrefixKeys, page_count: int) -> None:
        """If a snapshot was already taken there for another reason, it now has to outlast a tool loop."""
        page = self._index.get(keys[page_count - 1]) if 0 < page_count <= len(keys) else None
        if page and page.snapshot and page.snapshot.kind > SnapshotKind.TURN:
            page.snapshot.kind = SnapshotKind.TURN
            page.snapshot.superseded = False
            self._residency.policy.supersede_by(page.snapshot)

    def has_snapshot(self, keys: PrefixKeys, page_count: int) -> bool:
        if not 0 < page_count <= len(keys):
            return False
        page = self._index.get(keys[page_count - 1])
        if page and page.snapshot:
            return True
        # A saved snapshot that lacks saved pages does not count: publishing it again is what gets them saved.
        if not self._is_saved(keys[page_count - 1], snapshot=True):
            return False
        return all(map(self._is_saved, islice(keys, page_count)))

    def forget(self, keys: PrefixKeys, from_page: int) -> None:
        """Drops `keys[from_page]` and all that continues it from every tier. Sequences keep the pages they hold."""
        doomed = list(islice(keys, from_page, None))
        if doomed and (top := self._index.get(doomed[0])):
            allocator = self._residency.pages
            for page in top.subtree():
                doomed.append(page.key)
                allocator.spoilt.update(
                    slot for slot in (page.slot, *page.duplicates) if slot and allocator.references[slot]
                )
            self._residency.remove(top, save=False)
        self._delete_saved(doomed)

    def clear_device(self) -> None:
        """Moves all entries to the lower tiers, as far as those have room. No sequence may hold any."""
        self._residency.clear_device()

    def idle(self) -> bool:
        """Spends a few milliseconds on saving to the folder. Returns False once all that can be saved is in files."""
        return self._write_behind is not None and self._write_behind.step()

    def close(self) -> None:
        if self._write_behind:
            self._write_behind.finish()
        if self._folder:
            self._folder.close()

    def audit(self) -> None:
        """Raises RuntimeError if a slot or an entry is miscounted. It visits every page."""
        audit(self._residency)

    def _match(self, keys: PrefixKeys, max_pages: int, room: int) -> Match:
        references = self._residency.pages.references
        matched = cost = resumable = resumable_cost = 0
        for key in islice(keys, max(max_pages, 0)):
            page = self._index.get(key)
            if page is None and not self._is_saved(key):
                break
            matched += 1
            if page is None or page.slot is None or not references[page.slot]:
                cost += 1  # no sequence holds it yet
            can_resume = not self._needs_snapshots or (page and page.snapshot) or self._is_saved(key, snapshot=True)
            if can_resume and cost <= room:
                resumable = matched
                resumable_cost = cost
        return Match(resumable, matched, resumable_cost)

    def _bring_to_device(self, keys: PrefixKeys, count: int) -> list[Page]:
        """Holds the first `count` pages, or those before one that proves bad."""
        wanted = list(islice(keys, count))
        in_memory = [self._index[key] for key in wanted if key in self._index]
        # All are held or kept in RAM first, so that making room for one page cannot evict another of them.
        held = {page.key: page.slot for page in in_memory if page.slot is not None}
        for slot in held.values():
            self._residency.hold(slot)
        entries: list[Entry] = [*in_memory, *(page.snapshot for page in in_memory[-1:] if page.snapshot)]
        path: list[Page] = []
        with self._residency.keeping_in_ram(entries):
            for key in wanted:
                parent = path[-1] if path else None
                page = self._index[key] if key in held else self._residency.restore_page(key, parent)
                if page is None:
                    break
                path.append(page)
        # What follows a bad file is suspect too, and is about to be computed and saved again.
        self._delete_saved(wanted[len(path) :])
        return path

    def _renew(self, end: Page) -> None:
        self._residency.policy.renew(end)
        if self._write_behind:
            self._write_behind.note(end)

    def _delete_saved(self, keys: list[bytes]) -> None:
        if self._folder:
            for key in keys:
                self._folder.delete(Address(key, is_snapshot=True))
                self._folder.delete(Address(key, is_snapshot=False))

    def _is_saved(self, key: bytes, snapshot: bool = False) -> bool:
        return self._folder is not None and Address(key, snapshot) in self._folder
