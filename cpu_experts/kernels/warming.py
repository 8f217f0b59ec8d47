"""Between two batches: reading the experts that the next one may name into the caches of the threads.

A core's cache is its own, so each thread reads a fixed share of the rows, and computes it if the guess is right.
Only gate and up are read. The pause is about long enough for two of those, and down would be evicted before its turn.
"""

import numpy as np

from cpu_experts.compiling.intrinsics import load, prefetch
from cpu_experts.compiling.native import inner
from cpu_experts.compiling.simd import CACHE_LINE
from cpu_experts.formats.format import SUB_BLOCK
from cpu_experts.kernels.job import MOST_GUESSES, PIECES_READ, PoolJob

_PIECES = 32  # of a block. Each takes under a microsecond, by which it can delay real work
_STREAMS = 4  # memory is read faster in several places at once


@inner
def share_of(job: PoolJob, thread: int) -> tuple[int, int]:
    """The thread's range of a guessed expert's blocks of 32 rows."""
    blocks = job.sizes[0].width // SUB_BLOCK
    threads = job.sizes[0].threads
    return blocks * thread // threads, blocks * (thread + 1) // threads


@inner
def warm(job: PoolJob, thread: int, guesses: np.ndarray) -> bool:
    """Read one more piece of the thread's share, or give False if none is left. New guesses start it again.

    `guesses` may change at any time. Whatever is not an expert's number is skipped.
    """
    own = job.warming[thread]
    for rank in range(MOST_GUESSES):
        guess = load(guesses, rank)
        if guess != own[rank]:
            own[rank] = guess
            own[PIECES_READ] = 0
    start, end = share_of(job, thread)
    pieces = (end - start) * _PIECES  # of one guess
    if own[PIECES_READ] >= MOST_GUESSES * pieces:
        return False
    rank, piece = divmod(own[PIECES_READ], pieces)
    own[PIECES_READ] += 1
    for size_class in range(len(job.classes)):
        if job.classes[size_class].first <= own[rank] < job.classes[size_class].end:
            _read_piece(job, size_class, own[rank], start + piece // _PIECES, piece % _PIECES)
    return True


@inner
def _read_piece(job: PoolJob, size_class: int, expert: int, block: int, piece: int) -> None:
    experts = job.classes[size_class]
    own_slice = experts["base"] + (expert - experts.first) * experts.pitch
    for plane in job.planes[size_class]:
        first = own_slice + plane.start + block * SUB_BLOCK * plane.pitch
        stream_bytes = SUB_BLOCK * plane.pitch // _STREAMS
        lines = -(-stream_bytes // CACHE_LINE)
        for line in range(lines * piece // _PIECES, lines * (piece + 1) // _PIECES):
            for stream in range(_STREAMS):
                prefetch(first + stream * stream_bytes + line * CACHE_LINE)
