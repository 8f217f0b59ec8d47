"""V4.1's compressor: a latent for each token or pair of tokens, from which both its entry and its key are made."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention.cache_rows import load_keys, store_keys
from gpu_attention.attention.compressor import STORED_ROWS
from gpu_attention.attention.rings import recall, recalled_rows
from gpu_attention.attention.rotary import rotate_tail, rotated, tail_frequencies
from gpu_attention.attention.row_codec import page_rows, write_key
from gpu_attention.attention.scaled_codec import write_fp4_row
from gpu_attention.attention.scaled_rows import fp4_row, load_fp4_rows, store_fp4_rows
from gpu_attention.card import await_inputs, starts_early
from gpu_attention.checks.inputs import RandomInputs, page_count
from gpu_attention.dense.norm import normed, rms
from gpu_attention.kernels import ROUNDING, Arguments, Check, kernel
from gpu_attention.sizes import next_power_of_2
from gpu_attention.tokens import PAGE_TOKENS, Tokens


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # float32
    eps: float


def pool_pairs_twin(fresh: Tensor, ring: Tensor, norm: Norm, tokens: Tokens, dtype: torch.dtype) -> Tensor:
    """Latents [T, d]: at an odd position that of the pair which it completes. At an even one it pools only itself.

    A row of `fresh` or `ring` is float32: a token's values, then their scores.
    """
    pooled = []
    for run in tokens.runs:
        first = run.start // 2 * 2
        partners = recall(ring, fresh, run, first)[tokens.positions[run.span] // 2 * 2 - first]
        values, scores = torch.stack([partners, fresh[run.span]]).chunk(2, -1)
        pooled.append((scores.softmax(0) * values).sum(0))
    return (rms(torch.cat(pooled), norm.eps) * norm.weight).to(dtype)


def store_entries_twin(
    latents: Tensor, raw_keys: Tensor, key_norm: Norm, frequencies: Tensor, tokens: Tokens, entries: Tensor,
    keys: Tensor,
) -> None:  # fmt: skip
    """For each token that completes a block, write its latent [T, d] and, after a norm, its key [T, di].

    Both are rotated at the block's first position. `entries` and `keys` are [pages, PAGE_TOKENS / ratio, row].
    """
    rows = entries.shape[1]
    ratio = PAGE_TOKENS // rows
    completes = tokens.positions % ratio == ratio - 1
    numbers = tokens.positions[completes] // ratio
    places = tokens.page_table[tokens.lanes[completes], numbers // rows], numbers % rows
    entries[places] = store_fp4_rows(rotate_tail(latents[completes], numbers * ratio, frequencies), entries.dtype)
    normed_keys = rms(raw_keys[completes], key_norm.eps) * key_norm.weight
    keys[places] = store_keys(rotate_tail(normed_keys, numbers * ratio, frequencies), keys.dtype, with_hadamard=False)


def _pool_examples(
    random: RandomInputs, fresh: Tensor, ring: Tensor, norm: Norm, tokens: Tokens, dtype: torch.dtype
) -> Iterator[Arguments]:
    """Runs that begin at even and at odd positions, where the pair's first token is in the ring."""
    for end in (1000, 1001):
        batch = random.tokens_like(tokens, end)
        yield random.like(fresh, len(batch)), random.normal(len(batch.page_table), *ring.shape[1:]), norm, batch, dtype


def _store_examples(
    random: RandomInputs, latents: Tensor, raw_keys: Tensor, key_norm: Norm, frequencies: Tensor, tokens: Tokens,
    entries: Tensor, keys: Tensor,
) -> Iterator[Arguments]:  # fmt: skip
    batch = random.tokens_like(tokens, 32 * PAGE_TOKENS, prefill_tokens=PAGE_TOKENS + 45)
    pages = (each.new_zeros(page_count(batch), *each.shape[1:]) for each in (entries, keys))
    yield random.like(latents, len(batch)), random.like(raw_keys, len(batch)), key_norm, frequencies, batch, *pages


def _unpack_stored(rows: Tensor, latents: Tensor, raw_keys: Tensor, *_: Any) -> Tensor:
    """A packed key's length is no multiple of 16, so never an entry's."""
    is_entry = rows.shape[-1] == fp4_row(latents.shape[1], packed=True)[1]
    return load_fp4_rows(rows, latents.shape[1]) if is_entry else load_keys(rows, raw_keys.shape[1])


@kernel(pool_pairs_twin, Check(examples=_pool_examples, tolerance=ROUNDING))
def pool_pairs(fresh: Tensor, ring: Tensor, norm: Norm, tokens: Tokens, dtype: torch.dtype) -> Tensor:
    width = len(norm.weight)
    latents = fresh.new_empty((len(fresh), width), dtype=dtype)
    _pool_kernel[(len(fresh),)](
        fresh, fresh.stride(0), ring, ring.stride(0), ring.stride(1), norm.weight, norm.eps, tokens.positions,
        tokens.starts, tokens.lanes, latents, ring.shape[1], width, next_power_of_2(width),
        launch_pdl=starts_early(),
    )  # fmt: skip
    return latents


@kernel(
    store_entries_twin,
    replace(STORED_ROWS, writes=("entries", "keys"), paged=True, examples=_store_examples, unpack=_unpack_stored),
)
def store_entries(
    latents: Tensor, raw_keys: Tensor, key_norm: Norm, frequencies: Tensor, tokens: Tokens, entries: Tensor,
    keys: Tensor,
) -> None:  # fmt: skip
    width = latents.shape[1]
    key_width = raw_keys.shape[1]
    _store_kernel[(len(latents), 2)](
        latents, latents.stride(0), raw_keys, raw_keys.stride(0), key_norm.weight, key_norm.eps, frequencies,
        tokens.positions, tokens.lanes, tokens.page_table, tokens.page_table.stride(0), entries, entries.stride(0),
        entries.stride(1), keys, keys.stride(0), keys.stride(1), RATIO=PAGE_TOKENS // entries.shape[1],
        PAGE_ROWS=entries.shape[1], ROTARY=2 * len(frequencies), WIDTH=width, BLOCK=next_power_of_2(width),
        KEY_WIDTH=key_width, KEY_BLOCK=next_power_of_2(key_width), num_warps=2, launch_pdl=starts_early(),
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["positions", "starts", "lanes"])
def _pool_kernel(
    fresh: tl.tensor, fresh_stride: int, ring: tl.tensor, lane_stride: int, ring_stride: int, norm: tl.tensor,
    eps: float, positions: tl.tensor, starts: tl.tensor, lanes: tl.tensor, latents: tl.tensor, LENGTH: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    position = tl.load(positions + token)
    start = tl.load(starts + token)
    fresh_run = fresh + (token - position + start) * fresh_stride
    lane_ring = ring + tl.load(lanes + token).to(tl.int64) * lane_stride
    own = fresh + token * fresh_stride + columns
    partner = recalled_rows(position // 2 * 2, start, fresh_run, fresh_stride, lane_ring, ring_stride, LENGTH) + columns
    lead = tl.load(own + WIDTH, inside, 0.0) - tl.load(partner + WIDTH, inside, 0.0)
    pooled = tl.sigmoid(lead) * tl.load(own, inside, 0.0) + tl.sigmoid(-lead) * tl.load(partner, inside, 0.0)
    tl.store(latents + token * WIDTH + columns, normed(pooled, eps, WIDTH) * tl.load(norm + columns, inside), inside)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["positions", "lanes", "page_table"])
def _store_kernel(
    latents: tl.tensor, latent_stride: int, raw_keys: tl.tensor, raw_key_stride: int, norm: tl.tensor, eps: float,
    frequencies: tl.tensor, positions: tl.tensor, lanes: tl.tensor, page_table: tl.tensor, table_stride: int,
    entries: tl.tensor, entry_page_stride: int, entry_stride: int, keys: tl.tensor, key_page_stride: int,
    key_stride: int, RATIO: tl.constexpr, PAGE_ROWS: tl.constexpr, ROTARY: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, KEY_WIDTH: tl.constexpr, KEY_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program for a token's entry, and one for its key."""
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    if position % RATIO != RATIO - 1:
        return
    number = position // RATIO
    table = page_table + tl.load(lanes + token).to(tl.int64) * table_stride
    if tl.program_id(1) == 0:
        columns = tl.arange(0, BLOCK)[None, :]
        entry = tl.load(latents + token * latent_stride + columns, columns < WIDTH, 0.0).to(tl.float32)
        entry = rotated(entry, number * RATIO, tail_frequencies(frequencies, BLOCK, WIDTH, ROTARY))
        write_fp4_row(page_rows(entries, entry_page_stride, entry_stride, table, number, True, PAGE_ROWS), entry, WIDTH)
    else:
        channels = tl.arange(0, KEY_BLOCK)[None, :]
        key = tl.load(raw_keys + token * raw_key_stride + channels, channels < KEY_WIDTH, 0.0).to(tl.float32)
        key = normed(key, eps, KEY_WIDTH) * tl.load(norm + channels, channels < KEY_WIDTH, 0.0)
        key = rotated(key, number * RATIO, tail_frequencies(frequencies, KEY_BLOCK, KEY_WIDTH, ROTARY))
        write_key(page_rows(keys, key_page_stride, key_stride, table, number, True, PAGE_ROWS), key, KEY_WIDTH, False)
