"""An exact top-k over any number of scores, a segment at a time.

Each segment of a token's scores gives a shortlist, and shortlists are merged into the first. A shortlist keeps its
entries in rising order and ends in -1 if it is not full. No score may be NaN.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.card import await_inputs, starts_early
from gpu_attention.sizes import cdiv, next_power_of_2

SEGMENT = 8192
_WARPS = 8
_NO_SCORE = tl.constexpr(-float("inf"))
_OCTAVE = tl.constexpr(2**23)  # in ordinals
_GUESSES = tl.constexpr(12)


class Shortlists(NamedTuple):
    entries: Tensor  # int32 [lists, T, top_k]
    scores: Tensor  # float32

    @classmethod
    def empty(cls, lists: int, tokens: int, top_k: int, device: torch.device) -> "Shortlists":
        if top_k > SEGMENT // 2:
            raise ValueError(f"the indexer chooses up to {SEGMENT // 2} entries, not {top_k}")
        scores = torch.empty((lists, tokens, top_k), dtype=torch.float32, device=device)
        return cls(torch.empty_like(scores, dtype=torch.int32), scores)


def top_entries_twin(scores: Tensor, visible: Tensor, top_k: int) -> Tensor:
    """The shortlists, int32 [T, top_k], of scores [T, entries] of which each token sees its first `visible` [T]."""
    visible = visible[:, None]
    scores = scores.masked_fill(torch.arange(scores.shape[1], device=scores.device) >= visible, -torch.inf)
    best = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k].sort().values
    return torch.nn.functional.pad(torch.where(best < visible, best, -1), (0, top_k - best.shape[1]), value=-1).int()


def keep_best(best: Shortlists, scores: Tensor, first: int, positions: Tensor, ratio: int, decoding: bool) -> None:
    """Bring the first shortlist up to date with scores [T, whole segments], which are those of entries `first` onward.

    It takes one list for each segment, and one more unless `first` is 0. Only visible entries' scores are read, and
    none of a token that has room for them all.
    """
    tokens, span = scores.shape
    top_k = best.entries.shape[2]
    _shortlist_kernel[(tokens, span // SEGMENT)](
        scores, first, positions, *best, ratio, top_k, SEGMENT, next_power_of_2(top_k), num_warps=_WARPS,
        launch_pdl=starts_early(),
    )  # fmt: skip
    block = SEGMENT if decoding else max(2 * next_power_of_2(top_k), 8)
    warps = cdiv(block * _WARPS, SEGMENT)
    _merge_kernel[(tokens,)](
        first, span, positions, *best, ratio, top_k, SEGMENT, block, num_warps=warps, launch_pdl=starts_early(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["first"], do_not_specialize_on_alignment=["positions"])
def _shortlist_kernel(
    scores: tl.tensor, first: int, positions: tl.tensor, best_entries: tl.tensor, best_scores: tl.tensor,
    RATIO: tl.constexpr, TOP_K: tl.constexpr, SEGMENT: tl.constexpr, TOP_K_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    segment = tl.program_id(1)
    visible = (tl.load(positions + token) + 1) // RATIO
    base = first + segment * SEGMENT
    shortlist = ((segment + tl.minimum(first, 1)) * tl.num_programs(0) + token) * TOP_K
    scores += (token * tl.num_programs(1) + segment) * SEGMENT
    if visible - base > TOP_K:
        places = tl.arange(0, SEGMENT)
        candidates = tl.where(base + places < visible, tl.load(scores + places), _NO_SCORE)
        kept, slots = _choose(candidates, TOP_K)
        tl.store(best_entries + shortlist + slots, base + places, kept)
        if visible > SEGMENT:
            tl.store(best_scores + shortlist + slots, candidates, kept)
    elif (visible > base) | (base == 0):
        spots = tl.arange(0, TOP_K_BLOCK)
        seen = base + spots < visible
        tl.store(best_entries + shortlist + spots, tl.where(seen, base + spots, -1), spots < TOP_K)
        tl.store(
            best_scores + shortlist + spots,
            tl.load(scores + spots, seen & (base + spots >= SEGMENT), _NO_SCORE),
            spots < TOP_K,
        )


@triton.jit(do_not_specialize=["first", "span"], do_not_specialize_on_alignment=["positions"])
def _merge_kernel(
    first: int, span: int, positions: tl.tensor, best_entries: tl.tensor, best_scores: tl.tensor, RATIO: tl.constexpr,
    TOP_K: tl.constexpr, SEGMENT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the last lists, as many as fit in BLOCK, into the first of them, until one is left."""
    await_inputs()
    token = tl.program_id(0)
    list_stride = tl.num_programs(0) * TOP_K
    scored = tl.minimum((tl.load(positions + token) + 1) // RATIO - first, span)
    lists = tl.minimum(first, 1) + tl.cdiv(tl.maximum(scored, 0), SEGMENT)
    places = tl.arange(0, BLOCK)
    while lists > 1:
        target = tl.maximum(lists - BLOCK // TOP_K, 0)
        shortlist = target * list_stride + token * TOP_K
        sources = shortlist + places // TOP_K * list_stride + places % TOP_K
        listed = places // TOP_K < lists - target
        candidates = tl.load(best_scores + sources, listed, _NO_SCORE)
        entries = tl.load(best_entries + sources, listed)
        kept, slots = _choose(candidates, TOP_K)
        tl.debug_barrier()
        tl.store(best_entries + shortlist + slots, entries, kept)
        tl.store(best_scores + shortlist + slots, candidates, kept)
        tl.debug_barrier()
        lists = target + 1


@triton.jit
def _choose(scores: tl.tensor, TOP_K: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Which scores are the TOP_K highest, with ties going to the earlier, and their places among those."""
    threshold = _threshold(scores, TOP_K)
    # One running sum counts the scores above the threshold in its low half, and those at it in its high half.
    marks = tl.where(scores > threshold, 1, tl.where(scores == threshold, 1 << 16, 0))
    running = tl.cumsum(marks)
    room = TOP_K - (tl.sum(marks) & 0xFFFF)
    ties = running >> 16
    kept = (marks == 1) | ((marks > 1) & (ties <= room))
    # Narrowed, because Triton then passes these between threads, and not the pointers that are made from them.
    slots = tl.where(kept, (running & 0xFFFF) + tl.minimum(ties, room) - 1, -1).to(tl.int16).to(tl.int32)
    return slots >= 0, slots


@triton.jit
def _threshold(scores: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    """A value that at least TOP_K scores reach, and at most TOP_K exceed.

    The search keeps two ordinals: enough scores reach the low one, and too few the high one. It steps down from
    the top until it has passed the threshold, guesses from the counts, and halves if guessing does not settle it.
    """
    low = _ordinal(tl.full((), _NO_SCORE, tl.float32).to(tl.int32, bitcast=True))
    high = _ordinal(tl.max(scores).to(tl.int32, bitcast=True)) + 1
    at_low = scores.shape[0]
    at_high = 0
    rounds = 0
    while (at_low != TOP_K) & (low + 1 < high):
        # The distance between two ordinals may pass 2^31, but half of it cannot.
        half = tl.maximum((high >> 1) - (low >> 1), 1)
        if rounds >= _GUESSES:
            step = half
        elif at_low == scores.shape[0]:
            step = tl.minimum(half, (1 << tl.minimum(rounds, 7)) * _OCTAVE)
        else:
            share = (TOP_K - at_high) / (at_low - at_high)
            step = tl.minimum(2 * share * half, 2.0**30).to(tl.int32)
        trial = tl.maximum(high - tl.maximum(step, 1), low + 1)
        reached = tl.where(scores >= _ordinal(trial).to(tl.float32, bitcast=True), 1.0, 0.0)
        # Floats are quicker to count within a thread, and integers across threads.
        count = tl.sum(tl.sum(tl.reshape(reached, (8, scores.shape[0] // 8)), 0).to(tl.int32))
        if count >= TOP_K:
            low, at_low = trial, count
        else:
            high, at_high = trial, count
        rounds += 1
    return _ordinal(low).to(tl.float32, bitcast=True)


@triton.jit
def _ordinal(bits: tl.tensor) -> tl.tensor:
    """A float's bits to an integer that counts floats from zero, and back."""
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
