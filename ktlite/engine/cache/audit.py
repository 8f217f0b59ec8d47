"""Recounts the cache's slots and entries from scratch."""

from ktlite.engine.cache.allocator import PageAllocator, SnapshotAllocator
from ktlite.engine.cache.index import Entry, Page, PrefixIndex, Snapshot
from ktlite.engine.cache.policy import EvictionPolicy, rank
from ktlite.engine.cache.residency import Residency
from ktlite.engine.cache.tiers import Tiers


def audit(residency: Residency) -> None:
    pages = list(residency.index.values())
    snapshots = [page.snapshot for page in pages if page.snapshot]
    _audit_tree(residency.index, pages)
    _audit_page_slots(residency.pages, residency.policy, pages)
    _audit_snapshot_slots(residency.snapshots, residency.policy, snapshots)
    _audit_ram(residency.tiers, residency.policy, [*pages, *snapshots])


def _audit_tree(index: PrefixIndex, pages: list[Page]) -> None:
    for page in pages:
        if page.parent:
            _require(index.get(page.parent.key) is page.parent, "a page has outlived its prefix")
            _require(rank(page) < rank(page.parent), "a page would outlive its prefix")
        if page.snapshot:
            _require(page.snapshot.expiry > 0 and rank(page.snapshot) < rank(page), "a snapshot would outlive its page")
        useful = sum(child.expiry > 0 for child in page.children.values())
        _require(page.useful_children == useful, "a page's continuations are miscounted")


def _audit_page_slots(allocator: PageAllocator, policy: EvictionPolicy, pages: list[Page]) -> None:
    held = {slot for slot, references in enumerate(allocator.references) if references}
    _require(len(held) == allocator.held and allocator.spoilt <= held, "the held pages are miscounted")
    published = [(slot, page) for page in pages for slot in (page.slot, *page.duplicates) if slot is not None]
    _require(len(published) == len(allocator.published), "a page slot has two owners")
    _require(dict(published) == allocator.published, "a page slot has the wrong owner")
    evictable = {slot: page for slot, page in published if slot not in held}
    _require(all(page.slot == slot for slot, page in evictable.items()), "a duplicate has outlived its sequence")
    _require(set(policy.device_pages) == set(evictable.values()), "the evictable pages are miscounted")
    slots = sorted([*allocator.free, *held, *evictable])
    _require(slots == list(range(1, allocator.capacity + 1)), "a page slot is lost or has two owners")


def _audit_snapshot_slots(allocator: SnapshotAllocator, policy: EvictionPolicy, snapshots: list[Snapshot]) -> None:
    on_device = {snapshot: snapshot.slot for snapshot in snapshots if snapshot.slot is not None}
    slots = sorted([*allocator.free, *allocator.reserved, *on_device.values()])
    _require(slots == list(range(allocator.capacity)), "a snapshot slot is lost or has two owners")
    _require(set(policy.device_snapshots) == set(on_device), "the evictable snapshots are miscounted")


def _audit_ram(tiers: Tiers | None, policy: EvictionPolicy, entries: list[Entry]) -> None:
    _require(all((entry.slot is None) == bool(entry.cells) for entry in entries), "an entry is not in exactly one tier")
    _require(set(policy.ram) == {entry for entry in entries if entry.cells}, "the entries in RAM are miscounted")
    if tiers:
        cells = tiers.ram.free + [cell for entry in entries for cell in entry.cells]
        _require(sorted(cells) == list(range(len(tiers.ram.cells))), "a cell of RAM is lost or has two owners")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise RuntimeError(f"The prefix cache's books do not balance: {fault}")
