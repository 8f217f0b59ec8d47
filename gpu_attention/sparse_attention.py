"""Attention over a sliding window and compressed entries, where one vector is both key and value for all heads."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.cache_rows import load_vectors, paged_rows
from gpu_attention.norm import rms
from gpu_attention.rings import recall, recalled_rows
from gpu_attention.rotary import rotate_tail, rotated, tail_frequencies
from gpu_attention.row_codec import page_rows, read_vectors
from gpu_attention.softmax import LOG2_E, MOST_SPLITS, NO_SCORE, close_split, join_splits, softmax_step, split_scratch
from gpu_attention.tokens import FEW_TOKENS, PAGE_TOKENS, Tokens


class _Tile(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int


_DECODE_TILE = _Tile(16, 32, 4, 1)
_PREFILL_TILE = _Tile(64, 32, 8, 1)
_FLOAT32_TILE = _Tile(16, 16, 8, 1)
_DECODE_PROGRAMS = 256  # keys are split until there are about this many
_WIDEST = 512


@dataclass(frozen=True)
class Memory:
    """What the tokens may attend to. All rows are vectors in one of the formats of `cache_rows`."""

    window: int
    fresh: Tensor  # [T, row]
    ring: Tensor  # [lanes, length, row]
    entries: Tensor | None = None  # [pages, PAGE_TOKENS / ratio, row]
    selected: Tensor | None = None  # from `select_entries`; without it, every entry whose block is complete


def sparse_attention_twin(
    queries: Tensor, memory: Memory, sinks: Tensor, eps: float, frequencies: Tensor, tokens: Tokens
) -> Tensor:
    """queries [T, H, d] are normed and turned here, and the result is turned back. They may be part of wider rows."""
    width, rotary, device = queries.shape[2], 2 * len(frequencies), queries.device
    turned = rotate_tail(rms(queries, eps), tokens.positions, frequencies)
    out = torch.empty_like(turned)
    for run in tokens.runs:
        positions, first = tokens.positions[run.span, None], max(run.start - memory.window + 1, 0)
        rows = recall(memory.ring, memory.fresh, run, first)
        age = positions - torch.arange(first, run.end, device=device)
        allowed = (age >= 0) & (age < memory.window)
        if memory.entries is not None:
            ratio = PAGE_TOKENS // memory.entries.shape[1]
            count = run.end // ratio
            rows = torch.cat([rows, paged_rows(memory.entries, tokens.page_table, run, count)])
            if memory.selected is None:
                chosen = torch.arange(count, device=device) < (positions + 1) // ratio
            else:
                chosen = allowed.new_zeros(len(positions), count + 1)
                chosen = chosen.scatter_(1, memory.selected[run.span].long() + 1, True)[:, 1:]
            allowed = torch.cat([allowed, chosen], 1)
        needed = allowed.any(0)
        vectors = load_vectors(rows[needed], width, rotary)
        scores = (turned[run.span] @ vectors.T * width**-0.5).masked_fill(~allowed[:, None, needed], -torch.inf)
        shares = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], 2).softmax(2)
        out[run.span] = shares[..., :-1] @ vectors
    return rotate_tail(out, -tokens.positions, frequencies).to(queries.dtype)


def sparse_attention(
    queries: Tensor, memory: Memory, sinks: Tensor, eps: float, frequencies: Tensor, tokens: Tokens
) -> Tensor:
    (count, heads, width), rotary = queries.shape, 2 * len(frequencies)
    if width > _WIDEST:
        raise ValueError(f"sparse attention takes heads of up to {_WIDEST} channels, not {width}")
    decoding = count <= FEW_TOKENS
    tile = _FLOAT32_TILE if queries.dtype == torch.float32 else _DECODE_TILE if decoding else _PREFILL_TILE
    head_block = min(tile.heads, max(triton.next_power_of_2(heads), 16))
    head_blocks = triton.cdiv(heads, head_block)
    entries, selected = memory.entries, memory.selected
    page_stride, row_stride, page_entries = (0, 0, 0) if entries is None else (*entries.stride()[:2], entries.shape[1])
    if decoding:
        most_entries = tokens.longest * page_entries // PAGE_TOKENS if selected is None else selected.shape[1]
        tiles = triton.cdiv(memory.window + most_entries, tile.keys)
        splits = min(triton.cdiv(_DECODE_PROGRAMS, count * head_blocks), tiles, MOST_SPLITS)
        out, log_masses = split_scratch(queries, heads, splits)
    else:
        splits, out, log_masses = 1, queries.new_empty(queries.shape), None
    _attend_kernel[(count, head_blocks, splits)](
        queries, queries.stride(0), queries.stride(1), memory.fresh, memory.fresh.stride(0), memory.ring,
        memory.ring.stride(0), memory.ring.stride(1), entries, page_stride, row_stride, selected, sinks, eps,
        frequencies, tokens.positions, tokens.starts, tokens.lanes, tokens.page_table, tokens.page_table.stride(0),
        out, log_masses, WINDOW=memory.window, LENGTH=memory.ring.shape[1], PAGE_ROWS=page_entries,
        RATIO=PAGE_TOKENS // max(page_entries, 1), SELECTED=0 if selected is None else selected.shape[1], HEADS=heads,
        WIDTH=width, ROTARY=rotary, EDGES=_part_edges(width, rotary), HEAD_BLOCK=head_block, KEYS=tile.keys,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out if log_masses is None else join_splits(out, log_masses, sinks, frequencies, tokens.positions)


def _part_edges(width: int, rotary: int) -> tuple[int, ...]:
    """Tiles are powers of two wide, so a vector is cut into such parts, and then its tail: 256 + 128 + 64 + 64."""
    edges = [0]
    while (left := width - rotary - edges[-1]) > 0:
        edges.append(edges[-1] + (left if left < 16 else 1 << (left.bit_length() - 1)))
    return (*edges, width)


@triton.constexpr_function
def _part_block(edges: tuple[int, ...], part: int) -> int:
    return max(triton.next_power_of_2(edges[part + 1] - edges[part]), 16)


@triton.jit(
    do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["positions", "starts", "lanes", "page_table"]
)
def _attend_kernel(
    queries: tl.tensor, query_stride: int, head_stride: int, fresh: tl.tensor, fresh_stride: int, ring: tl.tensor,
    lane_stride: int, ring_stride: int, entries: tl.tensor, page_stride: int, row_stride: int, selected: tl.tensor,
    sinks: tl.tensor, eps: float, frequencies: tl.tensor, positions: tl.tensor, starts: tl.tensor, lanes: tl.tensor,
    page_table: tl.tensor, table_stride: int, out: tl.tensor, log_masses: tl.tensor, WINDOW: tl.constexpr,
    LENGTH: tl.constexpr, PAGE_ROWS: tl.constexpr, RATIO: tl.constexpr, SELECTED: tl.constexpr, HEADS: tl.constexpr,
    WIDTH: tl.constexpr, ROTARY: tl.constexpr, EDGES: tl.constexpr, HEAD_BLOCK: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Some heads of one token, over every `splits`th tile of its keys: the window's rows, and then the entries."""
    TAIL: tl.constexpr = len(EDGES) - 2
    token, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    position, start, lane = tl.load(positions + token), tl.load(starts + token), tl.load(lanes + token).to(tl.int64)
    rates = tail_frequencies(frequencies, _part_block(EDGES, TAIL), ROTARY, ROTARY)
    query = _load_query(
        queries + token * query_stride + heads * head_stride, heads < HEADS, eps, position, rates, EDGES
    )
    fresh_run, lane_ring = fresh + (token - position + start) * fresh_stride, ring + lane * lane_stride
    key_count = WINDOW
    if entries is not None:
        visible = (position + 1) // RATIO
        key_count += visible if selected is None else tl.minimum(visible, SELECTED)

    peak, mass = tl.full((HEAD_BLOCK,), NO_SCORE, tl.float32), tl.zeros((HEAD_BLOCK,), tl.float32)
    sums = [tl.zeros(part.shape, tl.float32) for part in query]
    for first in range(split * KEYS, key_count, splits * KEYS):
        places = first + tl.arange(0, KEYS)
        rows = recalled_rows(position - places, start, fresh_run, fresh_stride, lane_ring, ring_stride, LENGTH)
        wanted = (places < WINDOW) & (places <= position)
        if entries is not None:
            numbers, is_entry = places - WINDOW, (places >= WINDOW) & (places < key_count)
            if selected is not None:
                numbers = tl.load(selected + token * SELECTED + numbers, is_entry, -1)
                is_entry = numbers >= 0
            table = page_table + lane * table_stride
            rows = tl.where(
                is_entry, page_rows(entries, page_stride, row_stride, table, numbers, is_entry, PAGE_ROWS), rows
            )
            wanted |= is_entry
        sums, peak, mass = _attend_tile(query, rows, wanted, sums, peak, mass, EDGES)

    out_rows = (token * HEADS + heads) * splits + split
    if log_masses is None:
        factor = 1 / (mass + tl.exp2(tl.load(sinks + heads, heads < HEADS, 0.0) * LOG2_E - peak))[:, None]
    else:
        factor, log_mass = close_split(peak, mass)
        tl.store(log_masses + out_rows, log_mass, heads < HEADS)
    for part in tl.static_range(TAIL + 1):
        mean = sums[part] * factor
        if part == TAIL and log_masses is None:
            mean = rotated(mean, -position, rates)
        columns = EDGES[part] + tl.arange(0, mean.shape[1])[None, :]
        tl.store(
            out + out_rows[:, None] * WIDTH + columns, mean, (heads < HEADS)[:, None] & (columns < EDGES[part + 1])
        )


@triton.jit
def _load_query(
    rows: tl.tensor, present: tl.tensor, eps: float, position: tl.tensor, rates: tl.tensor, EDGES: tl.constexpr
) -> tl.tuple:
    """Normed vectors are small, so float16 can stand in for bfloat16. It is finer, and FP8 expands to it directly."""
    TYPE: tl.constexpr = tl.float32 if rows.dtype.element_ty == tl.float32 else tl.float16
    TAIL: tl.constexpr = len(EDGES) - 2
    raw, squares = (), 0.0
    for part in tl.static_range(TAIL + 1):
        columns = EDGES[part] + tl.arange(0, _part_block(EDGES, part))[None, :]
        values = tl.load(rows[:, None] + columns, present[:, None] & (columns < EDGES[part + 1]), 0.0).to(tl.float32)
        squares += tl.sum(values * values, 1, keep_dims=True)
        raw += (values,)
    factor = tl.rsqrt(squares / EDGES[TAIL + 1] + eps)
    query = ()
    for part in tl.static_range(TAIL + 1):
        values = rotated(raw[part], position, rates) if part == TAIL else raw[part]
        query += ((values * factor).to(TYPE),)
    return query


@triton.jit
def _attend_tile(
    query: tl.tuple,
    rows: tl.tensor,
    wanted: tl.tensor,
    sums: tl.tuple,
    peak: tl.tensor,
    mass: tl.tensor,
    EDGES: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    WIDTH: tl.constexpr = EDGES[len(query)]
    ROTARY: tl.constexpr = WIDTH - EDGES[len(query) - 1]
    TYPE: tl.constexpr = query[0].dtype
    vectors = ()
    for part in tl.static_range(len(query)):
        vectors += (
            read_vectors(rows, wanted, EDGES[part], EDGES[part + 1], query[part].shape[1], WIDTH, ROTARY, TYPE),
        )
    scores = tl.zeros((peak.shape[0], rows.shape[0]), tl.float32)
    for part in tl.static_range(len(query)):
        scores = tl.dot(query[part], tl.trans(vectors[part]), scores, input_precision="ieee")
    scores = tl.where(wanted[None, :], scores * (WIDTH**-0.5 * LOG2_E), -float("inf"))
    shares, fade, peak, mass = softmax_step(scores, peak, mass)
    updated = ()
    for part in tl.static_range(len(query)):
        updated += (tl.dot(shares.to(TYPE), vectors[part], sums[part] * fade, input_precision="ieee"),)
    return updated, peak, mass
