"""The tree of prefixes that are on the device or in RAM. A page is in it only while its whole prefix is."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum


class SnapshotKind(IntEnum):
    """Why a snapshot was taken. When two reasons meet at one position, the earlier in this list counts."""

    MARK = 0  # the end of the system text and tools
    TURN = 1  # where the next user turn will part from the tool loop before it, whose reasoning is then dropped
    PROMPT_END = 2
    REPLY_END = 3
    INTERVAL = 4


@dataclass(eq=False, slots=True, kw_only=True)
class Entry:
    """Cached bytes. They lie either in a slot of the device or in cells of RAM, never in both."""

    key: bytes
    depth: int  # the length of the prefix, in pages
    slot: int | None = None
    cells: tuple[int, ...] = ()
    expiry: int = 0  # on the policy's clock; 0 while no sequence could resume with this entry's help

    @property
    def resident(self) -> bool:
        return self.slot is not None or bool(self.cells)


@dataclass(eq=False, slots=True, kw_only=True)
class Page(Entry):
    parent: Page | None = field(repr=False)
    children: dict[bytes, Page] = field(default_factory=dict, repr=False)
    snapshot: Snapshot | None = None
    duplicates: tuple[int, ...] = ()  # slots in which running sequences hold their own copies of this page
    useful_children: int = 0  # those with an expiry

    def lineage(self) -> Iterator[Page]:
        """This page, its parent, and so on to the first page."""
        page: Page | None = self
        while page is not None:
            yield page
            page = page.parent

    def subtree(self) -> list[Page]:
        """This page and all that continue it, each before its parent."""
        pages = [self]
        for page in pages:
            pages.extend(page.children.values())
        return pages[::-1]


@dataclass(eq=False, slots=True, kw_only=True)
class Snapshot(Entry):
    page: Page = field(repr=False)
    kind: SnapshotKind
    spacing: int = 1
    superseded: bool = False  # its conversation has gone on, or another way
    reply: Snapshot | None = field(default=None, repr=False)  # of a prompt's end: the end of its latest reply


class PrefixIndex(dict[bytes, Page]):
    """Pages by key."""

    def add(self, key: bytes, parent: Page | None) -> Page:
        page = self[key] = Page(key=key, parent=parent, depth=parent.depth + 1 if parent else 1)
        if parent:
            parent.children[key] = page
        return page

    def remove(self, leaf: Page) -> None:
        del self[leaf.key]
        if leaf.parent:
            del leaf.parent.children[leaf.key]
