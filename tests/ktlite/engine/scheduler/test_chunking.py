import pytest

from ktlite.engine.cache import SnapshotKind
from ktlite.engine.scheduler.chunking import PlannedChunk, long_chunks, plan_next_needed, short_chunks, snapshot_points
from ktlite.engine.scheduler.sequence import Sequence
from ktlite.messages import Generate
from ktlite.plan.device import SHORT_TOKENS

END, MARK, INTERVAL = SnapshotKind.PROMPT_END, SnapshotKind.MARK, SnapshotKind.INTERVAL


def prompt(length, computed=0, marks=(), **fields):
    sequence = Sequence.of(Generate(id="r", prompt=[0] * length, max_tokens=1, cache_marks=list(marks), **fields))
    sequence.computed = computed
    return sequence


def spans(chunks):
    return [(chunk.start, chunk.end) for chunk in chunks]


def test_short_prompts_share_a_batch_as_far_as_they_fit():
    candidates = [prompt(9000), prompt(1500), prompt(1000), prompt(50_100, computed=50_000), prompt(7)]
    assert spans(short_chunks(candidates, 8192, most=8)) == [(0, 1500), (50_000, 50_100), (0, 7)]
    assert spans(short_chunks(candidates, 8192, most=1)) == [(0, 1500)]
    assert spans(short_chunks(candidates, 100, most=8)) == [(50_000, 50_100)]


def test_the_oldest_long_prompt_goes_first_unless_one_chunk_finishes_another():
    candidates = [prompt(10), prompt(40_000, computed=8192), prompt(20_000)]
    assert spans(long_chunks(candidates, 8192)) == [(8192, 16384)]
    assert spans(long_chunks([*candidates, prompt(5000)], 8192)) == [(0, 5000)]


@pytest.mark.parametrize("chunk", [1, 128, SHORT_TOKENS, 8192])
def test_every_prompt_is_either_short_or_long(chunk):
    for length in {1, 2, chunk, chunk + 1, SHORT_TOKENS, SHORT_TOKENS + 1}:
        candidates = [prompt(length)]
        assert spans(short_chunks(candidates, chunk, 1) + long_chunks(candidates, chunk)) == [(0, min(length, chunk))]


@pytest.mark.parametrize(("cached", "kind"), [(0, MARK), (2048, MARK), (3840, INTERVAL)])
def test_a_fork_is_a_mark_only_if_it_adds_much_to_what_was_cached(cached, kind):
    sequence = prompt(5000, cached)
    sequence.cached_tokens, sequence.fork = cached, 4096
    assert snapshot_points(PlannedChunk(sequence, cached, 5000)) == {4992: END, 4096: kind}


@pytest.mark.parametrize(
    ("length", "start", "end", "marks", "expected"),
    [
        (128, 0, 128, [], []),
        (129, 0, 129, [], [(128, END)]),
        (256, 0, 256, [], [(128, END)]),
        (200, 128, 200, [130], []),
        (300, 0, 300, [260], [(256, MARK)]),
        (300, 0, 300, [-5, 0, 100, 9000], [(256, END)]),
        (20_000, 0, 20_000, [3000], [(19_968, END), (2944, MARK), (8192, INTERVAL), (16_384, INTERVAL)]),
        (20_000, 5000, 10_000, [3000], [(9984, INTERVAL), (8192, INTERVAL)]),
        (20_000, 8192, 16_384, [], [(16_384, INTERVAL)]),
    ],
)
def test_snapshot_points(length, start, end, marks, expected):
    assert list(snapshot_points(PlannedChunk(prompt(length, start, marks), start, end)).items()) == expected


def test_costly_snapshots_lie_far_apart_and_where_the_next_turn_will_part():
    chunk = PlannedChunk(prompt(70_000, marks=[300, 5000], cache_turn=9000), 0, 70_000)
    assert snapshot_points(chunk, cost=7) == {69_888: END, 8960: SnapshotKind.TURN, 4992: MARK, 57_344: INTERVAL}
    assert snapshot_points(PlannedChunk(prompt(300, cache_turn=298), 0, 300)) == {256: SnapshotKind.TURN}


def test_snapshots_that_cost_a_replay_lie_far_apart_and_not_at_a_chunks_end():
    sequence = prompt(70_000, marks=[5000])
    assert snapshot_points(PlannedChunk(sequence, 0, 8192), replay_tokens=2541) == {4992: MARK}
    assert snapshot_points(PlannedChunk(sequence, 8192, 32_768), replay_tokens=2541) == {32_768: INTERVAL}
    assert snapshot_points(PlannedChunk(sequence, 32_768, 70_000), replay_tokens=2541) == {
        69_888: END,
        65_536: INTERVAL,
    }


@pytest.mark.parametrize(
    ("fields", "end", "replay", "needed"),
    [
        ({}, 4096, 2541, 8960),
        ({}, 8960, 2541, 19_968),
        ({}, 20_000, 2541, 20_000),
        ({"use_cache": False}, 4096, 2541, 20_000),
        ({"prompt_logprobs": True}, 4096, 2541, None),
        ({}, 4096, 0, None),
    ],
)
def test_a_chunk_prepares_for_the_next_snapshot_or_its_prompts_end(fields, end, replay, needed):
    assert plan_next_needed(PlannedChunk(prompt(20_000, marks=[9000], **fields), 0, end), 1, replay) == needed


def test_a_late_mark_is_taken_only_if_no_skipped_work_bears_on_it():
    sequence = prompt(20_000)
    plan_next_needed(PlannedChunk(sequence, 0, 4096), 1, 2541)
    sequence.marks |= {6528, 6656}  # 2,432 and 2,560 tokens after that chunk
    assert snapshot_points(PlannedChunk(sequence, 4096, 8192), replay_tokens=2541) == {6656: MARK}
