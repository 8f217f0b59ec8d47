"""Cutting prompts into prefill chunks, and choosing where their snapshots go."""

from typing import NamedTuple

from gpu_attention.tokens import PAGE_TOKENS
from ktlite.engine.cache import SnapshotKind
from ktlite.engine.scheduler.sequence import Sequence
from ktlite.plan.device import SHORT_TOKENS

SNAPSHOT_INTERVAL = 8192
# Marks are never superseded. A client that changes every reply forks at every turn, and would fill all slots with them.
_MARKED_FORK_GAIN = 1.125  # how many times longer than the cached prefix a fork must be to count as a mark


class Piece(NamedTuple):
    sequence: Sequence
    start: int
    end: int


def short_pieces(candidates: list[Sequence], chunk: int, most: int) -> list[Piece]:
    """Whole remainders of up to `most` short prompts, which then share each upload."""
    room, pieces = min(chunk, SHORT_TOKENS), list[Piece]()
    for sequence in candidates:
        if sequence.remaining <= room and len(pieces) < most:
            pieces.append(Piece(sequence, sequence.computed, len(sequence.tokens)))
            room -= sequence.remaining
    return pieces


def long_pieces(candidates: list[Sequence], chunk: int) -> list[Piece]:
    """A chunk of the oldest long prompt, unless another can be finished with this one chunk."""
    long = [sequence for sequence in candidates if sequence.remaining > min(chunk, SHORT_TOKENS)]
    if not long:
        return []
    sequence = next((each for each in long if each.remaining <= chunk), long[0])
    return [Piece(sequence, sequence.computed, sequence.computed + min(sequence.remaining, chunk))]


def snapshot_points(piece: Piece) -> dict[int, SnapshotKind]:
    """Positions inside the piece at which a later prompt is likely to resume, the most useful first."""
    sequence, start, end = piece
    prompt_end = len(sequence.tokens) - 1
    fork_is_mark = sequence.fork >= _MARKED_FORK_GAIN * (sequence.cached_tokens or 0)
    wanted = [
        (prompt_end, SnapshotKind.PROMPT_END),
        *((mark, SnapshotKind.MARK) for mark in sorted(sequence.marks)),
        (sequence.fork, SnapshotKind.MARK if fork_is_mark else SnapshotKind.INTERVAL),
        # A request that is dropped keeps its finished chunks.
        (min(end, prompt_end), SnapshotKind.INTERVAL),
        *((position, SnapshotKind.INTERVAL) for position in range(0, end, SNAPSHOT_INTERVAL)),
    ]
    points: dict[int, SnapshotKind] = {}
    for length, kind in wanted:
        position = length // PAGE_TOKENS * PAGE_TOKENS
        if start < position <= end and (position not in points or kind == SnapshotKind.MARK):
            points[position] = kind
    return points
