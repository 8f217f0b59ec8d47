"""What leaves the device and RAM first.

Every use gives an entry an expiry: now, plus a lifetime in proportion to its conversation's length. The earliest expiry
goes first. The clock counts work. A new page moves it by one tick, and a page that was evicted and had to be computed
again moves it by a page's whole lifetime. So one-off requests hardly age a long conversation, but an abandoned one
gives way once keeping it has cost as much as computing it again would.

A snapshot's `cost` is 1 unless it is large, as that of a running state is. Then it has to save that much more work.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Container, Iterator

from ktlite.engine.cache.entry_file import Address
from ktlite.engine.cache.index import Entry, Page, Snapshot, SnapshotKind

TICKS_PER_PAGE = 128
SUPERSEDED_WORTH = 0.25  # a conversation seldom goes back to an earlier point
REMEMBERED_LOSSES = 1 << 16
LASTING_KINDS = (SnapshotKind.MARK, SnapshotKind.TURN)  # they last as long as anything that continues them
_PAGES_BETWEEN_FILES = 8  # for each unit of cost beyond the first

Rank = tuple[int, int, bool]  # the expiry, minus the depth, and whether it is a page


def rank(entry: Entry) -> Rank:
    """Lowest goes first. A page never expires before what continues it, so leaves go before their prefixes."""
    if isinstance(entry, Snapshot):
        expiry = entry.page.expiry if entry.kind in LASTING_KINDS else entry.expiry
        return expiry, -entry.depth, False
    return entry.expiry, -entry.depth, True


def supersedes(later: SnapshotKind, earlier: SnapshotKind) -> bool:
    """A prompt's end outlives its reply, which the client may drop or send back changed."""
    if earlier is SnapshotKind.PROMPT_END:
        return later in (SnapshotKind.PROMPT_END, SnapshotKind.TURN)
    if earlier is SnapshotKind.TURN:
        return later is SnapshotKind.TURN
    return earlier is not SnapshotKind.MARK


def spacing(previous_depth: int, depth: int) -> int:
    """The largest power of two with a multiple in (previous_depth, depth].

    Dropping snapshots in this order leaves the rest evenly spread, like the marks on a ruler.
    """
    return (1 << (previous_depth ^ depth).bit_length()) // 2


class EvictionQueue:
    """Entries by rank. A rank may rise unannounced; an entry whose rank fell has to be added again."""

    def __init__(self) -> None:
        self._heap: list[tuple[Rank, int, Entry]] = []
        self._current: dict[Entry, tuple[Rank, int, Entry]] = {}
        self._serials = itertools.count()

    def add(self, entry: Entry) -> None:
        item = self._current[entry] = rank(entry), next(self._serials), entry
        heapq.heappush(self._heap, item)
        if len(self._heap) > 2 * len(self._current) + 64:
            self._heap = list(self._current.values())
            heapq.heapify(self._heap)

    def discard(self, entry: Entry) -> None:
        self._current.pop(entry, None)

    def lowest(self) -> Entry:
        while True:
            queued_rank, _, entry = item = self._heap[0]
            is_current = self._current.get(entry) is item
            if is_current and queued_rank == rank(entry):
                return entry
            heapq.heappop(self._heap)
            if is_current:
                self.add(entry)

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._current

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._current)

    def __len__(self) -> int:
        return len(self._current)


class EvictionPolicy:
    def __init__(self, snapshot_cost: int) -> None:
        self.snapshot_cost = snapshot_cost
        self.device_pages = EvictionQueue()  # only those that no sequence holds
        self.device_snapshots = EvictionQueue()
        self.ram = EvictionQueue()
        self._now = 0
        self._losses: OrderedDict[bytes, None] = OrderedDict()  # the keys of useful pages that were evicted

    def count_computed(self, key: bytes) -> None:
        self._now += TICKS_PER_PAGE if key in self._losses else 1
        self._losses.pop(key, None)

    def count_restored(self) -> None:
        self._now += 1

    def renew(self, end: Page) -> None:
        """A conversation can resume after this page, and was just there."""
        self._now += 1
        expiry = self._now + end.depth * TICKS_PER_PAGE
        if end.snapshot:
            end.snapshot.expiry = max(end.snapshot.expiry, expiry)
            end.snapshot.superseded = False
        for page in end.lineage():
            if page.expiry >= expiry:
                break
            if not page.expiry and page.parent:
                page.parent.useful_children += 1
            page.expiry = expiry

    def supersede_by(self, latest: Snapshot) -> None:
        earlier = [page.snapshot for page in latest.page.lineage() if page.snapshot and page is not latest.page]
        latest.spacing = spacing(earlier[0].depth if earlier else 0, latest.depth)
        for snapshot in earlier:
            if supersedes(latest.kind, snapshot.kind):
                self._demote(snapshot)
                self._replace_reply(snapshot, None)
        prompt = next((snapshot for snapshot in earlier if snapshot.kind is SnapshotKind.PROMPT_END), None)
        if prompt and latest.kind is SnapshotKind.REPLY_END:
            self._replace_reply(prompt, latest)

    def part_at(self, turn: Snapshot) -> None:
        """A prompt resumes where a user turn was to part, so the tool loop that followed there is a dead branch."""
        for page in turn.page.subtree():
            if page.snapshot and page.snapshot.kind not in LASTING_KINDS:
                self._demote(page.snapshot)

    def is_far_from_files(self, snapshot: Snapshot, saved: Container[Address]) -> bool:
        """Whether it adds enough to the last saved snapshot before it. A costly one is not written at every turn."""
        least = (self.snapshot_cost - 1) * _PAGES_BETWEEN_FILES
        near = itertools.islice(snapshot.page.lineage(), least)
        return snapshot.depth >= least and not any(Address(page.key, is_snapshot=True) in saved for page in near)

    def mark_useless(self, page: Page) -> None:
        """No sequence can resume with this page's help any more."""
        if not page.expiry:
            return
        if page.parent:
            page.parent.useful_children -= 1
        self._lower(page, 0)
        self._losses[page.key] = None
        if len(self._losses) > REMEMBERED_LOSSES:
            self._losses.popitem(last=False)

    def fall_back_from(self, end: Page) -> None:
        """A snapshot at or after this page is lost, so the one before it becomes its conversation's latest."""
        for page in end.lineage():
            if page.useful_children or not page.expiry:
                return
            if page.snapshot:
                page.snapshot.expiry = page.expiry
                page.snapshot.superseded = False
                return
            self.mark_useless(page)

    def _replace_reply(self, prompt: Snapshot, reply: Snapshot | None) -> None:
        # A reply that the client did not send back is a dead branch, which no later snapshot would ever supersede.
        if prompt.reply and prompt.reply is not reply and prompt.reply.kind is SnapshotKind.REPLY_END:
            self._demote(prompt.reply)
        prompt.reply = reply

    def _demote(self, snapshot: Snapshot) -> None:
        if snapshot.kind is SnapshotKind.TURN:
            snapshot.kind = SnapshotKind.INTERVAL
            snapshot.expiry = snapshot.page.expiry  # by which it was ranked so far
        snapshot.superseded = True
        worth = snapshot.spacing * SUPERSEDED_WORTH / self.snapshot_cost
        self._lower(snapshot, self._now + int(worth * TICKS_PER_PAGE))

    def _lower(self, entry: Entry, expiry: int) -> None:
        if expiry < entry.expiry:
            entry.expiry = expiry
            for queue in (self.device_pages, self.device_snapshots, self.ram):
                if entry in queue:
                    queue.add(entry)
