"""The indexer of block-sparse attention, which chooses blocks of tokens for each KV head of each query."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention.cache_rows import paged_rows
from gpu_attention.card import LEAST_SIDE, await_inputs, block_for, multiprocessors, starts_early
from gpu_attention.checks.inputs import RandomInputs, page_count
from gpu_attention.kernels import Arguments, Check, kernel
from gpu_attention.sizes import cdiv, next_power_of_2
from gpu_attention.tokens import FEW_TOKENS, PAGE_TOKENS, Run, Tokens


class Selection(NamedTuple):
    """A query takes its `local` latest blocks, its own among them, and the best of the others: `top_k` in all."""

    block_tokens: int  # a power of two, up to a page
    top_k: int
    local: int  # at least 1, so that only whole blocks are scored


class _Tile(NamedTuple):
    rows: int  # pairs of a token and a head
    warps: int
    stages: int


_DECODE_TILE = _Tile(32, 4, 3)
_PREFILL_TILE = _Tile(128, 4, 3)
_FLOAT32_TILE = _Tile(16, 4, 1)
_PROGRAMS = 2  # for each multiprocessor
_SEGMENT = 512  # scores that are searched at a time
_MOST_SCORES = 1 << 23  # that are kept at a time. A long context takes its tokens in several passes
_TWIN_KEYS = 8192  # that it scores at a time
_LOWEST = tl.constexpr(-(2**63))
_HIGHEST = tl.constexpr(2**63 - 1)
_LAST_BLOCK = tl.constexpr(2**31 - 1)


def select_blocks_twin(queries: Tensor, keys: Tensor, selection: Selection, tokens: Tokens) -> Tensor:
    """The blocks that each head of each token takes, as int32 [T, G, top_k] in rising order, and then -1.

    queries is [T, G, d], and keys [pages, PAGE_TOKENS, d]. A block's score is the largest product of the query with one
    of its keys. Of equal scores the earlier block wins.
    """
    chosen = torch.empty((*queries.shape[:2], selection.top_k), dtype=torch.int32, device=queries.device)
    for run in tokens.runs:
        scores = _scores_twin(queries[run.span], keys, selection, tokens, run)
        chosen[run.span] = choose_by_scores(scores, selection, tokens.positions[run.span])
    return chosen


def choose_by_scores(scores: Tensor, selection: Selection, positions: Tensor) -> Tensor:
    """The twin's choice, from scores [T, G, at least top_k blocks]."""
    own = (positions // selection.block_tokens)[:, None, None]
    blocks = torch.arange(scores.shape[2], device=scores.device)
    scores = scores.masked_fill(blocks > own - selection.local, torch.inf).masked_fill(blocks > own, -torch.inf)
    best = scores.argsort(dim=2, descending=True, stable=True)[:, :, : selection.top_k].sort().values
    return torch.where(best <= own, best, -1).int()


def _scores_twin(queries: Tensor, keys: Tensor, selection: Selection, tokens: Tokens, run: Run) -> Tensor:
    """[T, G, blocks] for the blocks before the run's last, and then zeros: for that one, and up to `top_k`."""
    whole = (run.end - 1) // selection.block_tokens
    scores = queries.new_zeros((*queries.shape[:2], max(whole + 1, selection.top_k)), dtype=torch.float32)
    rows = paged_rows(keys, tokens.page_table, run, whole * selection.block_tokens)
    for first in range(0, len(rows), _TWIN_KEYS):
        products = queries.float() @ rows[first : first + _TWIN_KEYS].float().T
        maxima = products.unflatten(2, (-1, selection.block_tokens)).amax(3)
        scores.narrow(2, first // selection.block_tokens, maxima.shape[2]).copy_(maxima)
    return scores


def _examples(
    random: RandomInputs, queries: Tensor, keys: Tensor, selection: Selection, tokens: Tokens
) -> Iterator[Arguments]:
    """A wrong scorer shows only where few of many blocks are chosen. Small integers make each score exact."""
    for blocks in selection.top_k + 1, selection.top_k + _SEGMENT + 50:
        batch = random.tokens_like(tokens, blocks * selection.block_tokens + 3)
        own_queries = random.integers(-8, 9, len(batch), *queries.shape[1:], dtype=queries.dtype)
        own_keys = random.integers(-8, 9, page_count(batch), *keys.shape[1:], dtype=keys.dtype)
        yield own_queries, own_keys, selection, batch


@kernel(select_blocks_twin, Check(examples=_examples, only_examples=True, tolerance=0))
def select_blocks(queries: Tensor, keys: Tensor, selection: Selection, tokens: Tokens) -> Tensor:
    count, heads, width = queries.shape
    tile = _DECODE_TILE if count <= FEW_TOKENS else _PREFILL_TILE
    if queries.dtype == torch.float32:
        tile = _FLOAT32_TILE
    rows = max(tile.rows, next_power_of_2(heads))
    tile_tokens = FEW_TOKENS if count <= FEW_TOKENS else rows // heads
    blocks = cdiv(tokens.longest, selection.block_tokens)
    at_once = min(max(_MOST_SCORES // (heads * blocks * tile_tokens), 1) * tile_tokens, count)
    scores = queries.new_empty((at_once, heads, blocks), dtype=torch.float32)
    chosen = queries.new_empty((count, heads, selection.top_k), dtype=torch.int32)
    for first in range(0, count, at_once):
        last = min(first + at_once, count)
        tiles = cdiv(last - first, tile_tokens)
        splits = min(max(_PROGRAMS * multiprocessors(queries.device) // tiles, 1), blocks)
        _score_kernel[(tiles, splits)](
            queries, keys, *keys.stride()[:2], tokens.page_table, tokens.page_table.stride(0), tokens.lanes,
            tokens.positions, tokens.ends, scores, blocks, first, last, *selection, PAGE_ROWS=PAGE_TOKENS, HEADS=heads,
            WIDTH=width, BLOCK=block_for(width), KEYS=max(selection.block_tokens, LEAST_SIDE),
            TOKENS=tile_tokens, ROWS=rows, num_warps=tile.warps, num_stages=tile.stages, launch_pdl=starts_early(),
        )  # fmt: skip
        _choose_kernel[(last - first, heads)](
            scores, blocks, first, tokens.positions, chosen, *selection, next_power_of_2(selection.top_k),
            _SEGMENT, num_warps=1, launch_pdl=starts_early(),
        )  # fmt: skip
    return chosen


@triton.jit(
    do_not_specialize=["table_stride", "blocks", "first", "last"],
    do_not_specialize_on_alignment=["page_table", "lanes", "positions", "ends"],
)
def _score_kernel(
    queries: tl.tensor, keys: tl.tensor, page_stride: int, row_stride: int, page_table: tl.tensor, table_stride: int,
    lanes: tl.tensor, positions: tl.tensor, ends: tl.tensor, scores: tl.tensor, blocks: int, first: int, last: int,
    BLOCK_TOKENS: tl.constexpr, TOP_K: tl.constexpr, LOCAL: tl.constexpr, PAGE_ROWS: tl.constexpr, HEADS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Every `splits`th block, for TOKENS of the tokens from `first` to `last`. Those of one run share each read."""
    await_inputs()
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    leader = first + tl.program_id(0) * TOKENS
    stop = tl.minimum(leader + TOKENS, last)
    rows = tl.arange(0, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    offsets = tl.arange(0, KEYS)[:, None] % BLOCK_TOKENS * row_stride + columns  # a short block repeats its keys
    while leader < stop:
        position = tl.load(positions + leader)
        tokens = tl.minimum(tl.minimum(tl.load(ends + leader) - position, stop - leader), ROWS // HEADS)
        table = page_table + tl.load(lanes + leader).to(tl.int64) * table_stride
        visible = (position + tokens - 1) // BLOCK_TOKENS + 1
        candidates = tl.where(visible > TOP_K, visible - LOCAL, 0)
        present = rows < tokens * HEADS
        sources = queries + (leader * HEADS + rows).to(tl.int64)[:, None] * WIDTH + columns
        query = tl.load(sources, present[:, None] & (columns < WIDTH), 0.0)
        targets = scores + ((leader - first) * HEADS + rows) * blocks
        page = tl.load(table + split * BLOCK_TOKENS // PAGE_ROWS, split < candidates, 0)  # asked for a block ahead
        for block in range(split, candidates, splits):
            start = keys + page.to(tl.int64) * page_stride + block * BLOCK_TOKENS % PAGE_ROWS * row_stride
            page = tl.load(table + (block + splits) * BLOCK_TOKENS // PAGE_ROWS, block + splits < candidates, 0)
            products = tl.dot(query, tl.trans(tl.load(start + offsets, columns < WIDTH, 0.0)), input_precision="ieee")
            tl.store(targets + block, tl.max(products, 1), present)
        leader += tokens


@triton.jit(do_not_specialize=["blocks", "first"], do_not_specialize_on_alignment=["positions"])
def _choose_kernel(
    scores: tl.tensor, blocks: int, first: int, positions: tl.tensor, chosen: tl.tensor, BLOCK_TOKENS: tl.constexpr,
    TOP_K: tl.constexpr, LOCAL: tl.constexpr, SLOTS: tl.constexpr, SEGMENT: tl.constexpr,
) -> None:  # fmt: skip
    """A segment's best replace the worst that are kept, for as long as they are better.

    A rank is one integer, of the score's bits above the block's number. So no two are equal, not even NaN's.
    """
    await_inputs()
    row = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    scores += row * blocks
    chosen += (first * tl.num_programs(1) + row).to(tl.int64) * TOP_K
    visible = tl.load(positions + first + tl.program_id(0)) // BLOCK_TOKENS + 1
    slots = tl.arange(0, SLOTS)
    if visible <= TOP_K:
        tl.store(chosen + slots, tl.where(slots < visible, slots, -1), slots < TOP_K)
    else:
        is_free = slots < TOP_K - LOCAL
        kept = tl.where(is_free, slots.to(tl.int64) + _LOWEST, _HIGHEST)
        for start in range(0, visible - LOCAL, SEGMENT):
            numbers = start + tl.arange(0, SEGMENT)
            bits = tl.load(scores + numbers, numbers < visible - LOCAL, 0.0).to(tl.int32, bitcast=True)
            ordinals = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
            ranks = tl.where(
                numbers < visible - LOCAL, (ordinals.to(tl.int64) << 32) + (_LAST_BLOCK - numbers), _LOWEST
            )
            best = tl.max(ranks)
            worst = tl.min(kept)
            while best > worst:
                kept = tl.where(kept == worst, best, kept)
                ranks = tl.where(ranks == best, _LOWEST, ranks)
                best = tl.max(ranks)
                worst = tl.min(kept)
        taken = tl.where(is_free, _LAST_BLOCK - kept.to(tl.int32), visible - TOP_K + slots)
        places = tl.sum((taken[None, :] < taken[:, None]).to(tl.int32), 1)
        tl.store(chosen + places, taken, slots < TOP_K)
