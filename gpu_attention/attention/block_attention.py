"""Block-sparse attention: causal grouped-query attention that reads only the blocks which each KV head has chosen."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention import block_prefill
from gpu_attention.attention.block_indexer import Selection, choose_by_scores
from gpu_attention.attention.kv_cache import as_floats, random_pages, unlike_scales
from gpu_attention.attention.kv_softmax import as_operand, attend_tile, cache_factors, join_splits
from gpu_attention.attention.paged_attention import paged_attention
from gpu_attention.attention.softmax import NO_SCORE, close_split, split_scratch
from gpu_attention.card import LEAST_SIDE, await_inputs, block_for, multiprocessors, starts_early
from gpu_attention.checks.inputs import PREFILL_TOKENS, RandomInputs
from gpu_attention.kernels import ROUNDING, Arguments, Check, kernel
from gpu_attention.sizes import cdiv
from gpu_attention.tokens import FEW_TOKENS, PAGE_TOKENS, Tokens


class _Tile(NamedTuple):
    values: int  # of keys
    warps: int
    stages: int


_TILE = _Tile(8192, 4, 3)
_FLOAT32_TILE = _Tile(2048, 4, 1)
_TWIN_TOKENS = 8  # whose blocks it gathers at a time
_PROGRAMS = 2  # for each multiprocessor, up to which the chosen blocks are split
# From here on sorting by block pays.
_SORTED_TOKENS = 256
_SORTED_SHARING = 4  # tokens that choose a block, on average


def attend_blocks_twin(
    queries: Tensor, pages: Tensor, scales: Tensor | None, scale: float, chosen: Tensor, block_tokens: int,
    tokens: Tokens,
) -> Tensor:  # fmt: skip
    """As `paged_attention`, over the blocks [T, G, top_k] that `select_blocks` chose."""
    count, groups, _ = chosen.shape
    device = queries.device
    key_scale, value_scale = (1.0, 1.0) if scales is None else scales
    by_head = pages.unflatten(2, (2, groups, -1))
    heads = torch.arange(groups, device=device)[:, None]
    out = torch.empty_like(queries)
    for first in range(0, count, _TWIN_TOKENS):
        span = slice(first, first + _TWIN_TOKENS)
        own = tokens.positions[span, None, None]
        positions = (chosen[span, :, :, None] * block_tokens + torch.arange(block_tokens, device=device)).flatten(2)
        allowed = (positions >= 0) & (positions <= own)
        positions = torch.where(allowed, positions, own)  # the others were never written
        page = tokens.page_table[tokens.lanes[span, None, None], positions // PAGE_TOKENS]
        keys, values = as_floats(by_head[page, positions % PAGE_TOKENS, :, heads]).unbind(3)  # [tokens, G, keys, d]
        scores = queries[span].float().unflatten(1, (groups, -1)) @ keys.mT * (scale * key_scale)
        weights = scores.masked_fill(~allowed[:, :, None], -torch.inf).softmax(3)
        out[span] = (weights @ values * value_scale).flatten(1, 2)
    return out


def random_choice(random: RandomInputs, tokens: Tokens, groups: int, top_k: int, block_tokens: int) -> Tensor:
    """As `select_blocks` gives it, with the token's own block and others by chance."""
    scores = random.normal(len(tokens), groups, max(cdiv(tokens.longest, block_tokens), top_k))
    return choose_by_scores(scores, Selection(block_tokens, top_k, local=1), tokens.positions)


def _examples(
    random: RandomInputs, queries: Tensor, pages: Tensor, scales: Tensor | None, scale: float, chosen: Tensor,
    block_tokens: int, tokens: Tokens,
) -> Iterator[Arguments]:  # fmt: skip
    """Three times the blocks that can be chosen, and a scale at which the scores of random vectors differ."""
    _, groups, top_k = chosen.shape
    for prefill_tokens in (PREFILL_TOKENS,) if len(tokens) <= FEW_TOKENS else (PREFILL_TOKENS, _SORTED_TOKENS + 3):
        batch = random.tokens_like(tokens, 3 * top_k * block_tokens + 5, prefill_tokens)
        cache = random_pages(random, batch, pages), unlike_scales(scales)
        own_choice = random_choice(random, batch, groups, top_k, block_tokens)
        yield random.like(queries, len(batch)), *cache, queries.shape[2] ** -0.5, own_choice, block_tokens, batch


@kernel(attend_blocks_twin, Check(examples=_examples, tolerance=ROUNDING))
def attend_blocks(
    queries: Tensor, pages: Tensor, scales: Tensor | None, scale: float, chosen: Tensor, block_tokens: int,
    tokens: Tokens,
) -> Tensor:  # fmt: skip
    count, heads, width = queries.shape
    _, groups, top_k = chosen.shape
    if count > FEW_TOKENS and tokens.longest <= top_k * block_tokens:  # every block is chosen
        return paged_attention(queries, pages, scales, scale, tokens)
    is_shared = count >= _SORTED_TOKENS and count * top_k * block_tokens >= _SORTED_SHARING * tokens.longest
    if is_shared and queries.dtype != torch.float32 and width <= block_prefill.WIDEST_HEAD:
        return block_prefill.attend_by_block(queries, pages, scales, scale, chosen, block_tokens, tokens)

    tile = _FLOAT32_TILE if queries.dtype == torch.float32 else _TILE
    block = block_for(width)
    step = min(max(tile.values // block, LEAST_SIDE), block_tokens)
    splits = min(max(_PROGRAMS * multiprocessors(queries.device) // (count * groups), 1), top_k * block_tokens // step)
    means, log_sums = split_scratch(queries, heads, splits)
    _attend_kernel[(count, splits, groups)](
        queries, float(scale), means, log_sums, chosen, pages, *pages.stride()[:2], scales, tokens.page_table,
        tokens.page_table.stride(0), tokens.lanes, tokens.positions, PAGE_ROWS=PAGE_TOKENS, BLOCK_TOKENS=block_tokens,
        TOP_K=top_k, GROUPS=groups, MEMBERS=heads // groups, WIDTH=width, BLOCK=block, STEP=step,
        KEYS=max(step, LEAST_SIDE), ROWS=block_for(heads // groups),
        num_warps=tile.warps, num_stages=tile.stages, launch_pdl=starts_early(),
    )  # fmt: skip
    return means.squeeze(2) if splits == 1 else join_splits(means, log_sums, None, None)


@triton.jit
def _locate(
    chosen: tl.tensor, table: tl.tensor, tile: tl.tensor, tiles: tl.tensor, PAGE_ROWS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The first position of a tile of the chosen blocks, and its page."""
    first = tl.load(chosen + tile * STEP // BLOCK_TOKENS, tile < tiles, 0) * BLOCK_TOKENS + tile * STEP % BLOCK_TOKENS
    return first, tl.load(table + first // PAGE_ROWS)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["page_table", "lanes", "positions"])
def _attend_kernel(
    queries: tl.tensor, scale: float, means: tl.tensor, log_sums: tl.tensor, chosen: tl.tensor, pages: tl.tensor,
    page_stride: int, row_stride: int, scales: tl.tensor, page_table: tl.tensor, table_stride: int, lanes: tl.tensor,
    positions: tl.tensor, PAGE_ROWS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, TOP_K: tl.constexpr,
    GROUPS: tl.constexpr, MEMBERS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
    KEYS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A group's heads for one token, over every `splits`th tile of STEP keys. The last block is the token's own.

    One group goes after another, so that in prefill its rows stay in the L2 cache. Each tile is located a tile ahead.
    """
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    group = tl.program_id(2)
    members = tl.arange(0, ROWS)
    rows = (token * GROUPS + group) * MEMBERS + members
    columns = tl.arange(0, BLOCK)[None, :]
    present = (members < MEMBERS)[:, None] & (columns < WIDTH)
    query = as_operand(tl.load(queries + rows[:, None] * WIDTH + columns, present, 0.0), pages)
    score_factor, value_factor = cache_factors(scale, scales)
    position = tl.load(positions + token)
    table = page_table + tl.load(lanes + token).to(tl.int64) * table_stride
    chosen += (token * GROUPS + group) * TOP_K
    tiles = (tl.minimum(position // BLOCK_TOKENS, TOP_K - 1) * BLOCK_TOKENS + position % BLOCK_TOKENS) // STEP + 1
    places = tl.arange(0, KEYS)
    offsets = places[:, None] * row_stride + columns + group * WIDTH

    max_score = tl.full((ROWS,), NO_SCORE, tl.float32)
    exp_sum = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    first, page = _locate(chosen, table, split, tiles, PAGE_ROWS, BLOCK_TOKENS, STEP)
    for tile in range(split, tiles, splits):
        sources = pages + page.to(tl.int64) * page_stride + first % PAGE_ROWS * row_stride + offsets
        allowed = places < tl.minimum(position + 1 - first, STEP)
        first, page = _locate(chosen, table, tile + splits, tiles, PAGE_ROWS, BLOCK_TOKENS, STEP)
        total, max_score, exp_sum = attend_tile(
            query, score_factor, sources, allowed[:, None] & (columns < WIDTH), allowed[None, :], total, max_score,
            exp_sum, GROUPS * WIDTH,
        )  # fmt: skip

    factor, log_sum = close_split(max_score, exp_sum)
    rows = rows * splits + split
    tl.store(means + rows[:, None] * WIDTH + columns, total * (factor * value_factor), present)
    tl.store(log_sums + rows, log_sum, members < MEMBERS)
