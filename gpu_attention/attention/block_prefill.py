"""Block-sparse attention for many tokens, block by block.

Token by token, each would read all its blocks for just one group of heads, and wait for the cache. So the pairs of a
token and a chosen block are sorted by block, and a block is read once for many pairs. Each pair leaves a mean and a
log-sum-exp, which a second kernel joins. One KV head goes after another, so that only one's are kept.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention.kv_softmax import as_operand, cache_factors, load_rows
from gpu_attention.attention.softmax import NO_SCORE, close_split
from gpu_attention.card import LEAST_SIDE, block_for
from gpu_attention.sizes import cdiv, next_power_of_2
from gpu_attention.tokens import PAGE_TOKENS, Tokens

WIDEST_HEAD = 128  # of which a block's keys and values fit shared memory
_PAIRS = 64  # for each program
_ROWS = 64  # at a time: a pair has one for each head of the group
_WARPS = 4
_STAGES = 3


def attend_by_block(
    queries: Tensor, pages: Tensor, scales: Tensor | None, scale: float, chosen: Tensor, block_tokens: int,
    tokens: Tokens,
) -> Tensor:  # fmt: skip
    """As `attend_blocks`, for a single run of 16-bit queries."""
    count, heads, width = queries.shape
    _, groups, top_k = chosen.shape
    members = heads // groups
    blocks, pairs = chosen.transpose(0, 1).flatten(1).sort()
    means = queries.new_empty((count * top_k, members, width))
    log_sums = queries.new_empty((count * top_k, members), dtype=torch.float32)
    out = torch.empty_like(queries)
    member_block = next_power_of_2(members)
    shape = {
        "TOP_K": top_k, "GROUPS": groups, "MEMBERS": members, "MEMBER_BLOCK": member_block, "WIDTH": width,
        "BLOCK": block_for(width),
    }  # fmt: skip
    for group in range(groups):
        _pairs_kernel[(cdiv(count * top_k, _PAIRS),)](
            queries, float(scale), means, log_sums, blocks, pairs, count * top_k, group, pages, *pages.stride()[:2],
            scales, tokens.page_table, tokens.page_table.stride(0), tokens.lanes, tokens.positions,
            PAGE_ROWS=PAGE_TOKENS, BLOCK_TOKENS=block_tokens, KEYS=max(block_tokens, LEAST_SIDE), PAIRS=_PAIRS,
            ROWS=max(_ROWS, member_block), **shape, num_warps=_WARPS, num_stages=_STAGES,
        )  # fmt: skip
        _join_kernel[(count,)](means, log_sums, out, group, SLOTS=next_power_of_2(top_k), **shape)
    return out


@triton.jit(
    do_not_specialize=["count", "group", "table_stride"],
    do_not_specialize_on_alignment=["page_table", "lanes", "positions"],
)
def _pairs_kernel(
    queries: tl.tensor, scale: float, means: tl.tensor, log_sums: tl.tensor, blocks: tl.tensor, pairs: tl.tensor,
    count: int, group: int, pages: tl.tensor, page_stride: int, row_stride: int, scales: tl.tensor,
    page_table: tl.tensor, table_stride: int, lanes: tl.tensor, positions: tl.tensor, PAGE_ROWS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, KEYS: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr, TOP_K: tl.constexpr,
    GROUPS: tl.constexpr, MEMBERS: tl.constexpr, MEMBER_BLOCK: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """PAIRS of the `count` sorted pairs. A pair is token × TOP_K + its place in the choice; block -1 has no keys."""
    STEP: tl.constexpr = ROWS // MEMBER_BLOCK
    blocks += group * count
    pairs += group * count
    start = tl.program_id(0) * PAIRS
    stop = tl.minimum(start + PAIRS, count)
    own_blocks = tl.load(blocks + start + tl.arange(0, PAIRS), start + tl.arange(0, PAIRS) < stop, -2)
    table = page_table + tl.load(lanes).to(tl.int64) * table_stride
    first_position = tl.load(positions)
    score_factor, value_factor = cache_factors(scale, scales)
    steps = tl.arange(0, ROWS) // MEMBER_BLOCK
    members = tl.arange(0, ROWS) % MEMBER_BLOCK
    columns = tl.arange(0, BLOCK)[None, :]
    places = tl.arange(0, KEYS)
    TYPE: tl.constexpr = as_operand(tl.zeros((1,), queries.dtype.element_ty), pages).dtype

    while start < stop:
        block = tl.load(blocks + start)
        end = start + tl.sum((own_blocks == block).to(tl.int32))
        first = tl.maximum(block, 0) * BLOCK_TOKENS
        filled = tl.where(block < 0, 0, tl.minimum(first_position + count // TOP_K - first, BLOCK_TOKENS))
        sources = pages + tl.load(table + first // PAGE_ROWS).to(tl.int64) * page_stride + group * WIDTH
        sources += (first % PAGE_ROWS + places[:, None]) * row_stride + columns
        stored = (places < filled)[:, None] & (columns < WIDTH)
        keys = tl.trans(load_rows(sources, stored, TYPE))
        values = load_rows(sources + GROUPS * WIDTH, stored, TYPE)
        for leader in range(start, end, STEP):
            present = (leader + steps < end) & (members < MEMBERS)
            inside = present[:, None] & (columns < WIDTH)
            pair = tl.load(pairs + leader + steps, present, 0).to(tl.int32)
            rows = (pair // TOP_K * GROUPS + group) * MEMBERS + members
            query = tl.load(queries + rows[:, None] * WIDTH + columns, inside, 0.0).to(TYPE)
            visible = tl.minimum(first_position + pair // TOP_K + 1 - first, filled)
            scores = tl.where(places[None, :] < visible[:, None], tl.dot(query, keys) * score_factor, -float("inf"))
            max_score = tl.maximum(tl.max(scores, 1), NO_SCORE)
            exps = tl.exp2(scores - max_score[:, None])
            factor, log_sum = close_split(max_score, tl.sum(exps, 1))
            mean = tl.dot(exps.to(TYPE), values) * (factor * value_factor)
            targets = pair * MEMBERS + members
            tl.store(means + targets[:, None] * WIDTH + columns, mean, inside)
            tl.store(log_sums + targets, log_sum, present)
        start = end


@triton.jit(do_not_specialize=["group"])
def _join_kernel(
    means: tl.tensor, log_sums: tl.tensor, out: tl.tensor, group: int, SLOTS: tl.constexpr, TOP_K: tl.constexpr,
    GROUPS: tl.constexpr, MEMBERS: tl.constexpr, MEMBER_BLOCK: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    members = tl.arange(0, MEMBER_BLOCK)[:, None]
    slots = tl.arange(0, SLOTS)[None, :]
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (members < MEMBERS) & (columns < WIDTH)
    logs = tl.load(
        log_sums + (token * TOP_K + slots) * MEMBERS + members, (members < MEMBERS) & (slots < TOP_K), NO_SCORE
    )
    max_score = tl.max(logs, 1, keep_dims=True)
    total = tl.zeros((MEMBER_BLOCK, BLOCK), tl.float32)
    for slot in tl.range(TOP_K, loop_unroll_factor=4):
        rows = (token * TOP_K + slot) * MEMBERS + members
        weights = tl.exp2(tl.load(log_sums + rows, members < MEMBERS, NO_SCORE) - max_score)
        total += weights * tl.load(means + rows * WIDTH + columns, inside, 0.0).to(tl.float32)
    total /= tl.sum(tl.exp2(logs - max_score), 1, keep_dims=True)
    tl.store(out + ((token * GROUPS + group) * MEMBERS + members) * WIDTH + columns, total, inside)
