"""Attention over a sliding window and compressed entries, where one vector is both key and value for all heads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention.cache_rows import load_vectors, paged_rows, store_vectors, tail_of
from gpu_attention.attention.operands import computed_once
from gpu_attention.attention.rings import recall, recalled_rows
from gpu_attention.attention.rotary import rotate_tail, rotated, tail_frequencies
from gpu_attention.attention.row_codec import PART, fetch_vectors, load_parts, page_rows, unpack_vectors
from gpu_attention.attention.softmax import (
    LOG2_E,
    MOST_SPLITS,
    NO_SCORE,
    close_split,
    join_splits,
    softmax_step,
    split_scratch,
)
from gpu_attention.attention.top_entries import top_entries_twin
from gpu_attention.card import HOPPER, await_inputs, block_for, capability
from gpu_attention.checks.inputs import RandomInputs, page_count
from gpu_attention.dense.norm import rms
from gpu_attention.kernels import ROUNDING, Arguments, Check, kernel
from gpu_attention.sizes import cdiv
from gpu_attention.tokens import FEW_TOKENS, PAGE_TOKENS, Tokens


class _Tile(NamedTuple):
    heads: int
    keys: int
    warps: int


_TILE = _Tile(16, 32, 4)
_HOPPER_PREFILL_TILE = _Tile(64, 32, 8)  # on other cards its products are done twice, and it spills
_FLOAT32_TILE = _Tile(16, 16, 8)
_DECODE_PROGRAMS = 256  # keys are split until there are about this many
_WIDEST = 512
_CHECKED_ENTRIES = 1500  # more than a tile for each split


@dataclass(frozen=True)
class Memory:
    """What the tokens may attend to, as rows in the formats of the kernel that reads it."""

    window: int
    fresh: Tensor  # [T, row]
    ring: Tensor  # [lanes, length, row]
    entries: Tensor | None = None  # [pages, PAGE_TOKENS / ratio, row]
    selected: Tensor | None = None  # as `select_entries` gives them; without it, every complete block's entry
    sees_ahead: bool = False  # whether each token's window ends with its run's last token, and not with itself


def sparse_attention_twin(
    queries: Tensor, memory: Memory, sinks: Tensor, eps: float, frequencies: Tensor, tokens: Tokens
) -> Tensor:
    """queries [T, H, d] may be part of wider rows. They get a norm and RoPE here; the result's RoPE is undone."""
    load = partial(load_vectors, width=queries.shape[2], rotary=2 * len(frequencies))
    return attend_plainly(rms(queries, eps), memory, sinks, frequencies, tokens, load, load).to(queries.dtype)


def attend_plainly(
    queries: Tensor, memory: Memory, sinks: Tensor, frequencies: Tensor, tokens: Tokens,
    load_window: Callable[[Tensor], Tensor], load_entries: Callable[[Tensor], Tensor],
) -> Tensor:  # fmt: skip
    """In float32, for the twins. The two functions make vectors of stored rows."""
    width = queries.shape[2]
    device = queries.device
    queries = rotate_tail(queries, tokens.positions, frequencies)
    out = torch.empty_like(queries)
    for run in tokens.runs:
        positions = tokens.positions[run.span, None]
        first = max(run.start - memory.window + 1, 0)
        rows = recall(memory.ring, memory.fresh, run, first)
        newest = torch.full_like(positions, run.end - 1) if memory.sees_ahead else positions
        age = newest - torch.arange(first, run.end, device=device)
        allowed = (age >= 0) & (age < memory.window)
        vectors = load_window(rows[allowed.any(0)])
        if memory.entries is not None:
            ratio = PAGE_TOKENS // memory.entries.shape[1]
            count = run.end // ratio
            if memory.selected is None:
                chosen = torch.arange(count, device=device) < (positions + 1) // ratio
            else:
                chosen = allowed.new_zeros(len(positions), count + 1)
                chosen = chosen.scatter_(1, memory.selected[run.span].long() + 1, True)[:, 1:]
            rows = paged_rows(memory.entries, tokens.page_table, run, count)
            vectors = torch.cat([vectors, load_entries(rows[chosen.any(0)])])
            allowed = torch.cat([allowed, chosen], 1)
        needed = allowed.any(0)
        scores = (queries[run.span] @ vectors.T * width**-0.5).masked_fill(~allowed[:, None, needed], -torch.inf)
        weights = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], 2).softmax(2)
        out[run.span] = weights[..., :-1] @ vectors
    return rotate_tail(out, -tokens.positions, frequencies)


def _examples(
    random: RandomInputs, queries: Tensor, memory: Memory, sinks: Tensor, eps: float, frequencies: Tensor,
    tokens: Tokens,
) -> Iterator[Arguments]:  # fmt: skip
    width = queries.shape[2]
    rotary = 2 * len(frequencies)

    def vectors(*shape: int) -> Tensor:
        tail = tail_of(memory.fresh, width, rotary)
        return store_vectors(random.normal(*shape, width), rotary, memory.fresh.dtype, tail)

    own, batch = example_memory(random, memory, tokens, vectors, vectors)
    yield random.like(queries), own, heavy_sinks(random, sinks), eps, frequencies, batch


def example_memory(
    random: RandomInputs, memory: Memory, tokens: Tokens, window_rows: Callable[..., Tensor],
    entry_rows: Callable[..., Tensor],
) -> tuple[Memory, Tokens]:  # fmt: skip
    """A ring that has wrapped round, and entries on many pages. The two functions make random rows in a given shape."""
    ratio = 1 if memory.entries is None else PAGE_TOKENS // memory.entries.shape[1]
    batch = random.tokens_like(tokens, ratio * _CHECKED_ENTRIES, prefill_tokens=len(tokens))
    own = replace(memory, fresh=window_rows(len(batch)), ring=window_rows(len(batch.page_table), memory.ring.shape[1]))
    if memory.entries is not None:
        own = replace(own, entries=entry_rows(page_count(batch), memory.entries.shape[1]))
    if memory.selected is not None:
        scores = random.normal(len(batch), _CHECKED_ENTRIES)
        own = replace(own, selected=top_entries_twin(scores, (batch.positions + 1) // ratio, memory.selected.shape[1]))
    return own, batch


def heavy_sinks(random: RandomInputs, sinks: Tensor) -> Tensor:
    """Each weighs as much as hundreds of keys."""
    return random.like(sinks) + 6


def choose_tile(queries: Tensor) -> _Tile:
    count, heads, _ = queries.shape
    tile = _HOPPER_PREFILL_TILE if capability() == HOPPER and count > FEW_TOKENS else _TILE
    if queries.dtype == torch.float32:
        tile = _FLOAT32_TILE
    return tile._replace(heads=min(tile.heads, block_for(heads)))


def make_outputs(queries: Tensor, tile: _Tile, key_tiles: int) -> tuple[Tensor, Tensor | None, int]:
    """The result, or in decode the scratch of `join_splits`, and among how many programs a token's keys are split."""
    count, heads, _ = queries.shape
    if count > FEW_TOKENS:
        return queries.new_empty(queries.shape), None, 1
    splits = min(cdiv(_DECODE_PROGRAMS, count * cdiv(heads, tile.heads)), MOST_SPLITS, key_tiles)
    return *split_scratch(queries, heads, splits), splits


@kernel(sparse_attention_twin, Check(examples=_examples, tolerance=ROUNDING))
def sparse_attention(
    queries: Tensor, memory: Memory, sinks: Tensor, eps: float, frequencies: Tensor, tokens: Tokens
) -> Tensor:
    count, heads, width = queries.shape
    rotary = 2 * len(frequencies)
    if width > _WIDEST or rotary > PART.value:
        raise ValueError(
            f"heads may have up to {_WIDEST} channels, {PART.value} of them rotary, not {width} and {rotary}"
        )
    tile = choose_tile(queries)
    entries = memory.entries
    selected = memory.selected
    chosen = 0 if selected is None else selected.shape[1]
    page_stride, row_stride, page_entries = (0, 0, 0) if entries is None else (*entries.stride()[:2], entries.shape[1])
    is_bounded = entries is None or selected is not None
    key_tiles = cdiv(memory.window + chosen, tile.keys) if is_bounded else MOST_SPLITS
    out, log_sums, splits = make_outputs(queries, tile, key_tiles)
    # Neither this kernel nor the join starts early: that makes a batch of eight tokens a quarter slower.
    _attend_kernel[(count, cdiv(heads, tile.heads), splits)](
        queries, queries.stride(0), queries.stride(1), memory.fresh, memory.fresh.stride(0), memory.ring,
        memory.ring.stride(0), memory.ring.stride(1), entries, page_stride, row_stride, selected, sinks, eps,
        frequencies, tokens.positions, tokens.starts, tokens.ends if memory.sees_ahead else None, tokens.lanes,
        tokens.page_table, tokens.page_table.stride(0), out, log_sums,
        WINDOW=memory.window, LENGTH=memory.ring.shape[1], PAGE_ROWS=page_entries,
        RATIO=PAGE_TOKENS // max(page_entries, 1), SELECTED=chosen, HEADS=heads, WIDTH=width, ROTARY=rotary,
        TAIL_BYTES=tail_of(memory.fresh, width, rotary).itemsize,
        HEAD_BLOCK=tile.heads, KEYS=tile.keys, num_warps=tile.warps, num_stages=1,
    )  # fmt: skip
    return out if log_sums is None else join_splits(out, log_sums, sinks, frequencies, tokens.positions)


@triton.jit(
    do_not_specialize=["table_stride"],
    do_not_specialize_on_alignment=["positions", "starts", "ends", "lanes", "page_table"],
)
def _attend_kernel(
    queries: tl.tensor, query_stride: int, head_stride: int, fresh: tl.tensor, fresh_stride: int, ring: tl.tensor,
    lane_stride: int, ring_stride: int, entries: tl.tensor, page_stride: int, row_stride: int, selected: tl.tensor,
    sinks: tl.tensor, eps: float, frequencies: tl.tensor, positions: tl.tensor, starts: tl.tensor, ends: tl.tensor,
    lanes: tl.tensor, page_table: tl.tensor, table_stride: int, out: tl.tensor, log_sums: tl.tensor,
    WINDOW: tl.constexpr, LENGTH: tl.constexpr, PAGE_ROWS: tl.constexpr, RATIO: tl.constexpr, SELECTED: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROTARY: tl.constexpr, TAIL_BYTES: tl.constexpr, HEAD_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Some heads of one token, over every `splits`th tile of its keys. Each tile is fetched a step ahead."""
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    position = tl.load(positions + token)
    start = tl.load(starts + token)
    lane = tl.load(lanes + token).to(tl.int64)
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    query_rows = (queries + token * query_stride + heads * head_stride)[:, None]
    present = (heads < HEADS)[:, None]
    query = load_parts(query_rows, query_rows + (WIDTH - ROTARY), present, WIDTH, ROTARY)
    pair_frequencies = tail_frequencies(frequencies, PART, ROTARY, ROTARY)

    fresh_run = fresh + (token - position + start) * fresh_stride
    window = (start, fresh_run, fresh_stride, ring + lane * lane_stride, ring_stride)
    history = None
    key_count = WINDOW
    newest = position
    if ends is not None:
        newest = tl.load(ends + token) - 1
    if entries is not None:
        history = (entries, page_stride, row_stride, page_table + lane * table_stride)
        key_count += (position + 1) // RATIO
    if selected is not None:
        selected = selected + token * SELECTED
        key_count = tl.minimum(key_count, WINDOW + SELECTED)
    places = split * KEYS + tl.arange(0, KEYS)
    rows, wanted = _key_rows(places, key_count, newest, window, history, selected, WINDOW, LENGTH, PAGE_ROWS)
    stored, exponents = fetch_vectors(rows, wanted, WIDTH, ROTARY, TAIL_BYTES)
    query = _normed_and_rotated(query, eps, position, pair_frequencies, WIDTH)

    max_score = tl.full((HEAD_BLOCK,), NO_SCORE, tl.float32)
    exp_sum = tl.zeros((HEAD_BLOCK,), tl.float32)
    sums = [tl.zeros(part.shape, tl.float32) for part in query]
    for first in range(split * KEYS, key_count, splits * KEYS):
        places = first + tl.arange(0, KEYS)
        vectors = unpack_vectors(stored, exponents, query[0].dtype)
        following = places + splits * KEYS
        rows, wanted = _key_rows(following, key_count, newest, window, history, selected, WINDOW, LENGTH, PAGE_ROWS)
        stored, exponents = fetch_vectors(rows, wanted, WIDTH, ROTARY, TAIL_BYTES)
        sums, max_score, exp_sum = attend_tile(
            query, vectors, _is_key(places, key_count, newest, WINDOW), sums, max_score, exp_sum
        )

    out_rows = (token * HEADS + heads) * splits + split
    if log_sums is None:
        factor = 1 / (exp_sum + tl.exp2(tl.load(sinks + heads, heads < HEADS, 0.0) * LOG2_E - max_score))[:, None]
        tail = rotated(sums[len(sums) - 1] * factor, -position, pair_frequencies)
    else:
        factor, log_sum = close_split(max_score, exp_sum)
        tl.store(log_sums + out_rows, log_sum, heads < HEADS)
        tail = sums[len(sums) - 1] * factor
    columns = tl.arange(0, PART)[None, :]
    targets = out + out_rows[:, None] * WIDTH + columns
    for part in tl.static_range(len(sums) - 1):
        tl.store(targets + part * PART, sums[part] * factor, present & (columns + part * PART < WIDTH - ROTARY))
    tl.store(targets + (WIDTH - ROTARY), tail, present & (columns < ROTARY))


@triton.jit
def _is_key(places: tl.tensor, key_count: tl.tensor, position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """A token's keys are its window, newest first, and then its entries."""
    return (places < key_count) & ((places >= WINDOW) | (places <= position))


@triton.jit
def _key_rows(
    places: tl.tensor, key_count: tl.tensor, position: tl.tensor, window: tl.tuple, history: tl.tuple,
    selected: tl.tensor, WINDOW: tl.constexpr, LENGTH: tl.constexpr, PAGE_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    rows = recalled_rows(position - places, *window, LENGTH)
    if history is not None:
        numbers = places - WINDOW
        is_entry = (places >= WINDOW) & (places < key_count)
        if selected is not None:
            numbers = tl.load(selected + numbers, is_entry, 0)
        rows = tl.where(is_entry, page_rows(*history, numbers, is_entry, PAGE_ROWS), rows)
    return rows, _is_key(places, key_count, position, WINDOW)


@triton.jit
def _normed_and_rotated(
    parts: tl.tuple, eps: float, position: tl.tensor, pair_frequencies: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """Normed vectors are small, so float16 can stand in for bfloat16. It is finer, and FP8 expands to it directly."""
    TYPE: tl.constexpr = tl.float32 if parts[0].dtype == tl.float32 else tl.float16
    squares = tl.zeros(parts[0].shape, tl.float32)
    for part in tl.static_range(len(parts)):
        squares += parts[part].to(tl.float32) * parts[part].to(tl.float32)
    factor = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / WIDTH + eps) * (WIDTH**-0.5 * LOG2_E)
    query: tl.tuple = ()
    for part in tl.static_range(len(parts)):
        values = parts[part].to(tl.float32) * factor
        query += (
            computed_once((rotated(values, position, pair_frequencies) if part == len(parts) - 1 else values).to(TYPE)),
        )
    return query


@triton.jit
def attend_tile(
    query: tl.tuple, vectors: tl.tuple, wanted: tl.tensor, sums: tl.tuple, max_score: tl.tensor, exp_sum: tl.tensor
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    scores = tl.zeros((max_score.shape[0], wanted.shape[0]), tl.float32)
    for part in tl.static_range(len(query)):
        scores = tl.dot(query[part], tl.trans(vectors[part]), scores, input_precision="ieee")
    exps, rescale, max_score, exp_sum = softmax_step(
        tl.where(wanted[None, :], scores, -float("inf")), max_score, exp_sum
    )
    exps = exps.to(query[0].dtype)
    updated: tl.tuple = ()
    for part in tl.static_range(len(query)):
        updated += (tl.dot(exps, vectors[part], sums[part] * rescale, input_precision="ieee"),)
    return updated, max_score, exp_sum
