"""Cutting prompts into prefill chunks, and choosing where their snapshots go."""

from typing import NamedTuple

from gpu_attention.tokens import PAGE_TOKENS
from ktlite.engine.cache import SnapshotKind
from ktlite.engine.scheduler.sequence import Sequence
from ktlite.plan.device import SHORT_TOKENS

SNAPSHOT_INTERVAL = 8192
_REPLAYS_APART = 12  # the least distance between regular snapshots, in the tokens that each makes a model replay
# Marks are never superseded. A client that changes every reply forks at every turn, and would fill all slots with them.
_MARKED_FORK_GAIN = 1.125  # how many times longer than the cached prefix a fork must be to count as a mark


class PlannedChunk(NamedTuple):
    """The positions of a prompt that one forward pass is to compute."""

    sequence: Sequence
    start: int
    end: int


def short_chunks(candidates: list[Sequence], chunk_tokens: int, most: int) -> list[PlannedChunk]:
    """Whole remainders of up to `most` short prompts, which then share each upload."""
    room = min(chunk_tokens, SHORT_TOKENS)
    chunks: list[PlannedChunk] = []
    for sequence in candidates:
        if sequence.remaining <= room and len(chunks) < most:
            chunks.append(PlannedChunk(sequence, sequence.computed, len(sequence.tokens)))
            room -= sequence.remaining
    return chunks


def long_chunks(candidates: list[Sequence], chunk_tokens: int) -> list[PlannedChunk]:
    """A chunk of the oldest long prompt, unless another can be finished with this one chunk."""
    long = [sequence for sequence in candidates if sequence.remaining > min(chunk_tokens, SHORT_TOKENS)]
    if not long:
        return []
    sequence = next((each for each in long if each.remaining <= chunk_tokens), long[0])
    return [PlannedChunk(sequence, sequence.computed, sequence.computed + min(sequence.remaining, chunk_tokens))]


def snapshot_points(chunk: PlannedChunk, cost: int = 1, replay_tokens: int = 0) -> dict[int, SnapshotKind]:
    """Positions inside the chunk at which a later prompt is likely to resume, the most useful first.

    Snapshots of a higher `cost` lie further apart, and a mark must save as many pages as it costs. So do those that
    cost `replay_tokens` of work, and a chunk's end then gets none.
    """
    sequence, start, end = chunk
    prompt_end = len(sequence.tokens) - 1
    cached = sequence.cached_tokens or 0
    marks = [mark for mark in sorted(sequence.marks) if mark >= cost * PAGE_TOKENS]
    fork_is_mark = sequence.fork >= _MARKED_FORK_GAIN * cached and sequence.fork >= cost * PAGE_TOKENS
    interval = cost * SNAPSHOT_INTERVAL
    while interval < _REPLAYS_APART * replay_tokens:
        interval *= 2
    last = min(end, prompt_end)
    wanted = [
        (prompt_end, SnapshotKind.PROMPT_END),
        (min(sequence.request.cache_turn, prompt_end), SnapshotKind.TURN),
        *((mark, SnapshotKind.MARK) for mark in marks),
        (sequence.fork, SnapshotKind.MARK if fork_is_mark else SnapshotKind.INTERVAL),
        # A request that is dropped keeps its finished chunks.
        (0 if replay_tokens else last, SnapshotKind.INTERVAL),
        *((position, SnapshotKind.INTERVAL) for position in range(0, last + 1, interval)),
    ]
    points: dict[int, SnapshotKind] = {}
    for length, kind in wanted:
        position = length // PAGE_TOKENS * PAGE_TOKENS
        if start < position <= end and position >= sequence.exact_from:
            points[position] = min(kind, points.get(position, kind))
    return points


def plan_next_needed(chunk: PlannedChunk, cost: int, replay_tokens: int) -> int | None:
    """The first position after the chunk's own snapshots at which all layers must be up to date, or None for all.

    The chunk will prepare for that one. A snapshot that is asked for later can come sooner only if it needs nothing of
    this chunk, which the sequence is told.
    """
    sequence, _, end = chunk
    if not replay_tokens or sequence.needs_every_logit:
        return None
    rest = PlannedChunk(sequence, end, len(sequence.tokens))
    points = snapshot_points(rest, cost, replay_tokens) if sequence.request.use_cache else {}
    needed = min(points, default=rest.end)
    sequence.exact_from = max(sequence.exact_from, min(needed, end + replay_tokens))
    return needed
