"""Where each entry lies, and how room is made for another."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ktlite.engine.cache.allocator import PageAllocator, SnapshotAllocator
from ktlite.engine.cache.entry_file import Address
from ktlite.engine.cache.index import Entry, Page, PrefixIndex, Snapshot, SnapshotKind
from ktlite.engine.cache.policy import EvictionPolicy, rank
from ktlite.engine.cache.tiers import Tiers


class Residency:
    """Keeps the index, the allocators and the policy's queues in step.

    An entry evicted from the device moves to RAM if it outranks what is there. One that leaves memory is saved to the
    folder, and takes along everything that continues it.
    """

    def __init__(
        self, page_count: int, snapshot_count: int, needs_snapshots: bool, tiers: Tiers | None, snapshot_cost: int
    ) -> None:
        self.index = PrefixIndex()
        self.policy = EvictionPolicy(snapshot_cost)
        self.pages = PageAllocator(page_count)
        self.snapshots = SnapshotAllocator(snapshot_count)
        self.tiers = tiers
        self._needs_snapshots = needs_snapshots

    def take_page(self) -> int:
        """A slot with one reference. The caller has checked that one is available."""
        while not self.pages.free:
            self._evict(self.policy.device_pages.lowest())
        slot = self.pages.free.pop()
        self.pages.hold(slot)
        return slot

    def take_snapshot(self) -> int | None:
        if not self.snapshots.free and self.policy.device_snapshots:
            self._evict(self.policy.device_snapshots.lowest())
        return self.snapshots.free.pop() if self.snapshots.free else None

    def clear_device(self) -> None:
        for queue in (self.policy.device_snapshots, self.policy.device_pages):
            while queue:
                self._evict(queue.lowest())

    def hold(self, slot: int) -> None:
        self.pages.hold(slot)
        self.policy.device_pages.discard(self.pages.published[slot])

    def release(self, slot: int) -> None:
        if not self.pages.release(slot):
            return
        page = self.pages.published.get(slot)
        if page and page.slot == slot:
            self.policy.device_pages.add(page)
            return
        if page:
            page.duplicates = tuple(duplicate for duplicate in page.duplicates if duplicate != slot)
        self.pages.uncache(slot)

    def add_page(self, key: bytes, parent: Page | None, slot: int) -> Page:
        """Records that a held slot has this page's bytes."""
        page = self.pages.published[slot] = self.index.get(key) or self.index.add(key, parent)
        if page.slot is None:
            page.slot = slot
            self._leave_ram(page)
        else:
            page.duplicates += (slot,)
        return page

    def add_snapshot(self, page: Page, slot: int, kind: SnapshotKind) -> Snapshot:
        """Also renews the page's prefix, which the snapshot makes useful."""
        if page.snapshot:
            self.snapshots.free.append(slot)
            page.snapshot.kind = min(page.snapshot.kind, kind)
        else:
            page.snapshot = Snapshot(key=page.key, depth=page.depth, page=page, kind=kind, slot=slot)
            self.policy.device_snapshots.add(page.snapshot)
        self.policy.renew(page)
        self.policy.supersede_by(page.snapshot)
        return page.snapshot

    def restore_page(self, key: bytes, parent: Page | None) -> Page | None:
        """Brings a page from RAM or the folder into a slot with one reference."""
        if self.tiers is None:
            return None
        if page := self.index.get(key):
            slot = page.slot = self.take_page()
            self.pages.published[slot] = page
            self.tiers.copy_from_ram(page)
            self._leave_ram(page)
        elif saved := self.tiers.read_saved(Address(key, is_snapshot=False)):
            _, payload = saved
            page = self.add_page(key, parent, self.take_page())
            self.tiers.fill(page, payload)
        self.policy.count_restored()
        return page

    def restore_snapshot(self, page: Page) -> int | None:
        """The device slot of the snapshot after this page, wherever it lay. The page's prefix is held."""
        snapshot = page.snapshot
        if self.tiers is None or (snapshot and snapshot.slot is not None):
            return snapshot.slot if snapshot else None
        if snapshot:
            with self.keeping_in_ram([snapshot]):
                snapshot.slot = self.take_snapshot()
                if snapshot.slot is not None:
                    self.tiers.copy_from_ram(snapshot)
                    self._leave_ram(snapshot)
                    self.policy.device_snapshots.add(snapshot)
            return snapshot.slot
        saved = self.tiers.read_saved(Address(page.key, is_snapshot=True))
        if saved is None:
            return None
        label, payload = saved
        if label.kind is None or (slot := self.take_snapshot()) is None:
            return None
        self.tiers.fill(self.add_snapshot(page, slot, label.kind), payload)
        return slot

    @contextmanager
    def keeping_in_ram(self, entries: Sequence[Entry]) -> Iterator[None]:
        """Keeps entries in RAM while the room for them on the device is made."""
        kept = [entry for entry in entries if entry in self.policy.ram]
        for entry in kept:
            self.policy.ram.discard(entry)
        try:
            yield
        finally:
            for entry in kept:
                if entry.cells:
                    self.policy.ram.add(entry)

    def remove(self, top: Page, save: bool) -> None:
        """Takes a page out of memory, with all that continues it."""
        for page in top.subtree():
            if page.snapshot:
                self._remove_snapshot(page.snapshot, save)
            if save and page.expiry and self.tiers:
                self.tiers.save(page)
            for duplicate in page.duplicates:
                self.pages.uncache(duplicate)
            self._leave_device(page)
            self._leave_ram(page)
            self.policy.mark_useless(page)
            self.index.remove(page)
        self._fall_back_from(top.parent)

    def _remove_snapshot(self, snapshot: Snapshot, save: bool) -> None:
        if save and self.tiers and self.tiers.folder:
            is_wanted = not snapshot.superseded or self.policy.is_far_from_files(snapshot, self.tiers.folder)
            if is_wanted:
                self.tiers.save(snapshot)
        self._leave_device(snapshot)
        self._leave_ram(snapshot)
        snapshot.page.snapshot = None

    def _fall_back_from(self, page: Page | None) -> None:
        # What went to the folder is not lost, so the pages before it stay useful.
        saving = self.tiers and self.tiers.folder and self.tiers.folder.writable
        if page and self._needs_snapshots and not saving:
            self.policy.fall_back_from(page)

    def _evict(self, entry: Entry) -> None:
        if isinstance(entry, Page) and entry.duplicates:
            self._leave_device(entry)
            entry.slot, entry.duplicates = entry.duplicates[0], entry.duplicates[1:]
        elif self.tiers and self._make_room_in_ram(self.tiers, entry):
            entry.cells = self.tiers.copy_to_ram(entry)
            self._leave_device(entry)
            self.policy.ram.add(entry)
        else:
            self._drop(entry)

    def _make_room_in_ram(self, tiers: Tiers, entry: Entry) -> bool:
        size = tiers.size_of(entry)
        while entry.expiry and tiers.ram.could_hold(size):
            if tiers.ram.has_room(size):
                return True
            if not self.policy.ram or rank(lowest := self.policy.ram.lowest()) > rank(entry):
                break
            self._drop(lowest)
        return False

    def _drop(self, entry: Entry) -> None:
        if isinstance(entry, Snapshot):
            self._remove_snapshot(entry, save=True)
            self._fall_back_from(entry.page)
        elif isinstance(entry, Page):
            self.remove(entry, save=True)

    def _leave_device(self, entry: Entry) -> None:
        if entry.slot is None:
            return
        if isinstance(entry, Snapshot):
            self.policy.device_snapshots.discard(entry)
            self.snapshots.free.append(entry.slot)
        else:
            self.policy.device_pages.discard(entry)
            self.pages.uncache(entry.slot)
        entry.slot = None

    def _leave_ram(self, entry: Entry) -> None:
        if self.tiers and entry.cells:
            self.policy.ram.discard(entry)
            self.tiers.ram.free.extend(entry.cells)
            entry.cells = ()
