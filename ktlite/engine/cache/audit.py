"""Recounts the cache's books from scratch."""

from ktlite.engine.cache.index import Entry, Page
from ktlite.engine.cache.policy import rank
from ktlite.engine.cache.residency import Residency


def audit(books: Residency) -> None:
    pages = list(books.index.values())
    snapshots = [page.snapshot for page in pages if page.snapshot]
    _audit_tree(books, pages)
    _audit_page_slots(books, pages)
    on_device = [snapshot for snapshot in snapshots if snapshot.slot is not None]
    slots = [*books.snapshots.free, *books.snapshots.reserved, *(snapshot.slot or 0 for snapshot in on_device)]
    _require(sorted(slots) == list(range(books.snapshots.capacity)), "a snapshot slot is lost or has two owners")
    _require(set(books.policy.device_snapshots) == set(on_device), "the evictable snapshots are miscounted")
    _audit_ram(books, [*pages, *snapshots])


def _audit_tree(books: Residency, pages: list[Page]) -> None:
    for page in pages:
        if page.parent:
            _require(books.index.get(page.parent.key) is page.parent, "a page has outlived its prefix")
            _require(rank(page) < rank(page.parent), "a page would outlive its prefix")
        if page.snapshot:
            _require(page.snapshot.expiry > 0 and rank(page.snapshot) < rank(page), "a snapshot would outlive its page")
        useful = sum(child.expiry > 0 for child in page.children.values())
        _require(page.useful_children == useful, "a page's continuations are miscounted")


def _audit_page_slots(books: Residency, pages: list[Page]) -> None:
    held = {slot for slot, references in enumerate(books.pages.references) if references}
    _require(len(held) == books.pages.held and books.pages.spoilt <= held, "the held pages are miscounted")
    published = [(slot, page) for page in pages for slot in (page.slot, *page.twins) if slot is not None]
    _require(len(published) == len(books.pages.published), "a page slot has two owners")
    _require(dict(published) == books.pages.published, "a page slot has the wrong owner")
    evictable = {slot: page for slot, page in published if slot not in held}
    _require(all(page.slot == slot for slot, page in evictable.items()), "a twin has outlived its sequence")
    _require(set(books.policy.device_pages) == set(evictable.values()), "the evictable pages are miscounted")
    slots = sorted([*books.pages.free, *held, *evictable])
    _require(slots == list(range(1, books.pages.capacity + 1)), "a page slot is lost or has two owners")


def _audit_ram(books: Residency, entries: list[Entry]) -> None:
    _require(all((entry.slot is None) == bool(entry.cells) for entry in entries), "an entry is not in exactly one tier")
    _require(set(books.policy.ram) == {entry for entry in entries if entry.cells}, "the entries in RAM are miscounted")
    if books.tiers:
        cells = books.tiers.ram.free + [cell for entry in entries for cell in entry.cells]
        _require(sorted(cells) == list(range(len(books.tiers.ram.cells))), "a cell of RAM is lost or has two owners")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise RuntimeError(f"The prefix cache's books do not balance: {fault}")
