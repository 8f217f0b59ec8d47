"""Causal grouped-query attention over a paged KV cache.

A row of a tile is a pair of a token and one of a group's query heads, so a KV head's rows are read once for all its
query heads, and once for a token and its drafts. Few tokens cannot occupy a card, so their keys are split.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention.kv_cache import random_pages, read_keys_and_values, unlike_scales
from gpu_attention.attention.kv_softmax import (
    LEAST_SPLIT,
    as_operand,
    attend_tile,
    attend_where,
    cache_factors,
    gate_arguments,
    join_splits,
    used_splits,
)
from gpu_attention.attention.softmax import NO_SCORE, close_split, split_scratch
from gpu_attention.card import HOPPER, await_inputs, block_for, capability, multiprocessors, starts_early
from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.kernels import ROUNDING, Arguments, Check, kernel
from gpu_attention.sizes import cdiv
from gpu_attention.tokens import FEW_TOKENS, PAGE_TOKENS, Tokens

WIDEST_HEAD = 256


class _Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


# By the width of a head, rounded up. In decode the tile is for a token with drafts, and one without has its own keys.
_DECODE_TILES = {64: _Tile(64, 64, 4, 3), 128: _Tile(64, 64, 4, 3), 256: _Tile(64, 16, 4, 3)}
_LONE_KEYS = {64: 128, 128: 64, 256: 32}
_PREFILL_TILES = {64: _Tile(128, 64, 4, 3), 128: _Tile(128, 64, 8, 3), 256: _Tile(64, 16, 4, 4)}
_HOPPER_PREFILL_TILES = {64: _Tile(128, 64, 4, 3), 128: _Tile(128, 128, 8, 3), 256: _Tile(128, 64, 8, 2)}
_FLOAT32_TILE = _Tile(16, 16, 4, 1)
_DECODE_PROGRAMS = 2  # for each multiprocessor
_LEAST_PREFILL_SPLIT = 2048  # keys. For fewer, joining would cost what splitting gains
_CHECKED_CONTEXT = 4500


def paged_attention_twin(
    queries: Tensor, pages: Tensor, scales: Tensor | None, scale: float, tokens: Tokens, gates: Tensor | None = None,
    skips_first: bool = False,
) -> Tensor:  # fmt: skip
    """[T, H, d], for the queries and the pages of `store_heads`. Each result is multiplied by the sigmoid of its gate.

    Unless the pages are FP8 they have the queries' type, or else those are float32 on a CPU. With `skips_first`
    no later token sees position 0, where a draft head that runs one position ahead has no row.
    """
    width = queries.shape[2]
    grouped = queries.unflatten(1, (pages.shape[2] // width // 2, -1))
    out = torch.empty_like(grouped, dtype=torch.float32)
    for run in tokens.runs:
        allowed = torch.arange(run.end, device=queries.device) <= tokens.positions[run.span, None]
        if skips_first:
            allowed[:, 0] = tokens.positions[run.span] == 0
        for group, (keys, values) in enumerate(read_keys_and_values(pages, scales, tokens, run, width)):
            out[run.span, group] = attend_where(grouped[run.span, group], keys, values, allowed, scale)
    out = out.flatten(1, 2)
    if gates is not None:
        out *= gates.float().sigmoid()
    return out.to(queries.dtype)


def _examples(
    random: RandomInputs, queries: Tensor, pages: Tensor, scales: Tensor | None, scale: float, tokens: Tokens,
    gates: Tensor | None, skips_first: bool,
) -> Iterator[Arguments]:  # fmt: skip
    """More keys than one tile for each split, and a scale at which the scores of random vectors differ."""
    width = queries.shape[2]
    context = _CHECKED_CONTEXT
    if len(tokens) <= FEW_TOKENS:
        context = max(context, (_decode_splits(queries, pages) + 2) * LEAST_SPLIT.value)
    batch = random.tokens_like(tokens, context)
    own_gates = None if gates is None else random.like(gates, len(batch))
    own_pages = random_pages(random, batch, pages)
    own_queries = random.like(queries, len(batch))
    yield own_queries, own_pages, unlike_scales(scales), width**-0.5, batch, own_gates, skips_first


@kernel(paged_attention_twin, Check(examples=_examples, tolerance=ROUNDING))
def paged_attention(
    queries: Tensor, pages: Tensor, scales: Tensor | None, scale: float, tokens: Tokens, gates: Tensor | None = None,
    skips_first: bool = False,
) -> Tensor:  # fmt: skip
    count, heads, width = queries.shape
    if width > WIDEST_HEAD:
        raise ValueError(f"paged attention takes heads of up to {WIDEST_HEAD} channels, not {width}")
    groups = pages.shape[2] // width // 2
    members = heads // groups
    block = block_for(width)
    tile = _choose_tile(queries, block)
    lone_rows = block_for(members)  # for one token
    cache = pages, *pages.stride()[:2], scales, tokens.page_table, tokens.page_table.stride(0), tokens.lanes
    options = {
        "PAGE_ROWS": PAGE_TOKENS, "GROUPS": groups, "MEMBERS": members, "WIDTH": width, "BLOCK": block,
        "KEYS": tile.keys, "num_warps": tile.warps, "num_stages": tile.stages, "launch_pdl": starts_early(),
        "SKIPS_FIRST": skips_first,
    }  # fmt: skip

    if count <= FEW_TOKENS:
        splits = _decode_splits(queries, pages)
        rows = lone_rows if count == 1 else max(tile.rows, lone_rows)
        lone_keys = tile.keys if tile is _FLOAT32_TILE else _LONE_KEYS[max(block, min(_LONE_KEYS))]
        means, log_sums = split_scratch(queries, heads, splits)
        _decode_kernel[(groups, splits)](
            queries, float(scale), means, log_sums, count, *cache, tokens.positions, tokens.ends,
            LONE_ROWS=lone_rows, LONE_KEYS=lone_keys, ROWS=rows, **options,
        )  # fmt: skip
        return join_splits(means, log_sums, gates, tokens.ends)

    rows = max(tile.rows, lone_rows)
    tiles = cdiv(count, rows // members)
    splits = max(min(multiprocessors(queries.device) // (groups * tiles), tokens.longest // _LEAST_PREFILL_SPLIT), 1)
    means, log_sums = split_scratch(queries, heads, splits)
    _prefill_kernel[(tiles, splits, groups)](
        queries, float(scale), *gate_arguments(gates), means, log_sums, count, *cache, tokens.positions, ROWS=rows,
        **options,
    )  # fmt: skip
    return means.squeeze(2) if splits == 1 else join_splits(means, log_sums, gates, tokens.ends)


def _choose_tile(queries: Tensor, block: int) -> _Tile:
    if queries.dtype == torch.float32:
        return _FLOAT32_TILE
    if len(queries) <= FEW_TOKENS:
        tiles = _DECODE_TILES
    elif capability() == HOPPER:
        tiles = _HOPPER_PREFILL_TILES
    else:
        tiles = _PREFILL_TILES
    return tiles[max(block, min(tiles))]


def _decode_splits(queries: Tensor, pages: Tensor) -> int:
    groups = pages.shape[2] // queries.shape[2] // 2
    return max(_DECODE_PROGRAMS * multiprocessors(queries.device) // groups, 1)


@triton.jit
def _attend_tokens(
    queries: tl.tensor, scale: float, gates: tl.tensor, gate_stride: int, gate_head_stride: int, means: tl.tensor,
    log_sums: tl.tensor, pages: tl.tensor, page_stride: int, row_stride: int, scales: tl.tensor, table: tl.tensor,
    leader: tl.tensor, tokens: tl.tensor, position: tl.tensor, group: tl.tensor, split: tl.tensor, used: tl.tensor,
    PAGE_ROWS: tl.constexpr, GROUPS: tl.constexpr, MEMBERS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    KEYS: tl.constexpr, ROWS: tl.constexpr, SKIPS_FIRST: tl.constexpr, SPARE_MASKS: tl.constexpr,
) -> None:  # fmt: skip
    """A group's heads for `tokens` of one run, over every `used`th tile of keys from the `split`th on.

    The first is token `leader` of the batch, at `position`. With SPARE_MASKS, the tiles that all of them see get a loop
    of their own. Each page's number is asked for a tile ahead, since Triton would halve its prefetching to wait for it.
    """
    steps = tl.arange(0, ROWS) // MEMBERS
    heads = group * MEMBERS + tl.arange(0, ROWS) % MEMBERS
    rows = (leader + steps).to(tl.int64) * (GROUPS * MEMBERS) + heads
    columns = tl.arange(0, BLOCK)[None, :]
    present = (steps < tokens)[:, None] & (columns < WIDTH)
    query = as_operand(tl.load(queries + rows[:, None] * WIDTH + columns, present, 0.0), pages)
    score_factor, value_factor = cache_factors(scale, scales)
    places = tl.arange(0, KEYS)
    offsets = places[:, None] * row_stride + columns
    pages += group * WIDTH
    start = split * KEYS
    end = position + tokens
    stride = used * KEYS

    max_score = tl.full((ROWS,), NO_SCORE, tl.float32)
    exp_sum = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    page = tl.load(table + start // PAGE_ROWS, start < end, 0)
    if SPARE_MASKS:
        seen_by_all = tl.maximum(position // KEYS * KEYS, start)
        for first in range(start, seen_by_all, stride):
            sources = pages + page.to(tl.int64) * page_stride + first % PAGE_ROWS * row_stride + offsets
            page = tl.load(table + (first + stride) // PAGE_ROWS, first + stride < end, 0)
            total, max_score, exp_sum = attend_tile(
                query, score_factor, sources, columns < WIDTH, None, total, max_score, exp_sum, GROUPS * WIDTH
            )
        start += tl.cdiv(seen_by_all - start, stride) * stride
    for first in range(start, end, stride):
        sources = pages + page.to(tl.int64) * page_stride + first % PAGE_ROWS * row_stride + offsets
        page = tl.load(table + (first + stride) // PAGE_ROWS, first + stride < end, 0)
        stored = (first + places < end)[:, None] & (columns < WIDTH)
        allowed = places[None, :] <= (position - first + steps)[:, None]
        if SKIPS_FIRST:
            allowed &= (first + places > 0)[None, :] | (position + steps == 0)[:, None]
        total, max_score, exp_sum = attend_tile(
            query, score_factor, sources, stored, allowed, total, max_score, exp_sum, GROUPS * WIDTH
        )

    factor, log_sum = close_split(max_score, exp_sum)
    mean = total * (factor * value_factor)
    splits = tl.num_programs(1)
    if gates is not None and splits == 1:  # or else joining applies them
        own_gates = gates + ((leader + steps).to(tl.int64) * gate_stride + heads * gate_head_stride)[:, None] + columns
        mean *= tl.sigmoid(tl.load(own_gates, present, 0.0).to(tl.float32))
    rows = rows * splits + split
    tl.store(means + rows[:, None] * WIDTH + columns, mean, present)
    tl.store(log_sums + rows, log_sum, steps < tokens)


@triton.jit(
    do_not_specialize=["count", "table_stride"],
    do_not_specialize_on_alignment=["page_table", "lanes", "positions", "ends"],
)
def _decode_kernel(
    queries: tl.tensor, scale: float, means: tl.tensor, log_sums: tl.tensor, count: int, pages: tl.tensor,
    page_stride: int, row_stride: int, scales: tl.tensor, page_table: tl.tensor, table_stride: int, lanes: tl.tensor,
    positions: tl.tensor, ends: tl.tensor, PAGE_ROWS: tl.constexpr, GROUPS: tl.constexpr, MEMBERS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, LONE_KEYS: tl.constexpr,
    LONE_ROWS: tl.constexpr, SKIPS_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    """A group's programs go through the runs together, so they share the work evenly whatever the lengths are."""
    await_inputs()
    group = tl.program_id(0)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    leader = 0
    while leader < count:
        position = tl.load(positions + leader)
        end = tl.load(ends + leader)
        table = page_table + tl.load(lanes + leader).to(tl.int64) * table_stride
        tokens = tl.minimum(tl.minimum(end - position, count - leader), ROWS // MEMBERS)
        used = used_splits(end, splits)
        if split < used:
            if ROWS == LONE_ROWS or tokens <= LONE_ROWS // MEMBERS:
                _attend_tokens(
                    queries, scale, None, 0, 0, means, log_sums, pages, page_stride, row_stride, scales, table, leader,
                    tokens, position, group, split, used, PAGE_ROWS, GROUPS, MEMBERS, WIDTH, BLOCK, LONE_KEYS,
                    LONE_ROWS, SKIPS_FIRST, SPARE_MASKS=False,
                )  # fmt: skip
            else:
                _attend_tokens(
                    queries, scale, None, 0, 0, means, log_sums, pages, page_stride, row_stride, scales, table, leader,
                    tokens, position, group, split, used, PAGE_ROWS, GROUPS, MEMBERS, WIDTH, BLOCK, KEYS, ROWS,
                    SKIPS_FIRST, SPARE_MASKS=False,
                )  # fmt: skip
        split = (split + splits - used) % splits  # the next run begins with the programs that this one left idle
        leader += tokens


@triton.jit(
    do_not_specialize=["count", "table_stride"], do_not_specialize_on_alignment=["page_table", "lanes", "positions"]
)
def _prefill_kernel(
    queries: tl.tensor, scale: float, gates: tl.tensor, gate_stride: int, gate_head_stride: int, means: tl.tensor,
    log_sums: tl.tensor, count: int, pages: tl.tensor, page_stride: int, row_stride: int, scales: tl.tensor,
    page_table: tl.tensor, table_stride: int, lanes: tl.tensor, positions: tl.tensor, PAGE_ROWS: tl.constexpr,
    GROUPS: tl.constexpr, MEMBERS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr,
    ROWS: tl.constexpr, SKIPS_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    """One group goes after another, so that its rows stay in the L2 cache. The tokens that see most go first."""
    await_inputs()
    leader = (tl.num_programs(0) - 1 - tl.program_id(0)) * (ROWS // MEMBERS)
    tokens = tl.minimum(count - leader, ROWS // MEMBERS)
    table = page_table + tl.load(lanes + leader).to(tl.int64) * table_stride
    _attend_tokens(
        queries, scale, gates, gate_stride, gate_head_stride, means, log_sums, pages, page_stride, row_stride, scales,
        table, leader, tokens, tl.load(positions + leader), tl.program_id(2), tl.program_id(1), tl.num_programs(1),
        PAGE_ROWS, GROUPS, MEMBERS, WIDTH, BLOCK, KEYS, ROWS, SKIPS_FIRST, SPARE_MASKS=not SKIPS_FIRST,
    )  # fmt: skip
