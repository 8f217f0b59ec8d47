"""The KV cache of grouped-query attention, and what happens to heads on their way into it.

Pages are [pages, PAGE_TOKENS, row]. A token's row has its G keys and then its G values, or keys alone. Pages of uint8
hold FP8 (E4M3): a key divided by `scales[0]`, and a value by `scales[1]`. Without scales both are 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention.cache_rows import paged_rows
from gpu_attention.attention.rotary import rotate_by, rotated_pairs
from gpu_attention.attention.row_codec import page_rows
from gpu_attention.card import await_inputs, starts_early
from gpu_attention.checks.inputs import RandomInputs, page_count
from gpu_attention.dense.norm import rms
from gpu_attention.kernels import Arguments, Check, kernel
from gpu_attention.sizes import cdiv, next_power_of_2
from gpu_attention.tokens import PAGE_TOKENS, Run, Tokens

FP8_PAGES = torch.uint8
_LARGEST_FP8 = tl.constexpr(448.0)
_STORED_HEADS = 8  # by each program
_CHECKED_POSITION = 100_000


@dataclass(frozen=True)
class HeadTransform:
    """How H queries and G keys are made of their projections: a norm, and then RoPE.

    RoPE rotates the first channels of a head as two halves, one pair for each frequency.
    """

    queries: int
    keys: int
    frequencies: Tensor  # float32
    norm: Tensor | None = None  # float32 weights [H + G, d]
    eps: float = 0.0
    norm_over_all_heads: bool = False  # one statistic for all queries and one for all keys, instead of one a head
    gated: bool = False  # each query is followed by its output gate, which is passed over

    @property
    def first_key(self) -> int:
        """Among the projections' heads."""
        return 2 * self.queries if self.gated else self.queries


class RopeLags(NamedTuple):
    """How far the position by which a pair rotates lies behind its token's place in the sequence."""

    table: Tensor  # int32 [n, pairs], contiguous
    rows: Tensor  # int32 [T]: each token's row of it


def store_heads_twin(
    heads: Tensor, transform: HeadTransform, pages: Tensor, scales: Tensor | None, tokens: Tokens,
    lags: RopeLags | None = None,
) -> Tensor:  # fmt: skip
    """Put these tokens' keys and values in their pages, and give their queries [T, H, d].

    heads is [T, n, d]: queries, keys and any values. It may be a range of wider rows. FP8 saturates.
    """
    queries, keys, values = heads.float().tensor_split([transform.first_key, transform.first_key + transform.keys], 1)
    if transform.gated:
        queries = queries[:, ::2]
    both = torch.cat([_norm_twin(queries, transform), _norm_twin(keys, transform)], 1)
    if transform.norm is not None:
        both *= transform.norm
    pairs = len(transform.frequencies)
    low, high, nope = both.tensor_split([pairs, 2 * pairs], -1)
    positions = tokens.positions[:, None] if lags is None else tokens.positions[:, None] - lags.table[lags.rows]
    both = torch.cat([*rotate_by(low, high, positions.float()[:, None] * transform.frequencies), nope], -1)
    queries, keys = both.tensor_split([transform.queries], 1)

    if scales is not None:
        keys = keys / scales[0]
        values = values / scales[1]
    rows = torch.cat([keys, values], 1).flatten(1)
    if pages.dtype == FP8_PAGES:
        rows = rows.clamp(-_LARGEST_FP8.value, _LARGEST_FP8.value).to(torch.float8_e4m3fn).view(FP8_PAGES)
    page = tokens.page_table[tokens.lanes, tokens.positions // PAGE_TOKENS]
    pages[page, tokens.positions % PAGE_TOKENS] = rows.to(pages.dtype)
    return queries.to(heads.dtype).contiguous()


def _norm_twin(heads: Tensor, transform: HeadTransform) -> Tensor:
    if transform.norm is None:
        return heads
    if transform.norm_over_all_heads:
        return rms(heads.flatten(1), transform.eps).view(heads.shape)
    return rms(heads, transform.eps)


def as_floats(rows: Tensor, *_: Any) -> Tensor:
    """Of pages or their rows, without the scales."""
    return (rows.view(torch.float8_e4m3fn) if rows.dtype == FP8_PAGES else rows).float()


def read_keys_and_values(
    pages: Tensor, scales: Tensor | None, tokens: Tokens, run: Run, width: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """For the twins: each KV head's keys and values [run.end, d] of a run's sequence, as float32."""
    rows = paged_rows(pages, tokens.page_table, run, run.end).view(run.end, 2, -1, width)
    key_scale, value_scale = (1.0, 1.0) if scales is None else scales
    for head in rows.unbind(2):
        yield as_floats(head[:, 0]) * key_scale, as_floats(head[:, 1]) * value_scale


def random_pages(random: RandomInputs, tokens: Tokens, like: Tensor) -> Tensor:
    """Normal values in all the pages of these tokens' sequences."""
    shape = page_count(tokens), *like.shape[1:]
    if like.dtype != FP8_PAGES:
        return random.normal(*shape, dtype=like.dtype)
    return random.normal(*shape, dtype=torch.bfloat16).to(torch.float8_e4m3fn).view(FP8_PAGES)


def unlike_scales(scales: Tensor | None) -> Tensor | None:
    """Scales that a kernel cannot ignore or swap unnoticed, as it could a checkpoint's."""
    return None if scales is None else scales.new_tensor([0.75, 1.5])


def _examples(
    random: RandomInputs, heads: Tensor, transform: HeadTransform, pages: Tensor, scales: Tensor | None, tokens: Tokens,
    lags: RopeLags | None = None,
) -> Iterator[Arguments]:  # fmt: skip
    """Late positions, of which only the tokens' own pages exist. For FP8 also values beyond its range."""
    batch = random.tokens_like(tokens, _CHECKED_POSITION)
    own = batch.lanes, batch.positions // PAGE_TOKENS
    table = torch.zeros_like(batch.page_table)
    table[own] = 1 + batch.page_table[own].unique(return_inverse=True)[1].int()
    batch = replace(batch, page_table=table)
    if lags is not None:  # a model's own are zero until it sees a picture
        lags = RopeLags(random.like(lags.table), random.integers(0, len(lags.table), len(batch)))
    for gain in (1, 1000) if pages.dtype == FP8_PAGES else (1,):
        own_heads = random.like(heads, len(batch)).mul_(gain)
        yield own_heads, transform, random_pages(random, batch, pages), unlike_scales(scales), batch, lags


@kernel(store_heads_twin, Check(writes="pages", paged=True, examples=_examples, unpack=as_floats))
def store_heads(
    heads: Tensor, transform: HeadTransform, pages: Tensor, scales: Tensor | None, tokens: Tokens,
    lags: RopeLags | None = None,
) -> Tensor:  # fmt: skip
    count, all_heads, width = heads.shape
    stored = all_heads - transform.first_key
    if stored * width != pages.shape[2]:
        raise ValueError(f"{stored} heads of {width} channels do not fill a row of {pages.shape[2]}")
    queries = heads.new_empty((count, transform.queries, width))
    _store_kernel[(count, cdiv(transform.queries + stored, _STORED_HEADS))](
        heads, *heads.stride()[:2], transform.norm, float(transform.eps), transform.frequencies, queries, pages,
        *pages.stride()[:2], scales, tokens.positions, tokens.lanes, tokens.page_table, tokens.page_table.stride(0),
        *(lags or (None, None)), PAGE_ROWS=PAGE_TOKENS, QUERIES=transform.queries, KEYS=transform.keys, STORED=stored,
        SPACING=transform.first_key // transform.queries, OVER_ALL_HEADS=transform.norm_over_all_heads,
        PAIRS=len(transform.frequencies), WIDTH=width, BLOCK=next_power_of_2(width), HEAD_BLOCK=_STORED_HEADS,
        QUERY_BLOCK=next_power_of_2(transform.queries), KEY_BLOCK=next_power_of_2(transform.keys),
        launch_pdl=starts_early(),
    )  # fmt: skip
    return queries


@triton.jit
def _inverse_rms(
    first: tl.tensor, head_stride: int, eps: float, HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of all channels of so many heads."""
    heads = tl.arange(0, HEAD_BLOCK)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    x = tl.load(first + heads * head_stride + columns, (heads < HEADS) & (columns < WIDTH), 0.0).to(tl.float32)
    return tl.rsqrt(tl.sum(x * x) / (HEADS * WIDTH) + eps)


@triton.jit(
    do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["positions", "lanes", "page_table", "lag_rows"]
)
def _store_kernel(
    fresh: tl.tensor, token_stride: int, head_stride: int, norm: tl.tensor, eps: float, frequencies: tl.tensor,
    queries: tl.tensor, pages: tl.tensor, page_stride: int, row_stride: int, scales: tl.tensor, positions: tl.tensor,
    lanes: tl.tensor, page_table: tl.tensor, table_stride: int, lags: tl.tensor, lag_rows: tl.tensor,
    PAGE_ROWS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, STORED: tl.constexpr, SPACING: tl.constexpr,
    OVER_ALL_HEADS: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, QUERY_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """HEAD_BLOCK of a token's queries, keys and values. The queries lie SPACING heads apart."""
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    is_query = heads < QUERIES
    is_value = heads >= QUERIES + KEYS
    inside = (heads < QUERIES + STORED) & (columns < WIDTH)
    rotates = (heads < QUERIES + KEYS) & (columns < 2 * PAIRS)
    is_low = columns < PAIRS
    partners = tl.where(is_low, columns + PAIRS, columns - PAIRS)  # the other channel of each pair

    fresh += token * token_stride
    sources = fresh + (heads + tl.minimum(heads, QUERIES) * (SPACING - 1)) * head_stride
    x = tl.load(sources + columns, inside, 0.0).to(tl.float32)
    partner = tl.load(sources + partners, rotates, 0.0).to(tl.float32)
    position = tl.load(positions + token)
    table = page_table + tl.load(lanes + token).to(tl.int64) * table_stride
    row = page_rows(pages, page_stride, row_stride, table, position, True, PAGE_ROWS)
    pairs = tl.where(is_low, columns, partners)
    if lags is None:
        rope_position = position
    else:
        rope_position = position - tl.load(lags + tl.load(lag_rows + token) * PAIRS + pairs, columns < 2 * PAIRS, 0)
    angles = rope_position.to(tl.float32) * tl.load(frequencies + pairs, columns < 2 * PAIRS, 0.0)

    if norm is not None:
        if OVER_ALL_HEADS:
            of_queries = _inverse_rms(fresh, SPACING * head_stride, eps, QUERIES, QUERY_BLOCK, WIDTH, BLOCK)
            of_keys = _inverse_rms(
                fresh + QUERIES * SPACING * head_stride, head_stride, eps, KEYS, KEY_BLOCK, WIDTH, BLOCK
            )
            inverse = tl.where(is_query, of_queries, of_keys)
        else:
            inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
        weights = tl.load(norm + heads * WIDTH + columns, (heads < QUERIES + KEYS) & (columns < WIDTH), 0.0)
        x = tl.where(is_value, x, x * inverse * weights)
        partner *= inverse * tl.load(norm + heads * WIDTH + partners, rotates, 0.0)
    rotated, _ = rotated_pairs(x, tl.where(is_low, partner, -partner), angles)
    x = tl.where(rotates, rotated, x)

    tl.store(queries + (token * QUERIES + heads) * WIDTH + columns, x, inside & is_query)
    if scales is not None:
        x /= tl.load(scales + is_value.to(tl.int32))
    if pages.dtype.element_ty == tl.uint8:
        x = tl.clamp(x, -_LARGEST_FP8, _LARGEST_FP8, tl.PropagateNan.ALL).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    tl.store(row + (heads - QUERIES) * WIDTH + columns, x, inside & (heads >= QUERIES))
