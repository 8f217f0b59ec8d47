"""An exact top-k over any number of scores, a segment at a time.

Each segment of a token's scores gives a shortlist, and shortlists are merged into the first. A shortlist keeps its
entries in rising order and ends in -1 if it is not full. Scores travel as ranks: integers of the same order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

SEGMENT = 8192
_DECODE_WARPS, _PREFILL_WARPS = 16, 8
_NO_RANK = tl.constexpr(-(2**31))


class Shortlists(NamedTuple):
    entries: Tensor  # int32 [lists, T, count]
    ranks: Tensor

    @classmethod
    def empty(cls, lists: int, tokens: int, count: int, device: torch.device) -> "Shortlists":
        if count > SEGMENT // 2:
            raise ValueError(f"the indexer chooses up to {SEGMENT // 2} entries, not {count}")
        return cls(*(torch.empty((lists, tokens, count), dtype=torch.int32, device=device) for _ in cls._fields))


def keep_best(best: Shortlists, ranks: Tensor, first: int, positions: Tensor, ratio: int, decoding: bool) -> None:
    """Bring the first shortlist up to date with ranks [T, whole segments], which are those of entries `first` onward.

    It takes one list for each segment, and one more unless `first` is 0. Only visible entries' ranks are read, and
    none of a token that has room for them all.
    """
    (tokens, span), count = ranks.shape, best.entries.shape[2]
    warps = _DECODE_WARPS if decoding else _PREFILL_WARPS
    _shortlist_kernel[(tokens, span // SEGMENT)](
        ranks, first, positions, *best, ratio, count, SEGMENT, triton.next_power_of_2(count), num_warps=warps
    )
    block = SEGMENT if decoding else 2 * triton.next_power_of_2(count)
    _merge_kernel[(tokens,)](
        first, span, positions, *best, ratio, count, SEGMENT, block, num_warps=warps if decoding else 2
    )


@triton.jit
def rank_of(scores: tl.tensor) -> tl.tensor:
    """Both zeros get the same rank, and nothing gets _NO_RANK, not even NaN."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit(do_not_specialize=["first"], do_not_specialize_on_alignment=["positions"])
def _shortlist_kernel(
    ranks: tl.tensor, first: int, positions: tl.tensor, best_entries: tl.tensor, best_ranks: tl.tensor,
    RATIO: tl.constexpr, COUNT: tl.constexpr, SEGMENT: tl.constexpr, COUNT_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, segment = tl.program_id(0).to(tl.int64), tl.program_id(1)
    visible, base = (tl.load(positions + token) + 1) // RATIO, first + segment * SEGMENT
    shortlist = ((segment + tl.minimum(first, 1)) * tl.num_programs(0) + token) * COUNT
    ranks += (token * tl.num_programs(1) + segment) * SEGMENT
    if visible - base > COUNT:
        places = tl.arange(0, SEGMENT)
        candidates = tl.where(base + places < visible, tl.load(ranks + places), _NO_RANK)
        kept, slots = _choose(candidates, COUNT)
        tl.store(best_entries + shortlist + slots, base + places, kept)
        tl.store(best_ranks + shortlist + slots, candidates, kept)
    elif (visible > base) | (base == 0):
        spots = tl.arange(0, COUNT_BLOCK)
        seen = base + spots < visible
        tl.store(best_entries + shortlist + spots, tl.where(seen, base + spots, -1), spots < COUNT)
        tl.store(
            best_ranks + shortlist + spots,
            tl.load(ranks + spots, seen & (base + spots >= SEGMENT), _NO_RANK),
            spots < COUNT,
        )


@triton.jit(do_not_specialize=["first", "span"], do_not_specialize_on_alignment=["positions"])
def _merge_kernel(
    first: int, span: int, positions: tl.tensor, best_entries: tl.tensor, best_ranks: tl.tensor, RATIO: tl.constexpr,
    COUNT: tl.constexpr, SEGMENT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the last lists, as many as fit in BLOCK, into the first of them, until one is left."""
    token, list_stride = tl.program_id(0), tl.num_programs(0) * COUNT
    scored = tl.minimum((tl.load(positions + token) + 1) // RATIO - first, span)
    lists = tl.minimum(first, 1) + tl.cdiv(tl.maximum(scored, 0), SEGMENT)
    places = tl.arange(0, BLOCK)
    while lists > 1:
        target = tl.maximum(lists - BLOCK // COUNT, 0)
        shortlist = target * list_stride + token * COUNT
        sources, listed = shortlist + places // COUNT * list_stride + places % COUNT, places // COUNT < lists - target
        candidates, entries = tl.load(best_ranks + sources, listed, _NO_RANK), tl.load(best_entries + sources, listed)
        kept, slots = _choose(candidates, COUNT)
        tl.debug_barrier()
        tl.store(best_entries + shortlist + slots, entries, kept)
        tl.store(best_ranks + shortlist + slots, candidates, kept)
        tl.debug_barrier()
        lists = target + 1


@triton.jit
def _choose(ranks: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Which ranks are the COUNT highest, with ties going to the earlier, and their places among those."""
    # The threshold is found bit by bit, from the sign down, and is good enough once it lets exactly COUNT pass.
    threshold, passing, bit = tl.full((), _NO_RANK, tl.int32), ranks.shape[0], tl.full((), 31, tl.int32)
    while (passing != COUNT) & (bit >= 0):
        trial = threshold ^ (1 << bit)
        count = tl.sum((ranks >= trial).to(tl.int32))
        threshold, passing = tl.where(count >= COUNT, trial, threshold), tl.where(count >= COUNT, count, passing)
        bit -= 1
    # One running sum counts the ranks above the threshold in its low half, and those at it in its high half.
    marks = tl.where(ranks > threshold, 1, tl.where(ranks == threshold, 1 << 16, 0))
    running, room = tl.cumsum(marks), COUNT - (tl.sum(marks) & 0xFFFF)
    ties = running >> 16
    kept = (marks == 1) | ((marks > 1) & (ties <= room))
    # Narrowed, because Triton then passes these between threads, and not the pointers that are made from them.
    slots = tl.where(kept, (running & 0xFFFF) + tl.minimum(ties, room) - 1, -1).to(tl.int16).to(tl.int32)
    return slots >= 0, slots
