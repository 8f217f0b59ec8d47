"""Saves what is in memory to the folder while the scheduler has nothing to do."""

import time

from ktlite.engine.cache.entry_file import Address
from ktlite.engine.cache.folder import Folder
from ktlite.engine.cache.index import Entry, Page, PrefixIndex, Snapshot
from ktlite.engine.cache.policy import EvictionPolicy, rank
from ktlite.engine.cache.tiers import Tiers, address_of

STEP_SECONDS = 0.003
NOTED_ENDS = 4096


class WriteBehind:
    """The conversation used last goes first, and each from its first page on, so that a part of it is of use too."""

    def __init__(self, index: PrefixIndex, policy: EvictionPolicy, tiers: Tiers, folder: Folder) -> None:
        self._index = index
        self._policy = policy
        self._tiers = tiers
        self._folder = folder
        self._ends: dict[bytes, None] = {}  # the keys of conversations' last pages, the latest last
        self._backlog: list[Entry] = []

    def note(self, end: Page) -> None:
        self._ends.pop(end.key, None)
        self._ends[end.key] = None
        if len(self._ends) > len(self._index) + NOTED_ENDS:
            self._ends = {key: None for key in self._ends if key in self._index}

    def step(self) -> bool:
        """Returns whether anything is still unwritten."""
        deadline = time.monotonic() + STEP_SECONDS
        while self._folder.writable and (self._backlog or self._ends):
            if time.monotonic() > deadline or not self._folder.wait_for_room(STEP_SECONDS):
                return True
            if not self._backlog:
                self._plan(self._ends.popitem()[0])
            elif (entry := self._backlog.pop()).resident and not self._can_wait(entry):
                self._tiers.save(entry)
        return not self._folder.wait_until_written(STEP_SECONDS)

    def finish(self) -> None:
        """Also saves the costly snapshots that had to wait, if their conversations still need them."""
        while self.step():
            pass
        snapshots = (page.snapshot for page in self._index.values() if page.snapshot)
        waiting = [snapshot for snapshot in snapshots if self._can_wait(snapshot) and not snapshot.superseded]
        for snapshot in sorted(waiting, key=rank, reverse=True):
            self._tiers.save(snapshot)

    def _can_wait(self, entry: Entry) -> bool:
        return isinstance(entry, Snapshot) and not self._policy.is_far_from_files(entry, self._folder)

    def _plan(self, key: bytes) -> None:
        end = self._index.get(key)
        if end is None:
            return
        # The files of the earlier pages inherit the time of the last.
        self._folder.touch(Address(key, is_snapshot=False))
        self._folder.touch(Address(key, is_snapshot=True))
        for page in end.lineage():
            self._ends.pop(page.key, None)
            self._backlog += [
                entry for entry in (page.snapshot, page) if entry and address_of(entry) not in self._folder
            ]
