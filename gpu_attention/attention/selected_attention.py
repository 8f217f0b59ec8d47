"""V4.1's attention: as `sparse_attention`, but queries get no norm, and window rows and entries differ in format."""

from collections.abc import Iterator
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention.operands import computed_once
from gpu_attention.attention.rings import recalled_rows
from gpu_attention.attention.rotary import rotated, tail_frequencies
from gpu_attention.attention.row_codec import PART, page_rows
from gpu_attention.attention.scaled_codec import (
    fetch_fp4_rows,
    fetch_fp8_rows,
    load_in_parts,
    unpack_fp4_rows,
    unpack_fp8_rows,
)
from gpu_attention.attention.scaled_rows import load_fp4_rows, load_fp8_rows, store_fp4_rows, store_fp8_rows
from gpu_attention.attention.softmax import LOG2_E, NO_SCORE, close_split, join_splits
from gpu_attention.attention.sparse_attention import (
    Memory,
    attend_plainly,
    attend_tile,
    choose_tile,
    example_memory,
    heavy_sinks,
    make_outputs,
)
from gpu_attention.card import await_inputs
from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.kernels import ROUNDING, Arguments, Check, kernel
from gpu_attention.sizes import cdiv, next_power_of_2
from gpu_attention.tokens import Tokens


def selected_attention_twin(
    queries: Tensor, memory: Memory, sinks: Tensor, frequencies: Tensor, tokens: Tokens
) -> Tensor:
    """queries [T, H, d] may be part of wider rows. They get RoPE here, and the result's is undone.

    The rows are those of `scaled_rows`. Of the entries, only the selected ones are attended.
    """
    loaders = (partial(load, width=queries.shape[2]) for load in (load_fp8_rows, load_fp4_rows))
    return attend_plainly(queries, memory, sinks, frequencies, tokens, *loaders).to(queries.dtype)


def _examples(
    random: RandomInputs, queries: Tensor, memory: Memory, sinks: Tensor, frequencies: Tensor, tokens: Tokens
) -> Iterator[Arguments]:
    def vectors(*shape: int) -> Tensor:
        """Neighbouring blocks differ in size, so that each needs its own scale."""
        blocks = random.normal(*shape, queries.shape[2] // 16, 16)
        return (blocks * 2.0 ** random.integers(-2, 2, *blocks.shape[:-1], 1)).flatten(-2)

    dtype = memory.fresh.dtype
    own, batch = example_memory(
        random,
        memory,
        tokens,
        window_rows=lambda *shape: store_fp8_rows(vectors(*shape), dtype),
        entry_rows=lambda *shape: store_fp4_rows(vectors(*shape), dtype),
    )
    yield random.like(queries), own, heavy_sinks(random, sinks), frequencies, batch


@kernel(selected_attention_twin, Check(examples=_examples, tolerance=ROUNDING))
def selected_attention(queries: Tensor, memory: Memory, sinks: Tensor, frequencies: Tensor, tokens: Tokens) -> Tensor:
    count, heads, width = queries.shape
    entries = memory.entries
    selected = memory.selected
    if (entries is None) != (selected is None):
        raise ValueError("entries and their selection must be given together")
    tile = choose_tile(queries)
    chosen, chosen_stride = (0, 0) if selected is None else (selected.shape[1], selected.stride(0))
    page_stride, row_stride, page_entries = (0, 0, 0) if entries is None else (*entries.stride()[:2], entries.shape[1])
    key_tiles = cdiv(memory.window, tile.keys) + cdiv(chosen, tile.keys)
    out, log_sums, splits = make_outputs(queries, tile, key_tiles)
    _attend_kernel[(count, cdiv(heads, tile.heads), splits)](
        queries, queries.stride(0), queries.stride(1), memory.fresh, memory.fresh.stride(0), memory.ring,
        memory.ring.stride(0), memory.ring.stride(1), entries, page_stride, row_stride, selected, chosen_stride, sinks,
        frequencies, tokens.positions, tokens.starts, tokens.ends if memory.sees_ahead else None, tokens.lanes,
        tokens.page_table, tokens.page_table.stride(0), out, log_sums, WINDOW=memory.window,
        LENGTH=memory.ring.shape[1], PAGE_ROWS=page_entries, SELECTED=chosen,
        SELECTED_BLOCK=next_power_of_2(chosen), HEADS=heads, WIDTH=width, ROTARY=2 * len(frequencies),
        HEAD_BLOCK=tile.heads, KEYS=tile.keys, num_warps=tile.warps, num_stages=1,
    )  # fmt: skip
    return out if log_sums is None else join_splits(out, log_sums, sinks, frequencies, tokens.positions)


@triton.jit(
    do_not_specialize=["table_stride"],
    do_not_specialize_on_alignment=["selected", "positions", "starts", "ends", "lanes", "page_table"],
)
def _attend_kernel(
    queries: tl.tensor, query_stride: int, head_stride: int, fresh: tl.tensor, fresh_stride: int, ring: tl.tensor,
    lane_stride: int, ring_stride: int, entries: tl.tensor, page_stride: int, row_stride: int, selected: tl.tensor,
    selected_stride: int, sinks: tl.tensor, frequencies: tl.tensor, positions: tl.tensor, starts: tl.tensor,
    ends: tl.tensor, lanes: tl.tensor, page_table: tl.tensor, table_stride: int, out: tl.tensor, log_sums: tl.tensor,
    WINDOW: tl.constexpr, LENGTH: tl.constexpr, PAGE_ROWS: tl.constexpr, SELECTED: tl.constexpr,
    SELECTED_BLOCK: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, ROTARY: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Some heads of one token, over every `splits`th tile of its entries, and then of its window.

    The entries' tiles are dealt from the first split on, and the window's from the last. Each is fetched a step ahead.
    """
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    step = splits * KEYS
    places = tl.arange(0, KEYS)
    position = tl.load(positions + token)
    start = tl.load(starts + token)
    lane = tl.load(lanes + token).to(tl.int64)
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    query = load_in_parts(queries + token * query_stride + heads * head_stride, heads < HEADS, WIDTH, PART)
    if entries is not None:
        selected += token * selected_stride
        history = (entries, page_stride, row_stride, page_table + lane * table_stride)
        codes, scales = _fetch_entries(split * KEYS + places, selected, history, SELECTED, PAGE_ROWS, WIDTH)
        choices = tl.arange(0, SELECTED_BLOCK)
        entry_count = tl.sum(tl.where(tl.load(selected + choices, choices < SELECTED, -1) >= 0, 1, 0))
    query = _scaled_and_rotated(query, position, frequencies, WIDTH, ROTARY)

    max_score = tl.full((HEAD_BLOCK,), NO_SCORE, tl.float32)
    exp_sum = tl.zeros((HEAD_BLOCK,), tl.float32)
    sums = [tl.zeros(part.shape, tl.float32) for part in query]
    if entries is not None:
        for first in range(split * KEYS, entry_count, step):
            vectors = unpack_fp4_rows(codes, scales, WIDTH, query[0].dtype)
            codes, scales = _fetch_entries(first + step + places, selected, history, SELECTED, PAGE_ROWS, WIDTH)
            is_key = first + places < entry_count
            sums, max_score, exp_sum = attend_tile(query, vectors, is_key, sums, max_score, exp_sum)

    newest = position
    if ends is not None:
        newest = tl.load(ends + token) - 1
    row_count = tl.minimum(newest + 1, WINDOW)
    fresh_run = fresh + (token - position + start) * fresh_stride
    window = (start, fresh_run, fresh_stride, ring + lane * lane_stride, ring_stride)
    first_age = (splits - 1 - split) * KEYS
    stored, exponents = _fetch_window(first_age + places, row_count, newest, window, LENGTH, WIDTH)
    for age in range(first_age, row_count, step):
        recent = unpack_fp8_rows(stored, exponents, WIDTH, query[0].dtype)
        stored, exponents = _fetch_window(age + step + places, row_count, newest, window, LENGTH, WIDTH)
        sums, max_score, exp_sum = attend_tile(query, recent, age + places < row_count, sums, max_score, exp_sum)

    out_rows = (token * HEADS + heads) * splits + split
    if log_sums is None:
        factor = 1 / (exp_sum + tl.exp2(tl.load(sinks + heads, heads < HEADS, 0.0) * LOG2_E - max_score))[:, None]
    else:
        factor, log_sum = close_split(max_score, exp_sum)
        tl.store(log_sums + out_rows, log_sum, heads < HEADS)
    columns = tl.arange(0, PART)[None, :]
    for part in tl.static_range(len(sums)):
        mean = sums[part] * factor
        if log_sums is None:
            mean = _rotated_part(mean, -position, frequencies, WIDTH - part * PART, ROTARY)
        inside = (heads < HEADS)[:, None] & (columns < WIDTH - part * PART)
        tl.store(out + out_rows[:, None] * WIDTH + part * PART + columns, mean, inside)


@triton.jit
def _fetch_entries(
    places: tl.tensor, selected: tl.tensor, history: tl.tuple, SELECTED: tl.constexpr, PAGE_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:  # fmt: skip
    numbers = tl.load(selected + places, places < SELECTED, -1)
    return fetch_fp4_rows(page_rows(*history, numbers, numbers >= 0, PAGE_ROWS), numbers >= 0, WIDTH)


@triton.jit
def _fetch_window(
    ages: tl.tensor, count: tl.tensor, newest: tl.tensor, window: tl.tuple, LENGTH: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    return fetch_fp8_rows(recalled_rows(newest - ages, *window, LENGTH), ages < count, WIDTH)


@triton.jit
def _rotated_part(
    part: tl.tensor, position: tl.tensor, frequencies: tl.tensor, REST: tl.constexpr, ROTARY: tl.constexpr
) -> tl.tensor:
    """RoPE on a part that begins REST channels before its vector's end, if it has rotary channels."""
    if REST - ROTARY < PART:
        part = rotated(part, position, tail_frequencies(frequencies, PART, REST, ROTARY))
    return part


@triton.jit
def _scaled_and_rotated(
    parts: tl.tuple, position: tl.tensor, frequencies: tl.tensor, WIDTH: tl.constexpr, ROTARY: tl.constexpr
) -> tl.tuple:
    """Queries are a product with a normed latent, so float16 holds them, as it does the rows that they meet."""
    TYPE: tl.constexpr = tl.float32 if parts[0].dtype == tl.float32 else tl.float16
    query: tl.tuple = ()
    for part in tl.static_range(len(parts)):
        values = parts[part].to(tl.float32) * (WIDTH**-0.5 * LOG2_E)
        query += (computed_once(_rotated_part(values, position, frequencies, WIDTH - part * PART, ROTARY).to(TYPE)),)
    return query
