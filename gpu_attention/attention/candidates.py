"""V4.1's two-level selection: one indexer also keeps its best blocks of entries, and later ones score only those.

A token's candidates are the block of its newest visible entry, and the best of its *older* blocks, which are all full.
Only the older ones are listed. Queries and keys get no Hadamard rotation.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from gpu_attention.attention.indexer import (
    CHOICES,
    checked_contexts,
    example_inputs,
    load_query,
    most_entries,
    prepare_queries,
    score_entries,
    score_tile,
    scores_by_run,
    segments_at_once,
)
from gpu_attention.attention.row_codec import page_rows, read_keys
from gpu_attention.attention.top_entries import SEGMENT, Shortlists, keep_best, top_entries_twin
from gpu_attention.card import await_inputs, block_for, starts_early
from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.kernels import Arguments, kernel
from gpu_attention.sizes import cdiv, next_power_of_2
from gpu_attention.tokens import FEW_TOKENS, PAGE_TOKENS, Tokens


class _Tile(NamedTuple):
    keys: int
    warps: int
    programs: int  # for the whole batch, but at least one for each token


_DECODE_TILE = _Tile(64, 4, 1024)
_PREFILL_TILE = _Tile(128, 4, 4096)
_FLOAT32_TILE = _Tile(32, 8, 1024)
_REDUCED_SCORES = 2048  # at a time, to their blocks' best
_REDUCING_PROGRAMS = 256


def select_candidates_twin(
    queries: Tensor, head_weights: Tensor, keys: Tensor, frequencies: Tensor, tokens: Tokens, top_k: int,
    top_blocks: int, block_size: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """As `select_entries`, and also the best older blocks: int32 [T, top_blocks - 1] in rising order, and then -1.

    A block's score is the highest of its entries'.
    """
    selected = []
    blocks = []
    for _, scores, visible in scores_by_run(queries, head_weights, keys, frequencies, tokens, with_hadamard=False):
        selected.append(top_entries_twin(scores, visible, top_k))
        block_scores = pad(scores, (0, block_size - scores.shape[1] % block_size)).unflatten(1, (-1, block_size))
        blocks.append(top_entries_twin(block_scores.amax(2), _newest_block(visible, block_size), top_blocks - 1))
    return torch.cat(selected), torch.cat(blocks)


def select_among_candidates_twin(
    queries: Tensor, head_weights: Tensor, keys: Tensor, frequencies: Tensor, tokens: Tokens, top_k: int,
    blocks: Tensor, block_size: int,
) -> Tensor:  # fmt: skip
    """As `select_entries`, from the entries in the `blocks` that `select_candidates` gave and in the newest one."""
    selected = []
    for span, scores, visible in scores_by_run(queries, head_weights, keys, frequencies, tokens, with_hadamard=False):
        newest = _newest_block(visible, block_size)[:, None]
        own = torch.cat([blocks[span].where(blocks[span] >= 0, newest), newest], 1)
        numbers = (own[:, :, None] * block_size + torch.arange(block_size, device=own.device)).flatten(1)
        count = (blocks[span] >= 0).sum(1) * block_size + visible - newest[:, 0] * block_size
        places = top_entries_twin(pad(scores, (0, block_size)).gather(1, numbers), count, top_k)
        selected.append(numbers.gather(1, places.clamp(min=0).long()).where(places >= 0, -1).int())
    return torch.cat(selected)


def _newest_block(visible: Tensor, block_size: int) -> Tensor:
    """Its number is also the count of older blocks."""
    return (visible - 1).clamp(min=0) // block_size


def _candidate_examples(
    random: RandomInputs, queries: Tensor, head_weights: Tensor, keys: Tensor, frequencies: Tensor, tokens: Tokens,
    top_k: int, top_blocks: int, block_size: int,
) -> Iterator[Arguments]:  # fmt: skip
    """Blocks are dropped only past `top_blocks`, and their shortlists are merged only past a segment of them."""
    counts = (max(top_k, (top_blocks + 10) * block_size) + 3, (SEGMENT + top_blocks + 10) * block_size + 3)
    for context in checked_contexts(keys, tokens, *counts):
        inputs = example_inputs(random, queries, head_weights, keys, frequencies, tokens, context, with_hadamard=False)
        yield *inputs, top_k, top_blocks, block_size


def _among_examples(
    random: RandomInputs, queries: Tensor, head_weights: Tensor, keys: Tensor, frequencies: Tensor, tokens: Tokens,
    top_k: int, blocks: Tensor, block_size: int,
) -> Iterator[Arguments]:  # fmt: skip
    """All blocks are candidates in the shorter context, and a third of them in the longer."""
    ratio = PAGE_TOKENS // keys.shape[1]
    for entries in (top_k + 10, 3 * (blocks.shape[1] + 1) * block_size + 3):
        *inputs, batch = example_inputs(
            random, queries, head_weights, keys, frequencies, tokens, ratio * entries, with_hadamard=False
        )
        older = _newest_block((batch.positions + 1) // ratio, block_size)
        own_blocks = top_entries_twin(random.normal(len(batch), int(older.max()) + 1), older, blocks.shape[1])
        yield *inputs, batch, top_k, own_blocks, block_size


@kernel(select_candidates_twin, replace(CHOICES, examples=_candidate_examples))
def select_candidates(
    queries: Tensor, head_weights: Tensor, keys: Tensor, frequencies: Tensor, tokens: Tokens, top_k: int,
    top_blocks: int, block_size: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The blocks' scores gather until they fill whole segments of their own, which in prefill takes several passes."""
    count = len(tokens)
    ratio = PAGE_TOKENS // keys.shape[1]
    decoding = count <= FEW_TOKENS
    segments = segments_at_once(keys, tokens)
    block_segments = cdiv(segments, block_size)
    best = Shortlists.empty(segments + 1, count, top_k, queries.device)
    best_blocks = Shortlists.empty(block_segments + 1, count, top_blocks - 1, queries.device)
    block_span = block_segments * SEGMENT
    block_scores = best.scores.new_empty((count, block_span))
    last_older = best.entries.new_empty(count)
    programs = min(segments * SEGMENT // _REDUCED_SCORES, cdiv(_REDUCING_PROGRAMS, count))

    queries = prepare_queries(queries, keys, frequencies, tokens, with_hadamard=False)
    for first, scores in score_entries(queries, head_weights, keys, tokens, min(top_k, top_blocks * block_size)):
        keep_best(best, scores, first, tokens.positions, ratio, decoding)
        _reduce_kernel[(count, programs)](
            scores, first, scores.shape[1], tokens.positions, block_scores, block_span, last_older, ratio, block_size,
            _REDUCED_SCORES // block_size, launch_pdl=starts_early(),
        )  # fmt: skip
        end = first + scores.shape[1]
        if end >= most_entries(keys, tokens) or end // block_size % block_span == 0:
            keep_best(
                best_blocks, block_scores, first // block_size // block_span * block_span, last_older, 1, decoding
            )
    # A chunk's blocks last for many layers, and should not keep the other shortlist alive.
    return best.entries[0], best_blocks.entries[0] if decoding else best_blocks.entries[0].clone()


@kernel(select_among_candidates_twin, replace(CHOICES, examples=_among_examples))
def select_among_candidates(
    queries: Tensor, head_weights: Tensor, keys: Tensor, frequencies: Tensor, tokens: Tokens, top_k: int,
    blocks: Tensor, block_size: int,
) -> Tensor:  # fmt: skip
    """The top-k is taken over the candidates' places in their list, which then become the numbers of entries."""
    count, heads, width = queries.shape
    ratio = PAGE_TOKENS // keys.shape[1]
    decoding = count <= FEW_TOKENS
    tile = _DECODE_TILE if decoding else _PREFILL_TILE
    if keys.dtype == torch.float32:
        tile = _FLOAT32_TILE
    most = min((blocks.shape[1] + 1) * block_size, most_entries(keys, tokens))
    segments = cdiv(most, SEGMENT)
    best = Shortlists.empty(segments, count, top_k, queries.device)
    scores = best.scores.new_empty((count, segments * SEGMENT))
    last_place = best.entries.new_empty(count)
    shape = {"RATIO": ratio, "OLDER": blocks.shape[1], "SIZE": block_size, "TOP_K": top_k}

    queries = prepare_queries(queries, keys, frequencies, tokens, with_hadamard=False)
    _score_kernel[(count, min(cdiv(most, tile.keys), cdiv(tile.programs, count)))](
        queries, head_weights, head_weights.stride(0), keys, keys.stride(0), keys.stride(1), blocks, blocks.stride(0),
        tokens.positions, tokens.lanes, tokens.page_table, tokens.page_table.stride(0), scores, scores.shape[1],
        last_place, **shape, PAGE_ROWS=keys.shape[1], HEADS=heads, WIDTH=width,
        HEAD_BLOCK=block_for(heads), BLOCK=next_power_of_2(width), KEYS=tile.keys,
        num_warps=tile.warps, num_stages=1, launch_pdl=starts_early(),
    )  # fmt: skip
    keep_best(best, scores, 0, last_place, 1, decoding)
    _renumber_kernel[(count,)](
        best.entries, blocks, blocks.stride(0), tokens.positions, **shape, TOP_K_BLOCK=next_power_of_2(top_k),
        launch_pdl=starts_early(),
    )  # fmt: skip
    return best.entries[0]


@triton.jit
def _visible_and_newest(position: tl.tensor, RATIO: tl.constexpr, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    visible = (position + 1) // RATIO
    return visible, tl.maximum(visible - 1, 0) // SIZE


@triton.jit
def _entry_numbers(
    places: tl.tensor, blocks: tl.tensor, newest: tl.tensor, OLDER: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Of the candidates at these places in a token's list: the entries of its older `blocks`, then the newest's."""
    is_older = (places >= 0) & (places // SIZE < tl.minimum(newest, OLDER))
    block = tl.where(is_older, tl.load(blocks + places // SIZE, is_older, 0), newest)
    # From a sum, Triton 3.6 concludes that all of a block's rows are aligned like its first, and loads them too widely.
    return (block * SIZE) | (places % SIZE)


@triton.jit(do_not_specialize=["first"], do_not_specialize_on_alignment=["positions"])
def _reduce_kernel(
    scores: tl.tensor, first: int, span: int, positions: tl.tensor, block_scores: tl.tensor, block_span: int,
    last_older: tl.tensor, RATIO: tl.constexpr, SIZE: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """The best score of each older block among a token's scores, which are those of entries `first` onward."""
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    _, newest = _visible_and_newest(tl.load(positions + token), RATIO, SIZE)
    tl.store(last_older + token, newest - 1)
    block_scores += token * block_span + first // SIZE % block_span
    end = tl.minimum(newest - first // SIZE, span // SIZE)
    for offset in range(tl.program_id(1) * BLOCKS, end, tl.num_programs(1) * BLOCKS):
        blocks = offset + tl.arange(0, BLOCKS)
        members = tl.load(scores + token * span + blocks[:, None] * SIZE + tl.arange(0, SIZE)[None, :])
        tl.store(block_scores + blocks, tl.max(members, 1))


@triton.jit(
    do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["blocks", "positions", "lanes", "page_table"]
)
def _score_kernel(
    queries: tl.tensor, head_weights: tl.tensor, weight_stride: int, keys: tl.tensor, page_stride: int, row_stride: int,
    blocks: tl.tensor, blocks_stride: int, positions: tl.tensor, lanes: tl.tensor, page_table: tl.tensor,
    table_stride: int, scores: tl.tensor, span: int, last_place: tl.tensor, RATIO: tl.constexpr, OLDER: tl.constexpr,
    SIZE: tl.constexpr, TOP_K: tl.constexpr, PAGE_ROWS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One token against every so many tiles of its candidates."""
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    visible, newest = _visible_and_newest(tl.load(positions + token), RATIO, SIZE)
    count = visible - tl.maximum(newest - OLDER, 0) * SIZE
    tl.store(last_place + token, count - 1)
    table = page_table + tl.load(lanes + token).to(tl.int64) * table_stride
    query, weights = load_query(queries, head_weights, weight_stride, token, HEADS, WIDTH, HEAD_BLOCK, BLOCK)
    end = tl.where(count > TOP_K, count, 0)
    for offset in range(tl.program_id(1) * KEYS, end, tl.num_programs(1) * KEYS):
        places = offset + tl.arange(0, KEYS)
        numbers = _entry_numbers(places, blocks + token * blocks_stride, newest, OLDER, SIZE)
        rows = page_rows(keys, page_stride, row_stride, table, numbers, places < end, PAGE_ROWS)
        tl.store(
            scores + token * span + places, score_tile(read_keys(rows, places < end, WIDTH, BLOCK), query, weights)
        )


@triton.jit(do_not_specialize_on_alignment=["blocks", "positions"])
def _renumber_kernel(
    selected: tl.tensor, blocks: tl.tensor, blocks_stride: int, positions: tl.tensor, RATIO: tl.constexpr,
    OLDER: tl.constexpr, SIZE: tl.constexpr, TOP_K: tl.constexpr, TOP_K_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    _, newest = _visible_and_newest(tl.load(positions + token), RATIO, SIZE)
    choices = tl.arange(0, TOP_K_BLOCK)
    selected += token * TOP_K + choices
    places = tl.load(selected, choices < TOP_K, -1)
    numbers = _entry_numbers(places, blocks + token * blocks_stride, newest, OLDER, SIZE)
    tl.debug_barrier()  # several threads may hold one choice, and must all read it first
    tl.store(selected, numbers, places >= 0)
