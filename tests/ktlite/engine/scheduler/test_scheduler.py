"""The scheduler over a device of plain Python, whose pages and snapshots hold the very tokens that they stand for."""

import random
from collections import Counter, defaultdict

import pytest

from ktlite.engine.cache import PAGE_TOKENS, PrefixCache
from ktlite.engine.scheduler.chunking import PlannedChunk, snapshot_points
from ktlite.engine.scheduler.scheduler import Scheduler
from ktlite.engine.scheduler.sequence import Sequence
from ktlite.family.batch import SnapshotOrder
from ktlite.messages import Generate


class Rig:
    def __init__(self, pages, lanes=4, snapshots=8):
        self.cache = PrefixCache(pages + 1, snapshots, snapshots > 0)
        self.scheduler = Scheduler(self.cache, self, lanes, snapshots > 0)
        self.tables, self.rings = defaultdict(list), defaultdict(list)  # by lane
        self.pages, self.snapshots = {}, {}

    def map_pages(self, lane, first, pages):
        self.tables[lane][first:] = pages

    def save(self, order):
        self.snapshots[order.slot] = self.rings[order.lane][: order.position]

    def restore(self, order):
        self.rings[order.lane] = self.snapshots[order.slot]

    def add(self, prompt, max_tokens=1000, **fields):
        sequence = Sequence.of(Generate(id="r", prompt=prompt, max_tokens=max_tokens, **fields))
        self.scheduler.add(sequence)
        self.scheduler.admit()
        return sequence

    def compute(self, sequence, count):
        """Checks that the lane holds the sequence's past, and writes its next positions."""
        start, end, table = sequence.computed, sequence.computed + count, self.tables[sequence.lane]
        for page in range(-(-end // PAGE_TOKENS)):
            known = min(start, (page + 1) * PAGE_TOKENS)
            if known > page * PAGE_TOKENS:
                assert self.pages[table[page]] == sequence.tokens[:known]
            if page >= start // PAGE_TOKENS:
                self.pages[table[page]] = sequence.tokens[: min(end, (page + 1) * PAGE_TOKENS)]
        if start and self.scheduler.needs_snapshots:
            assert self.rings[sequence.lane] == sequence.tokens[:start]
        self.rings[sequence.lane] = sequence.tokens[:end]
        self.scheduler.advance(sequence, count)

    def prefill(self, sequence, chunk=10**6):
        chunk = PlannedChunk(sequence, sequence.computed, sequence.computed + min(chunk, sequence.remaining))
        self.compute(sequence, chunk.end - chunk.start)
        if self.scheduler.needs_snapshots and sequence.request.use_cache:
            for position, kind in snapshot_points(chunk).items():
                if (slot := self.cache.reserve_snapshot()) is not None:
                    self.save(SnapshotOrder(sequence.lane, position, slot))
                    self.cache.publish_snapshot(sequence.keys, position // PAGE_TOKENS, slot, kind)
        if not sequence.remaining:
            sequence.decoding = True
            self.append(sequence)
        self.scheduler.admit()

    def decode(self, limit=16):
        sequences = self.scheduler.next_decode(limit)
        for sequence in sequences:
            self.compute(sequence, 1)
            self.append(sequence)
        self.scheduler.admit()
        return sequences

    def append(self, sequence):
        sequence.tokens.append(sequence.tokens[-1])
        if sequence.generated == sequence.request.max_tokens:
            self.scheduler.remove(sequence)

    def start(self, prompt, **fields):
        sequence = self.add(prompt, **fields)
        self.prefill(sequence)
        return sequence


def test_requests_get_lanes_in_order_of_arrival():
    rig = Rig(pages=20, lanes=2)
    first, second, third, fourth = (rig.add([token]) for token in range(4))
    assert (rig.scheduler.running, list(rig.scheduler.waiting)) == ([first, second], [third, fourth])
    rig.scheduler.remove(first)
    rig.scheduler.admit()
    assert rig.scheduler.running == [second, third]


def test_small_requests_do_not_pass_a_large_one_that_waits_for_pages():
    rig = Rig(pages=6)
    running, large, small = rig.add([1] * 200), rig.add([2] * 600), rig.add([3])
    assert rig.scheduler.running == [running]
    rig.scheduler.remove(large)
    rig.scheduler.admit()
    assert rig.scheduler.running == [running, small]


def test_a_shared_prefix_takes_its_pages_once():
    rig = Rig(pages=8)
    sequences = [rig.start([1] * 400) for _ in range(3)]
    assert (rig.scheduler.running, rig.cache.held_pages) == (sequences, 3 + 3)


def test_the_youngest_is_set_aside_and_returns_before_newcomers():
    rig = Rig(pages=3, lanes=2)
    oldest, youngest = rig.start([1] * 128, max_tokens=5), rig.start([2] * 128)
    newcomer = rig.add([3])
    assert rig.decode() == [oldest]
    assert list(rig.scheduler.waiting) == [youngest, newcomer]
    while oldest in rig.scheduler.running:
        rig.decode()
    assert rig.scheduler.running[0] is youngest
    assert (youngest.generated, youngest.cached_tokens) == (1, 0)


def test_a_sequence_that_was_set_aside_resumes_at_its_last_page():
    rig = Rig(pages=4)
    oldest, youngest = rig.start([1] * 100, max_tokens=140), rig.start([2] * 120)
    while oldest in rig.scheduler.running:
        rig.decode()
    assert (youngest.generated, youngest.computed) == (137, 256)


def test_more_sequences_than_a_step_holds_take_even_turns():
    rig = Rig(pages=50, lanes=21)
    sequences = [rig.start([token]) for token in range(21)]
    turns = Counter(sequence for _ in range(21) for sequence in rig.decode(limit=16))
    assert turns == dict.fromkeys(sequences, 16)


def test_no_step_is_queued_past_max_tokens():
    rig = Rig(pages=4)
    sequence = rig.start([1], max_tokens=3)
    sequence.queued = 1
    assert rig.scheduler.next_decode(16) == [sequence]
    sequence.queued = 2
    assert rig.scheduler.next_decode(16) == []


@pytest.mark.parametrize(
    ("prompt", "fields", "waits"),
    [
        ([1] * 2000, {}, True),
        ([1] * 1500 + [2] * 100, {}, True),
        ([1] * 200 + [2] * 100, {}, False),  # it would wait for much, and gain little
        ([1] * 1200 + [2] * 3000, {}, False),
        ([1] * 2000, {"cache_salt": "other"}, False),
        ([1] * 2000, {"use_cache": False}, False),
        ([1] * 2000, {"prompt_logprobs": True}, False),
    ],
)
def test_a_prompt_waits_for_a_prefill_that_will_supply_most_of_it(prompt, fields, waits):
    rig = Rig(pages=100)
    leader, follower, bystander = rig.add([1] * 2000), rig.add(prompt, **fields), rig.add([3])
    assert (follower in rig.scheduler.waiting, bystander in rig.scheduler.running) == (waits, True)
    rig.prefill(leader)
    assert follower.cached_tokens == waits * prompt.count(1) // PAGE_TOKENS * PAGE_TOKENS


@pytest.mark.parametrize("snapshots", [0, 2, 8])
@pytest.mark.parametrize("seed", range(8))
def test_random_work_reads_only_its_own_past_and_always_ends(seed, snapshots):
    chance, rig = random.Random(seed), Rig(pages=9, snapshots=snapshots)
    scheduler, added, removed = rig.scheduler, [], set()
    while len(added) < 80 or scheduler.running or scheduler.waiting:
        if len(added) < 80 and len(scheduler.waiting) < 3 and chance.random() < 0.3:
            earlier = chance.choice(added[-5:]).tokens[: chance.randint(0, 500)] if added else []
            prompt = earlier + [chance.randrange(3)] * chance.randint(1, 200)
            added.append(rig.add(prompt, chance.randint(1, 150), use_cache=chance.random() < 0.9))
        if (live := [*scheduler.running, *scheduler.waiting]) and chance.random() < 0.02:
            removed.add(sequence := chance.choice(live))
            if sequence in scheduler.running and chance.random() < 0.5:
                scheduler.distrust(sequence)
            scheduler.remove(sequence)
            scheduler.admit()
        if prefilling := [sequence for sequence in scheduler.running if not sequence.decoding]:
            rig.prefill(chance.choice(prefilling), chunk=chance.randint(1, 400))
        for _ in range(chance.randint(0, 20)):
            rig.decode(limit=3)
        assert scheduler.running or not scheduler.waiting
        assert len({sequence.lane for sequence in scheduler.running}) == len(scheduler.running)
        rig.cache.audit()

    assert all(each.generated == each.request.max_tokens for each in added if each not in removed)
    assert rig.cache.held_pages == 0
    assert len(list(iter(rig.cache.reserve_snapshot, None))) == snapshots


@pytest.mark.parametrize("sent_back", [0, 130, 260])
def test_a_client_that_changes_every_reply_keeps_resuming_at_its_last_turn(sent_back):
    rig, prompt, known = Rig(pages=100, snapshots=4), [0] * 1200, 0
    for turn in range(1, 9):
        sequence = rig.start(prompt, max_tokens=260)
        assert sequence.cached_tokens >= known - PAGE_TOKENS
        while rig.decode():
            pass
        prompt, known = sequence.tokens[: len(prompt) + sent_back] + [turn] * 200, len(prompt)
