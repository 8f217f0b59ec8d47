"""The lightning indexer, which chooses the entries that a token attends to."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention.cache_rows import hadamard, load_keys, paged_rows, store_keys
from gpu_attention.attention.rotary import rotate_tail, rotated, tail_frequencies
from gpu_attention.attention.row_codec import page_rows, read_keys, rounded_like_keys
from gpu_attention.attention.top_entries import SEGMENT, Shortlists, keep_best, top_entries_twin
from gpu_attention.card import await_inputs, block_for, starts_early
from gpu_attention.checks.differences import share_of_other_choices
from gpu_attention.checks.inputs import RandomInputs, page_count
from gpu_attention.kernels import Arguments, Check, kernel
from gpu_attention.sizes import cdiv, next_power_of_2
from gpu_attention.tokens import FEW_TOKENS, PAGE_TOKENS, Tokens


class _Tile(NamedTuple):
    keys: int
    tokens: int  # that share the unpacked keys, in prefill
    warps: int
    stages: int


_DECODE_TILE = _Tile(64, 1, 4, 1)
_PREFILL_TILE = _Tile(128, 64, 4, 3)
_FLOAT32_TILE = _Tile(32, 16, 8, 1)
_DECODE_PROGRAMS = 512
# Heads for each warp that applies RoPE to queries.
_DECODE_HEADS = 1
_PREFILL_HEADS = 8
_TWIN_KEYS = 1024  # that it unpacks and scores at a time
_CHECKED_ENTRIES = 20_000
_LONGEST_CHECKED_CONTEXT = 1 << 20


def select_entries_twin(
    queries: Tensor, head_weights: Tensor, keys: Tensor, frequencies: Tensor, tokens: Tokens, top_k: int,
    with_hadamard: bool = True,
) -> Tensor:  # fmt: skip
    """The `top_k` best visible entries of each token, as int32 [T, top_k] in rising order, and then -1.

    queries is [T, H, d], before RoPE, and head_weights float32 [T, H]; both may be ranges of wider rows.
    keys is [pages, PAGE_TOKENS / ratio, row]. Of equal scores the earlier entry wins.
    """
    runs = scores_by_run(queries, head_weights, keys, frequencies, tokens, with_hadamard)
    return torch.cat([top_entries_twin(scores, visible, top_k) for _, scores, visible in runs])


def scores_by_run(
    queries: Tensor, head_weights: Tensor, keys: Tensor, frequencies: Tensor, tokens: Tokens, with_hadamard: bool
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For the twins: each run's place in the batch, its scores [tokens, entries], and how many each token sees."""
    ratio = PAGE_TOKENS // keys.shape[1]
    width = queries.shape[2]
    queries = rotate_tail(queries, tokens.positions, frequencies)
    queries = load_keys(store_keys(queries, keys.dtype, with_hadamard), width)  # rounded as the keys were
    for run in tokens.runs:
        parts = paged_rows(keys, tokens.page_table, run, run.end // ratio).split(_TWIN_KEYS)
        weights = head_weights[run.span, :, None]
        scores = [((queries[run.span] @ load_keys(part, width).T).relu() * weights).sum(1) for part in parts]
        yield run.span, torch.cat(scores, 1), (tokens.positions[run.span] + 1) // ratio


def _examples(
    random: RandomInputs, queries: Tensor, head_weights: Tensor, keys: Tensor, frequencies: Tensor, tokens: Tokens,
    top_k: int, with_hadamard: bool,
) -> Iterator[Arguments]:  # fmt: skip
    """A wrong scorer shows only where few of many entries are chosen, and shortlists are merged only past a segment."""
    for context in checked_contexts(keys, tokens, top_k + 10, SEGMENT + 10, _CHECKED_ENTRIES):
        inputs = example_inputs(random, queries, head_weights, keys, frequencies, tokens, context, with_hadamard)
        yield *inputs, top_k, with_hadamard


def checked_contexts(keys: Tensor, tokens: Tokens, *entries: int) -> list[int]:
    """Those with so many entries, and for a single token the longest, whose shortlists take several rounds to merge."""
    contexts = [PAGE_TOKENS // keys.shape[1] * count for count in entries]
    if len(tokens) == 1 and tokens.longest > max(contexts):
        contexts.append(min(tokens.longest, _LONGEST_CHECKED_CONTEXT))
    return contexts


def example_inputs(
    random: RandomInputs, queries: Tensor, head_weights: Tensor, keys: Tensor, frequencies: Tensor, tokens: Tokens,
    context: int, with_hadamard: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tokens]:  # fmt: skip
    """An indexer's first five arguments, at the end of a context of so many tokens."""
    batch = random.tokens_like(tokens, context)
    # Queries that RoPE and the Hadamard rotation bring to values of FP4, so that none lies between two codes.
    exact = random.integers(-4, 5, len(batch), *queries.shape[1:], dtype=torch.float32)
    own_queries = random.like(queries, len(batch))
    own_queries.copy_(rotate_tail(hadamard(exact) if with_hadamard else exact, -batch.positions, frequencies))
    own_keys = _random_keys(random, page_count(batch), keys, queries.shape[2])
    return own_queries, random.like(head_weights, len(batch)), own_keys, frequencies, batch


def _random_keys(random: RandomInputs, pages: int, like: Tensor, width: int) -> Tensor:
    if like.dtype != torch.uint8:
        return random.normal(pages, *like.shape[1:])
    keys = random.integers(0, 256, pages, *like.shape[1:], dtype=torch.uint8)
    exponents = keys[:, :, width // 2 :]
    exponents.copy_(126 + exponents % 2)  # scales of 1/2 and 1
    return keys


CHOICES = Check(only_examples=True, difference=share_of_other_choices, tolerance=0)


@kernel(select_entries_twin, replace(CHOICES, examples=_examples))
def select_entries(
    queries: Tensor, head_weights: Tensor, keys: Tensor, frequencies: Tensor, tokens: Tokens, top_k: int,
    with_hadamard: bool = True,
) -> Tensor:  # fmt: skip
    ratio = PAGE_TOKENS // keys.shape[1]
    best = Shortlists.empty(segments_at_once(keys, tokens) + 1, len(tokens), top_k, queries.device)
    queries = prepare_queries(queries, keys, frequencies, tokens, with_hadamard)
    for first, scores in score_entries(queries, head_weights, keys, tokens, top_k):
        keep_best(best, scores, first, tokens.positions, ratio, decoding=len(tokens) <= FEW_TOKENS)
    return best.entries[0]


def most_entries(keys: Tensor, tokens: Tokens) -> int:
    return max(tokens.longest // (PAGE_TOKENS // keys.shape[1]), 1)


def segments_at_once(keys: Tensor, tokens: Tokens) -> int:
    """Decode scores all entries in one pass. Prefill takes a segment in each, so that its scratch does not grow."""
    return cdiv(most_entries(keys, tokens), SEGMENT) if len(tokens) <= FEW_TOKENS else 1


def score_entries(
    queries: Tensor, head_weights: Tensor, keys: Tensor, tokens: Tokens, room: int
) -> Iterator[tuple[int, Tensor]]:
    """For prepared queries, each pass's first entry and its scores. A token that sees up to `room` may get none."""
    most = most_entries(keys, tokens)
    span = segments_at_once(keys, tokens) * SEGMENT
    scores = head_weights.new_empty((len(tokens), span))
    for first in range(0, most, span):
        _score(queries, head_weights, keys, tokens, room, first, min(most - first, span), scores)
        yield first, scores


def prepare_queries(queries: Tensor, keys: Tensor, frequencies: Tensor, tokens: Tokens, with_hadamard: bool) -> Tensor:
    """RoPE and, if the keys are packed, their rounding."""
    count, heads, width = queries.shape
    out = queries.new_empty(queries.shape, dtype=torch.bfloat16 if keys.dtype == torch.uint8 else torch.float32)
    head_block = _DECODE_HEADS if count <= FEW_TOKENS else _PREFILL_HEADS
    _prepare_kernel[(count, cdiv(heads, head_block))](
        queries, queries.stride(0), queries.stride(1), frequencies, tokens.positions, out, heads, width,
        2 * len(frequencies), next_power_of_2(width), head_block, with_hadamard, num_warps=1,
        launch_pdl=starts_early(),
    )  # fmt: skip
    return out


def _score(
    queries: Tensor,
    head_weights: Tensor,
    keys: Tensor,
    tokens: Tokens,
    top_k: int,
    first: int,
    most: int,
    out: Tensor,
) -> None:
    """Score entries `first` onward, of which no token sees more than `most`."""
    _, heads, width = queries.shape
    decoding = len(tokens) <= FEW_TOKENS
    tile = _DECODE_TILE if decoding else _PREFILL_TILE
    if keys.dtype == torch.float32:
        tile = _FLOAT32_TILE
    group = tile.tokens
    programs = cdiv(most, tile.keys)
    if decoding:
        group = 1
        programs = min(programs, cdiv(_DECODE_PROGRAMS, len(tokens)))
    _score_kernel[(programs, cdiv(len(tokens), group))](
        queries, head_weights, head_weights.stride(0), keys, keys.stride(0), keys.stride(1), tokens.positions,
        tokens.lanes, tokens.page_table, tokens.page_table.stride(0), out, len(tokens), first, out.shape[1],
        TOP_K=top_k, PAGE_ROWS=keys.shape[1], RATIO=PAGE_TOKENS // keys.shape[1], HEADS=heads, WIDTH=width,
        HEAD_BLOCK=block_for(heads), BLOCK=block_for(width), KEYS=tile.keys,
        GROUP=group, num_warps=tile.warps, num_stages=tile.stages, launch_pdl=starts_early(),
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _prepare_kernel(
    queries: tl.tensor, query_stride: int, head_stride: int, frequencies: tl.tensor, positions: tl.tensor,
    out: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, ROTARY: tl.constexpr,
    BLOCK: tl.constexpr, HEAD_BLOCK: tl.constexpr, HADAMARD: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    inside = (heads < HEADS) & (columns < WIDTH)
    position = tl.load(positions + token)
    pair_frequencies = tail_frequencies(frequencies, BLOCK, WIDTH, ROTARY)
    query = tl.load(queries + token * query_stride + heads * head_stride + columns, inside, 0.0).to(tl.float32)
    query = rotated(query, position, pair_frequencies)
    if out.dtype.element_ty != tl.float32:
        query = rounded_like_keys(query, HADAMARD)
    tl.store(out + (token * HEADS + heads) * WIDTH + columns, query, inside)


@triton.jit(
    do_not_specialize=["table_stride", "token_count", "first"],
    do_not_specialize_on_alignment=["positions", "lanes", "page_table"],
)
def _score_kernel(
    queries: tl.tensor, head_weights: tl.tensor, weight_stride: int, keys: tl.tensor, page_stride: int, row_stride: int,
    positions: tl.tensor, lanes: tl.tensor, page_table: tl.tensor, table_stride: int, scores: tl.tensor,
    token_count: int, first: int, span: int, TOP_K: tl.constexpr, PAGE_ROWS: tl.constexpr, RATIO: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """A group of one run's tokens, against every so many tiles of the keys that the last of them sees."""
    await_inputs()
    leader = tl.program_id(1).to(tl.int64) * GROUP
    members = 1 if GROUP == 1 else tl.minimum(token_count - tl.program_id(1) * GROUP, GROUP)
    visible = (tl.load(positions + leader) + members) // RATIO
    table = page_table + tl.load(lanes + leader).to(tl.int64) * table_stride
    end = tl.where(visible > TOP_K, tl.minimum(visible - first, span), 0)
    for offset in range(tl.program_id(0) * KEYS, end, tl.num_programs(0) * KEYS):
        places = offset + tl.arange(0, KEYS)
        if GROUP == 1:  # A lone query is asked for first, so that it arrives with the keys.
            query, weights = load_query(queries, head_weights, weight_stride, leader, HEADS, WIDTH, HEAD_BLOCK, BLOCK)
        rows = page_rows(keys, page_stride, row_stride, table, first + places, places < end, PAGE_ROWS)
        tile = read_keys(rows, places < end, WIDTH, BLOCK)
        for member in range(members):
            token = leader + member
            if GROUP > 1:
                query, weights = load_query(
                    queries, head_weights, weight_stride, token, HEADS, WIDTH, HEAD_BLOCK, BLOCK
                )
            tl.store(scores + token * span + places, score_tile(tile, query, weights))


@triton.jit
def score_tile(keys: tl.tensor, query: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """NaN counts as the highest score, since a top-k could not place it."""
    matches = tl.maximum(tl.dot(keys, query, input_precision="ieee"), 0.0)
    totals = tl.sum(matches * weights, 1)
    return tl.where(totals == totals, totals, float("inf"))


@triton.jit
def load_query(
    queries: tl.tensor, head_weights: tl.tensor, weight_stride: int, token: tl.tensor, HEADS: tl.constexpr,
    WIDTH: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    heads = tl.arange(0, HEAD_BLOCK)[None, :]
    columns = tl.arange(0, BLOCK)[:, None]
    query = tl.load(queries + (token * HEADS + heads) * WIDTH + columns, (heads < HEADS) & (columns < WIDTH), 0.0)
    return query, tl.load(head_weights + token * weight_stride + heads, heads < HEADS, 0.0)
