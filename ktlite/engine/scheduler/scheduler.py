"""Admission, and the pages and lanes of running sequences."""

import collections.abc
import logging
import time
from collections import deque
from typing import Protocol

from gpu_attention.tokens import PADDING_LANE, PAGE_TOKENS, pages_for
from ktlite.engine.cache import PrefixCache, SnapshotKind
from ktlite.engine.scheduler.sequence import Sequence
from ktlite.family.batch import SnapshotOrder

log = logging.getLogger(__name__)


class Lanes(Protocol):
    """Orders to the device, which carries them out behind the work already queued."""

    def map_pages(self, lane: int, first: int, pages: collections.abc.Sequence[int]) -> None: ...

    def save(self, order: SnapshotOrder) -> None: ...

    def restore(self, order: SnapshotOrder) -> None: ...


class Scheduler:
    def __init__(self, cache: PrefixCache, lanes: Lanes, max_running: int, needs_snapshots: bool) -> None:
        self.cache = cache
        self._lanes = lanes
        self.needs_snapshots = needs_snapshots
        self._free_lanes = [PADDING_LANE + number for number in range(max_running, 0, -1)]
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # the oldest first
        self._turn = 0  # where the next step begins, when not all sequences fit one
        self._admission_is_due = False  # whether anything that admission depends on has changed

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self._admission_is_due = True

    def admit(self) -> None:
        """In order of arrival. A sequence gets the pages of its whole prompt at once, so prefill cannot run out."""
        if not self._admission_is_due:
            return
        self._admission_is_due = False
        for sequence in list(self.waiting):
            if not self._free_lanes:
                return
            match = self.cache.peek(sequence.keys, sequence.reusable_pages)
            if self._follows_another(sequence, match.pages):
                continue
            # Room for the running sequences to grow, or the newcomer would soon be preempted.
            needed = match.cost + pages_for(len(sequence.tokens)) - match.pages + len(self.running)
            if needed > self.cache.available_pages or not self._start(sequence, match.matched_pages):
                return

    def next_decode(self, limit: int) -> list[Sequence]:
        """Up to `limit` sequences, each with a page for one more position. When there are more, they take turns."""
        ready = [
            sequence
            for sequence in self.running
            if sequence.decoding and sequence.generated + sequence.queued < sequence.request.max_tokens
        ]
        if len(ready) > limit:
            self._turn = (self._turn + limit) % len(ready)
            ready = (ready[self._turn :] + ready[: self._turn])[:limit]
        for sequence in ready:
            while sequence.decoding and not self.reserve(sequence, 1):
                self._preempt(next(each for each in reversed(self.running) if each.decoding))
        return [sequence for sequence in ready if sequence.decoding]

    def reserve(self, sequence: Sequence, positions: int) -> bool:
        """Make sure of pages for this many positions past those computed or queued."""
        missing = pages_for(sequence.computed + sequence.queued + positions) - len(sequence.pages)
        if missing <= 0:
            return True
        pages = self.cache.allocate(missing)
        if pages is None:
            return False
        self._lanes.map_pages(sequence.lane, len(sequence.pages), pages)
        sequence.pages += pages
        return True

    def advance(self, sequence: Sequence, positions: int) -> None:
        """These further positions gave finite results, so the pages that they fill may be shared."""
        before = sequence.computed // PAGE_TOKENS
        sequence.computed += positions
        full = sequence.computed // PAGE_TOKENS
        if not sequence.decoding:  # a waiting prompt may follow this one
            self._admission_is_due = True
        if full == before or not sequence.request.use_cache:
            return
        sequence.keys.extend(sequence.tokens)
        self.cache.publish(sequence.keys, sequence.pages[:full])
        if sequence.decoding and self.needs_snapshots:
            slot = sequence.reply_snapshot.slot if sequence.reply_snapshot else self.cache.reserve_snapshot()
            if slot is not None:
                sequence.reply_snapshot = SnapshotOrder(sequence.lane, full * PAGE_TOKENS, slot)
                self._lanes.save(sequence.reply_snapshot)

    def remove(self, sequence: Sequence) -> None:
        """A step still queued for it may run: whatever reuses its pages and lane is queued behind that."""
        self._admission_is_due = True
        if sequence not in self.running:
            self.waiting.remove(sequence)
            return
        if order := sequence.reply_snapshot:
            self.cache.publish_snapshot(
                sequence.keys, order.position // PAGE_TOKENS, order.slot, SnapshotKind.REPLY_END
            )
        self.cache.release(sequence.pages)
        self.running.remove(sequence)
        self._free_lanes.append(sequence.lane)
        sequence.lane = PADDING_LANE
        sequence.pages = []
        sequence.reply_snapshot = None
        sequence.computed = 0
        sequence.exact_from = 0
        sequence.queued = 0
        sequence.decoding = False

    def distrust(self, sequence: Sequence) -> None:
        """It produced NaN, so nothing that it added to the cache may be used again."""
        if sequence.reply_snapshot:
            self.cache.discard_snapshot(sequence.reply_snapshot.slot)
            sequence.reply_snapshot = None
        self.cache.forget(sequence.keys, (sequence.cached_tokens or 0) // PAGE_TOKENS)

    def _start(self, sequence: Sequence, matched_pages: int) -> bool:
        hit = self.cache.acquire(sequence.keys, sequence.reusable_pages)
        lane = self._free_lanes[-1]
        cached = len(hit.pages) * PAGE_TOKENS
        if hit.snapshot is not None:
            self._lanes.restore(SnapshotOrder(lane, cached, hit.snapshot))
        fresh = self.cache.allocate(pages_for(len(sequence.tokens)) - len(hit.pages))
        if fresh is None:
            self.cache.release(hit.pages)
            return False
        sequence.lane = self._free_lanes.pop()
        sequence.pages = hit.pages + fresh
        sequence.computed = cached
        self._lanes.map_pages(lane, 0, sequence.pages)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        sequence.fork = matched_pages * PAGE_TOKENS
        self.cache.keep_for_next_turn(sequence.keys, sequence.request.cache_turn // PAGE_TOKENS)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
            sequence.admitted_at = time.monotonic()
            message = "%s: %d prompt tokens, %d cached; the match with earlier prompts ended at token %d"
            log.info(message, sequence.request.id, len(sequence.tokens), cached, sequence.fork)
        return True

    def _follows_another(self, sequence: Sequence, cached_pages: int) -> bool:
        """Whether a prefill under way is about to supply most of this prompt, and has little else to do first."""
        for other in self.running:
            if other.decoding or not other.request.use_cache:
                continue
            shared = min(sequence.keys.shared_with(other.keys), sequence.reusable_pages)
            gain = (shared - max(cached_pages, other.computed // PAGE_TOKENS)) * PAGE_TOKENS
            if 2 * gain >= max(other.remaining, len(sequence.tokens) - cached_pages * PAGE_TOKENS):
                other.marks.add(shared * PAGE_TOKENS)
                return True
        return False

    def _preempt(self, sequence: Sequence) -> None:
        """It gives up its pages and its lane, and resumes later from whatever is still cached."""
        log.info("%s: set aside at %d tokens until there is room in the cache", sequence.request.id, sequence.computed)
        self.remove(sequence)
        self.waiting.appendleft(sequence)
