"""Causal grouped-query attention over a paged KV cache."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention.cache_rows import paged_rows
from gpu_attention.attention.rotary import rotate_pairs, rotated_pairs
from gpu_attention.attention.row_codec import page_rows
from gpu_attention.attention.softmax import (
    LOG2_E,
    MOST_SPLITS,
    NO_SCORE,
    close_split,
    join_splits,
    softmax_step,
    split_scratch,
)
from gpu_attention.card import await_inputs, starts_early
from gpu_attention.checks.inputs import RandomInputs, page_count
from gpu_attention.kernels import Arguments, Check, kernel
from gpu_attention.tokens import FEW_TOKENS, PAGE_TOKENS, Tokens


class _Tile(NamedTuple):
    rows: int  # of queries: pairs of a token and one of a group's heads
    keys: int
    warps: int
    stages: int


_DECODE_TILE = _Tile(16, 128, 4, 3)
_PREFILL_TILE = _Tile(128, 64, 4, 2)
_FLOAT32_TILE = _Tile(16, 16, 4, 1)
_DECODE_PROGRAMS = 512  # keys are split until there are about this many
_STORED_HEADS = 8  # by each program
_WIDEST = 128
_TILE_VALUES = 8192  # of keys at most, for shared memory
_CHECKED_CONTEXT = 4500  # more than a tile for each split


def paged_attention_twin(heads: Tensor, pages: Tensor, scale: float, frequencies: Tensor, tokens: Tokens) -> Tensor:
    """Store these tokens' keys and values, and attend, giving [T, H, d].

    heads is [T, H + 2 G, d]: queries, keys and values. The first two get RoPE here, with channel i paired to
    i + d / 2. pages is [pages, PAGE_TOKENS, 2 G × d], of the same type unless heads is float32 on a CPU.
    """
    width = heads.shape[2]
    groups = pages.shape[2] // width // 2
    low, high = heads[:, :-groups].float().chunk(2, -1)
    rotated = torch.cat(rotate_pairs(low, high, tokens.positions, frequencies), -1)
    queries = rotated[:, :-groups]
    fresh = torch.cat([rotated[:, -groups:], heads[:, -groups:]], 1)
    page = tokens.page_table[tokens.lanes, tokens.positions // PAGE_TOKENS]
    pages[page, tokens.positions % PAGE_TOKENS] = fresh.flatten(1).to(pages.dtype)

    out = torch.empty_like(queries, dtype=heads.dtype)
    for run in tokens.runs:
        stored = paged_rows(pages, tokens.page_table, run, run.end).float().view(1, run.end, 2 * groups, width)
        keys, values = stored.transpose(1, 2).chunk(2, 1)
        allowed = torch.arange(run.end, device=heads.device) <= tokens.positions[run.span, None]
        out[run.span] = torch.nn.functional.scaled_dot_product_attention(
            queries[None, run.span].transpose(1, 2), keys, values, allowed, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)
    return out


def _examples(
    random: RandomInputs, heads: Tensor, pages: Tensor, scale: float, frequencies: Tensor, tokens: Tokens
) -> Iterator[Arguments]:
    """Many pages, and a scale at which the scores of random vectors differ."""
    batch = random.tokens_like(tokens, _CHECKED_CONTEXT)
    own_pages = random.normal(page_count(batch), *pages.shape[1:], dtype=pages.dtype)
    yield random.like(heads, len(batch)), own_pages, heads.shape[2] ** -0.5, frequencies, batch


@kernel(paged_attention_twin, Check(writes="pages", paged=True, examples=_examples))
def paged_attention(heads: Tensor, pages: Tensor, scale: float, frequencies: Tensor, tokens: Tokens) -> Tensor:
    count, all_heads, width = heads.shape
    if width > _WIDEST:
        raise ValueError(f"paged attention takes heads of up to {_WIDEST} channels, not {width}")
    groups = pages.shape[2] // width // 2
    block = max(triton.next_power_of_2(width), 16)
    query_heads = all_heads - 2 * groups
    decoding = count <= FEW_TOKENS
    queries = heads.new_empty((count, query_heads, width))
    paging = (
        pages,
        *pages.stride()[:2],
        tokens.positions,
        tokens.lanes,
        tokens.page_table,
        tokens.page_table.stride(0),
    )
    _store_kernel[(count, triton.cdiv(all_heads, _STORED_HEADS))](
        heads, *heads.stride()[:2], frequencies, queries, *paging, PAGE_TOKENS, query_heads, groups, width, block,
        _STORED_HEADS, launch_pdl=starts_early(),
    )  # fmt: skip

    tile = _DECODE_TILE if decoding else _PREFILL_TILE
    if heads.dtype == torch.float32:
        tile = _FLOAT32_TILE
    members = triton.next_power_of_2(query_heads // groups)
    rows = max(tile.rows, members)
    if decoding:
        splits = min(triton.cdiv(_DECODE_PROGRAMS, count * groups), MOST_SPLITS)
        tile_tokens = 1
        out, log_sums = split_scratch(queries, query_heads, splits)
    else:
        splits = 1
        tile_tokens = rows // members
        out = torch.empty_like(queries)
        log_sums = None
    _attend_kernel[(groups, triton.cdiv(count, tile_tokens), splits)](
        queries, float(scale), out, log_sums, count, *paging, PAGE_TOKENS, query_heads, groups, width, block,
        tile_tokens, rows, min(tile.keys, _TILE_VALUES // block), num_warps=tile.warps, num_stages=tile.stages,
        launch_pdl=starts_early(),
    )  # fmt: skip
    return out if log_sums is None else join_splits(out, log_sums)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["positions", "lanes", "page_table"])
def _store_kernel(
    fresh: tl.tensor, token_stride: int, head_stride: int, frequencies: tl.tensor, queries: tl.tensor, pages: tl.tensor,
    page_stride: int, row_stride: int, positions: tl.tensor, lanes: tl.tensor, page_table: tl.tensor, table_stride: int,
    PAGE_ROWS: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Apply RoPE to a token's queries and keys, and put its keys and values in their page."""
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, BLOCK // 2)[None, :]
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    inside = (heads < HEADS + 2 * GROUPS) & (pairs < WIDTH // 2)
    sources = fresh + token * token_stride + heads * head_stride + pairs
    low = tl.load(sources, inside).to(tl.float32)
    high = tl.load(sources + WIDTH // 2, inside).to(tl.float32)
    pair_frequencies = tl.load(frequencies + pairs, inside & (heads < HEADS + GROUPS), 0.0)
    position = tl.load(positions + token)
    table = page_table + tl.load(lanes + token).to(tl.int64) * table_stride
    row = page_rows(pages, page_stride, row_stride, table, position, True, PAGE_ROWS)
    low, high = rotated_pairs(low, high, position.to(tl.float32) * pair_frequencies)
    targets = tl.where(heads < HEADS, queries + (token * HEADS + heads) * WIDTH, row + (heads - HEADS) * WIDTH) + pairs
    tl.store(targets, low, inside)
    tl.store(targets + WIDTH // 2, high, inside)


@triton.jit(
    do_not_specialize=["count", "table_stride"], do_not_specialize_on_alignment=["positions", "lanes", "page_table"]
)
def _attend_kernel(
    queries: tl.tensor, scale: float, out: tl.tensor, log_sums: tl.tensor, count: int, pages: tl.tensor,
    page_stride: int, row_stride: int, positions: tl.tensor, lanes: tl.tensor, page_table: tl.tensor, table_stride: int,
    PAGE_ROWS: tl.constexpr, HEADS: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A group's heads for TOKENS tokens of one run, over every `splits`th tile of keys. The longest go first."""
    await_inputs()
    group = tl.program_id(0)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    leader = (tl.num_programs(1) - 1 - tl.program_id(1)) * TOKENS
    steps = tl.arange(0, ROWS) // (ROWS // TOKENS)
    members = tl.arange(0, ROWS) % (ROWS // TOKENS)
    present = (leader + steps < count) & (members < HEADS // GROUPS)
    rows = (leader + steps).to(tl.int64) * HEADS + group * (HEADS // GROUPS) + members
    columns = tl.arange(0, BLOCK)[None, :]
    query = tl.load(queries + rows[:, None] * WIDTH + columns, present[:, None] & (columns < WIDTH), 0.0)
    position = tl.load(positions + leader)
    table = page_table + tl.load(lanes + leader).to(tl.int64) * table_stride
    end = position + tl.minimum(count - leader, TOKENS)

    max_score = tl.full((ROWS,), NO_SCORE, tl.float32)
    exp_sum = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(split * KEYS, end, splits * KEYS):
        places = tl.arange(0, KEYS)
        sources = page_rows(pages, page_stride, row_stride, table, first, True, PAGE_ROWS) + group * WIDTH
        sources += places[:, None] * row_stride + columns
        stored = (first + places < end)[:, None] & (columns < WIDTH)
        keys = tl.load(sources, stored, 0.0)
        values = tl.load(sources + GROUPS * WIDTH, stored, 0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * (scale * LOG2_E)
        scores = tl.where(places[None, :] <= (position - first + steps)[:, None], scores, -float("inf"))
        exps, rescale, max_score, exp_sum = softmax_step(scores, max_score, exp_sum)
        total = tl.dot(exps.to(values.dtype), values, total * rescale, input_precision="ieee")

    factor, log_sum = close_split(max_score, exp_sum)
    rows = rows * splits + split
    tl.store(out + rows[:, None] * WIDTH + columns, total * factor, present[:, None] & (columns < WIDTH))
    if log_sums is not None:
        tl.store(log_sums + rows, log_sum, present)
