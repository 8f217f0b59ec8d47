"""What sparse attention stores: a window row for each token, and an entry pooled from each block of tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention.cache_rows import load_keys, load_vectors, store_keys, store_vectors, tail_of, vector_row
from gpu_attention.attention.rings import recall, recalled_rows
from gpu_attention.attention.rotary import rotate_tail, rotated, tail_frequencies
from gpu_attention.attention.row_codec import page_rows, write_key, write_vector
from gpu_attention.attention.scaled_codec import write_fp8_row
from gpu_attention.attention.scaled_rows import fp8_row, load_fp8_rows, store_fp8_rows
from gpu_attention.card import await_inputs, starts_early
from gpu_attention.checks.differences import share_of_other_codes
from gpu_attention.checks.inputs import RandomInputs, page_count
from gpu_attention.dense.norm import normed, rms
from gpu_attention.kernels import Arguments, Check, kernel
from gpu_attention.sizes import cdiv, next_power_of_2
from gpu_attention.tokens import FEW_TOKENS, PAGE_TOKENS, Tokens

_POOLED_ROWS = 16  # at a time


@dataclass(frozen=True)
class Compressor:
    """With overlap, a token's channels come in two halves: the first serves the next block, the second its own."""

    position_bias: Tensor  # float32 [ratio, width], or [ratio, 2 width] with overlap
    norm: Tensor  # float32 [width]
    eps: float
    makes_keys: bool  # the indexer's keys rather than attention's vectors


def window_rows_twin(
    x: Tensor, norm: Tensor, eps: float, frequencies: Tensor, tokens: Tokens, dtype: torch.dtype, all_fp8: bool = False
) -> Tensor:
    """x [T, d], perhaps a range of a wider tensor's columns, after its norm and RoPE, as rows of `dtype`.

    Packed rows are those of `cache_rows`, or with `all_fp8` those of `scaled_rows`.
    """
    vectors = rotate_tail(rms(x, eps) * norm, tokens.positions, frequencies)
    if all_fp8:
        return store_fp8_rows(vectors, dtype)
    return store_vectors(vectors, 2 * len(frequencies), dtype, x.dtype)


def compress_twin(
    fresh: Tensor, ring: Tensor, weights: Compressor, frequencies: Tensor, tokens: Tokens, pages: Tensor
) -> None:
    """Write an entry to `pages` [pages, PAGE_TOKENS / ratio, row] for each block that these tokens complete.

    A row of `fresh` or `ring` is float32: a token's values, then their scores. Both may be ranges of wider rows.
    """
    ratio = len(weights.position_bias)
    width = len(weights.norm)
    overlaps = weights.position_bias.shape[1] > width
    for run in tokens.runs:
        first, last = run.start // ratio, run.end // ratio
        if first == last:
            continue
        oldest = max(first - 1, 0) if overlaps else first
        blocks = recall(ring, fresh, run, oldest * ratio)[: (last - oldest) * ratio].unflatten(0, (-1, ratio))
        values, scores = blocks.chunk(2, -1)
        scores = scores + weights.position_bias
        if overlaps:
            values = _with_previous_block(values, 0)
            scores = _with_previous_block(scores, -torch.inf)
        pooled = (scores.softmax(1) * values).sum(1)[first - oldest :]
        numbers = torch.arange(first, last, device=fresh.device)
        entries = rotate_tail(rms(pooled, weights.eps) * weights.norm, numbers * ratio, frequencies)
        if weights.makes_keys:
            rows = store_keys(entries, pages.dtype)
        else:
            rotary = 2 * len(frequencies)
            rows = store_vectors(entries, rotary, pages.dtype, tail_of(pages, width, rotary))
        pages[tokens.page_table[run.lane, numbers // pages.shape[1]], numbers % pages.shape[1]] = rows


def _with_previous_block(blocks: Tensor, missing: float) -> Tensor:
    for_next, own = blocks.chunk(2, -1)
    return torch.cat([torch.cat([torch.full_like(own[:1], missing), for_next[:-1]]), own], 1)


def _window_examples(
    random: RandomInputs, x: Tensor, norm: Tensor, eps: float, frequencies: Tensor, tokens: Tokens, dtype: torch.dtype,
    all_fp8: bool,
) -> Iterator[Arguments]:  # fmt: skip
    """RoPE's angles at a million tokens."""
    batch = random.tokens_like(tokens, 1_000_000)
    yield random.like(x, len(batch)), norm, eps, frequencies, batch, dtype, all_fp8


def _unpack_window(
    rows: Tensor, x: Tensor, norm: Tensor, eps: float, frequencies: Tensor, tokens: Tokens, dtype: torch.dtype,
    all_fp8: bool,
) -> Tensor:  # fmt: skip
    return load_fp8_rows(rows, len(norm)) if all_fp8 else load_vectors(rows, len(norm), 2 * len(frequencies))


def _compress_examples(
    random: RandomInputs, fresh: Tensor, ring: Tensor, weights: Compressor, frequencies: Tensor, tokens: Tokens,
    pages: Tensor,
) -> Iterator[Arguments]:  # fmt: skip
    """Runs that complete blocks which began in the ring."""
    batch = random.tokens_like(tokens, 32 * PAGE_TOKENS, prefill_tokens=2 * PAGE_TOKENS + 45)
    own_ring = random.normal(len(batch.page_table), *ring.shape[1:])
    own_weights = replace(weights, position_bias=random.like(weights.position_bias))
    own_pages = pages.new_zeros(page_count(batch), *pages.shape[1:])
    yield random.like(fresh, len(batch)), own_ring, own_weights, frequencies, batch, own_pages


def _unpack_entries(
    rows: Tensor, fresh: Tensor, ring: Tensor, weights: Compressor, frequencies: Tensor, *_: Any
) -> Tensor:
    width = len(weights.norm)
    return load_keys(rows, width) if weights.makes_keys else load_vectors(rows, width, 2 * len(frequencies))


STORED_ROWS = Check(difference=share_of_other_codes, tolerance=0.002)


@kernel(window_rows_twin, replace(STORED_ROWS, examples=_window_examples, unpack=_unpack_window))
def window_rows(
    x: Tensor, norm: Tensor, eps: float, frequencies: Tensor, tokens: Tokens, dtype: torch.dtype, all_fp8: bool = False
) -> Tensor:
    width = len(norm)
    rotary = 2 * len(frequencies)
    packed = dtype == torch.uint8
    row_type, length = fp8_row(width, packed) if all_fp8 else vector_row(width, rotary, packed, x.dtype)
    rows = x.new_empty((len(x), length), dtype=row_type)
    _window_kernel[(len(x),)](
        x, x.stride(0), norm, eps, frequencies, tokens.positions, rows, length, width, rotary,
        next_power_of_2(width), all_fp8, launch_pdl=starts_early(),
    )  # fmt: skip
    return rows


@kernel(
    compress_twin,
    replace(STORED_ROWS, writes="pages", paged=True, examples=_compress_examples, unpack=_unpack_entries),
)
def compress(
    fresh: Tensor, ring: Tensor, weights: Compressor, frequencies: Tensor, tokens: Tokens, pages: Tensor
) -> None:
    ratio, channels = weights.position_bias.shape
    width = len(weights.norm)
    block = next_power_of_2(width)
    step = 1 if len(tokens) <= FEW_TOKENS else ratio
    _compress_kernel[(cdiv(len(tokens), step),)](
        fresh, fresh.stride(0), ring, ring.stride(0), ring.stride(1), weights.position_bias, weights.norm, weights.eps,
        frequencies, tokens.positions, tokens.starts, tokens.ends, tokens.lanes, tokens.page_table,
        tokens.page_table.stride(0), pages, pages.stride(0), pages.stride(1), step, RATIO=ratio,
        SPAN=ratio * channels // width, LENGTH=ring.shape[1], PAGE_ROWS=pages.shape[1], MAKES_KEYS=weights.makes_keys,
        WIDTH=width, ROTARY=2 * len(frequencies), BLOCK=block, ROWS=min(ratio * channels // width, _POOLED_ROWS),
        TAIL_BYTES=tail_of(pages, width, 2 * len(frequencies)).itemsize,
        num_warps=min(max(block // 128, 1), 8), launch_pdl=starts_early(),
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _window_kernel(
    x: tl.tensor, x_stride: int, norm: tl.tensor, eps: float, frequencies: tl.tensor, positions: tl.tensor,
    rows: tl.tensor, row_stride: int, WIDTH: tl.constexpr, ROTARY: tl.constexpr, BLOCK: tl.constexpr,
    ALL_FP8: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    position = tl.load(positions + token)
    pair_frequencies = tail_frequencies(frequencies, BLOCK, WIDTH, ROTARY)
    norm_weights = tl.load(norm + columns, columns < WIDTH, 0.0)
    vector = tl.load(x + token * x_stride + columns, columns < WIDTH, 0.0).to(tl.float32)
    vector = rotated(normed(vector, eps, WIDTH) * norm_weights, position, pair_frequencies)
    if ALL_FP8:
        write_fp8_row(rows + token * row_stride, vector, WIDTH)
    else:
        write_vector(rows + token * row_stride, vector, WIDTH, ROTARY, x.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit(
    do_not_specialize=["table_stride", "step"],
    do_not_specialize_on_alignment=["positions", "starts", "ends", "lanes", "page_table"],
)
def _compress_kernel(
    fresh: tl.tensor, fresh_stride: int, ring: tl.tensor, lane_stride: int, ring_stride: int, bias: tl.tensor,
    norm: tl.tensor, eps: float, frequencies: tl.tensor, positions: tl.tensor, starts: tl.tensor, ends: tl.tensor,
    lanes: tl.tensor, page_table: tl.tensor, table_stride: int, pages: tl.tensor, page_stride: int, row_stride: int,
    step: int, RATIO: tl.constexpr, SPAN: tl.constexpr, LENGTH: tl.constexpr, PAGE_ROWS: tl.constexpr,
    MAKES_KEYS: tl.constexpr, WIDTH: tl.constexpr, ROTARY: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
    TAIL_BYTES: tl.constexpr,
) -> None:  # fmt: skip
    """A program for every `step` tokens makes the entry, if any, that ends among them. It pools SPAN tokens."""
    await_inputs()
    CHANNELS: tl.constexpr = SPAN // RATIO * WIDTH
    token = tl.program_id(0).to(tl.int64) * step
    position = tl.load(positions + token)
    start = tl.load(starts + token)
    lane = tl.load(lanes + token).to(tl.int64)
    number = position // RATIO
    block_end = (number + 1) * RATIO
    if block_end > tl.minimum(position + step, tl.load(ends + token)):
        return
    row = page_rows(pages, page_stride, row_stride, page_table + lane * table_stride, number, True, PAGE_ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    norm_weights = tl.load(norm + columns, columns < WIDTH, 0.0)
    pair_frequencies = tail_frequencies(frequencies, BLOCK, WIDTH, ROTARY)
    fresh_run = fresh + (token - position + start) * fresh_stride
    lane_ring = ring + lane * lane_stride

    max_score = tl.full((1, BLOCK), -1e30, tl.float32)
    exp_sum = tl.zeros((1, BLOCK), tl.float32)
    pooled = tl.zeros((1, BLOCK), tl.float32)
    for first in range(0, SPAN, ROWS):
        places = first + tl.arange(0, ROWS)[:, None]
        wanted = block_end - SPAN + places
        channels = places // RATIO * WIDTH + columns
        sources = recalled_rows(wanted, start, fresh_run, fresh_stride, lane_ring, ring_stride, LENGTH) + channels
        inside = (wanted >= 0) & (columns < WIDTH)
        values = tl.load(sources, inside, 0.0)
        scores = tl.load(sources + CHANNELS, inside, 0.0)
        scores += tl.load(bias + places % RATIO * CHANNELS + channels, inside, 0.0)
        scores = tl.where(wanted >= 0, scores, -float("inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 0, keep_dims=True))
        exps = tl.exp(scores - new_max)
        rescale = tl.exp(max_score - new_max)
        exp_sum = exp_sum * rescale + tl.sum(exps, 0, keep_dims=True)
        pooled = pooled * rescale + tl.sum(exps * values, 0, keep_dims=True)
        max_score = new_max

    entry = rotated(normed(pooled / exp_sum, eps, WIDTH) * norm_weights, number * RATIO, pair_frequencies)
    if MAKES_KEYS:
        write_key(row, entry, WIDTH)
    else:
        write_vector(row, entry, WIDTH, ROTARY, TAIL_BYTES)
