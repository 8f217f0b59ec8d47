"""Causal grouped-query attention, straight from the pages. A thread takes one group's heads for a few tokens."""

import math
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from cpu_experts.compiling.intrinsics import address_of, emitted
from cpu_experts.compiling.native import entry, inner
from cpu_experts.compiling.simd import F32, I16, I32, I64, Emitter, Value, like
from cpu_experts.crew import Crew, claim, together
from cpu_experts.dense.tiles import STEP, add_weighted_sum, dot
from cpu_experts.kernels.activations import exp

PAGE_ROWS = 128
_NAN = 0x7FC0  # in BF16; rounding could carry another NaN's bits round to zero
_NO_SCORE = -1e30
_TOKENS = 24  # of one run, which meet each page together
_PEAK, _DENOMINATOR = -2, -1  # in a query's row of state. The peak is its largest score so far


class Places(NamedTuple):
    """Where tokens stand. All are int32, and a run of one sequence's tokens lies whole and in order."""

    positions: np.ndarray  # [T]
    starts: np.ndarray  # [T], the first position of the token's run
    ends: np.ndarray  # [T], one past its last
    lanes: np.ndarray  # [T], rows of the page table
    page_table: np.ndarray


class HeadTransform(NamedTuple):
    """How H queries and G keys are made of their projections: a norm, and RoPE on the first channels as two halves."""

    queries: int
    keys: int
    first_key: int  # among the projections' heads. Before it the queries are evenly spaced
    frequencies: np.ndarray
    norm: np.ndarray  # weights [H + G, d], or no rows
    eps: float
    norm_over_all_heads: bool


def store_heads(
    crew: Crew, heads: np.ndarray, transform: HeadTransform, pages: np.ndarray, places: Places
) -> np.ndarray:
    """Of heads [T, n, d], put the keys and any values in pages [pages, PAGE_ROWS, row], and give the queries."""
    tokens, all_heads, width = heads.shape
    stored = all_heads - transform.first_key
    if width % STEP or pages.shape[1:] != (PAGE_ROWS, stored * width):
        raise ValueError(f"cannot store heads {heads.shape} in pages {pages.shape}")
    scratch = np.empty((transform.queries + stored, width), np.float32)
    queries = np.empty((tokens, transform.queries, width), np.float32)
    paged = pages.view(np.uint8), pages.itemsize
    crew.run(_store_heads, crew.plain(heads, np.float32), *transform, *paged, tuple(places), scratch, queries)
    return queries


def attend(
    crew: Crew, queries: np.ndarray, pages: np.ndarray, scale: float, places: Places, skips_first: bool = False
) -> np.ndarray:
    """[T, H, d], for queries of that shape, over pages whose rows have G keys and then G values.

    With `skips_first` no later token sees position 0.
    """
    tokens, heads, width = queries.shape
    if width % STEP or pages.shape[1] != PAGE_ROWS or pages.shape[2] % (2 * width):
        raise ValueError(f"cannot attend with queries {queries.shape} over pages {pages.shape}")
    groups = pages.shape[2] // width // 2
    members = heads // groups  # query heads in a group
    grouped = np.empty((groups, tokens * members, width), np.float32)
    scratch = np.empty((crew.size, _TOKENS * members, PAGE_ROWS + width + STEP), np.float32)
    out = np.empty(queries.shape, np.float32)
    paged = pages.view(np.uint8), pages.itemsize, skips_first
    crew.run(
        _attend, crew.signals, crew.plain(queries, np.float32), *paged, scale, tuple(places), grouped, scratch, out
    )
    return out


@inner
def _apply_norm(heads: np.ndarray, weights: np.ndarray, eps: float, span: int) -> None:
    """Each `span` of heads shares one statistic."""
    width = heads.shape[1]
    for first in range(0, len(heads), span):
        squares = 0.0
        for head in range(first, first + span):
            for i in range(width):
                squares += heads[head, i] * heads[head, i]
        inverse = np.float32(1 / math.sqrt(squares / (span * width) + eps))
        for head in range(first, first + span):
            for i in range(width):
                heads[head, i] *= inverse * weights[head, i]


@inner
def _apply_rope(heads: np.ndarray, position: int, frequencies: np.ndarray) -> None:
    half = len(frequencies)
    for i in range(half):
        angle = np.float32(position) * frequencies[i]
        cos, sin = math.cos(angle), math.sin(angle)
        for head in range(len(heads)):
            low, high = heads[head, i], heads[head, half + i]
            heads[head, i], heads[head, half + i] = low * cos - high * sin, low * sin + high * cos


def _emit_store(e: Emitter, source: Value, target: Value, count: Value, itemsize: Value) -> None:
    """float32 values into a page: as they are, or rounded to the nearest BF16, ties to even."""
    with e.repeat(e.udiv(count, I64(STEP))) as step:
        values = e.read(e.at(source, step, 4 * STEP), ir.VectorType(F32, STEP))
        bits = e.view(values, I32)
        with e.if_else(e.icmp_signed("==", itemsize, I64(4))) as (whole, halved):
            with whole:
                e.write(e.at(target, step, 4 * STEP), bits)
            with halved:
                odd = e.and_(e.lshr(bits, like(bits, 16)), like(bits, 1))
                rounded = e.lshr(e.add(e.add(bits, like(bits, 0x7FFF)), odd), like(bits, 16))
                rounded = e.select(e.fcmp_unordered("uno", values, values), like(bits, _NAN), rounded)
                e.write(e.at(target, step, 2 * STEP), e.trunc(rounded, ir.VectorType(I16, STEP)))


def _emit_softmax_step(e: Emitter, address: Value, visible: Value, peak: Value) -> Value:
    """A page's first `visible` scores become exp(score - peak), the others zero. Gives the new peak, and their sum."""
    scores = e.read(address, ir.VectorType(F32, PAGE_ROWS))
    rows = ir.Constant(ir.VectorType(I32, PAGE_ROWS), list(range(PAGE_ROWS)))
    seen = e.icmp_signed("<", rows, e.splat(e.trunc(visible, I32), PAGE_ROWS))
    scores = peaks = e.select(seen, scores, e.splat(peak, PAGE_ROWS))
    while peaks.type.count > 1:
        low, high = _halves(e, peaks)
        peaks = e.select(e.fcmp_ordered(">", low, high), low, high)
    peak = e.intrinsic("maxnum.f32", F32, peak, e.extract_element(peaks, I32(0)))
    terms = e.select(seen, exp(e, e.fsub(scores, e.splat(peak, PAGE_ROWS))), like(scores, 0.0))
    e.write(address, terms)
    while terms.type.count > 1:
        terms = e.fadd(*_halves(e, terms))
    return cgutils.pack_array(e, [peak, e.extract_element(terms, I32(0))])


def _halves(e: Emitter, vector: Value) -> list[Value]:
    half = vector.type.count // 2
    return [e.pick(vector, vector, range(first, first + half)) for first in (0, half)]


_store = emitted(_emit_store)
_softmax_step = emitted(_emit_softmax_step, types.UniTuple(types.float32, 2))


@inner
def _attend_group(
    queries: np.ndarray, members: int, position: int, paging: tuple, table: np.ndarray, group: int, groups: int,
    state: np.ndarray,
) -> None:  # fmt: skip
    """Online softmax. A query's row of `state` has a page's scores, the sum of values, the peak and the denominator."""
    count, width = queries.shape
    base, page_bytes, pitch, itemsize, skips_first = paging
    end = position + count // members
    to_values = groups * width * itemsize
    scores = address_of(state, 0), state.strides[0]
    sums = address_of(state, PAGE_ROWS), state.strides[0]
    state[:count, PAGE_ROWS:] = 0
    state[:count, _PEAK] = -np.inf
    last = (end - 1) // PAGE_ROWS
    for page in range(last + 1):
        rows = min(end - page * PAGE_ROWS, PAGE_ROWS)
        keys = base + table[page] * page_bytes + group * width * itemsize
        # The keys' pass prefetches the values, and theirs the next page's keys.
        to_next = (table[min(page + 1, last)] - table[page]) * page_bytes - to_values
        dot((keys, pitch, itemsize, to_values), (address_of(queries, 0), 4 * width), scores, rows, width, count)
        for query in range(count):
            own = state[query]
            visible = position + query // members + 1 - page * PAGE_ROWS
            if skips_first and page == 0 and visible > 1:
                own[0] = _NO_SCORE
            peak, page_sum = _softmax_step((address_of(own, 0), visible, own[_PEAK]))
            if peak > own[_PEAK]:
                rescale = math.exp(own[_PEAK] - peak)
                for i in range(PAGE_ROWS, len(own)):
                    own[i] *= rescale
            own[_PEAK] = peak
            own[_DENOMINATOR] += page_sum
        add_weighted_sum((keys + to_values, pitch, itemsize, to_next), scores, sums, rows, width, count)


@inner
def _work(
    thread: int, signals: np.ndarray, queries: np.ndarray, paging: tuple, places: tuple, scratch: np.ndarray,
    out: np.ndarray,
) -> None:  # fmt: skip
    positions, starts, ends, lanes, page_table = places
    groups = len(queries)
    state = scratch[thread]
    members = out.shape[1] // groups
    while True:
        unit = claim(signals)
        if unit >= len(out) * groups:
            return
        token = len(out) - 1 - unit // groups  # the longest first
        group = unit % groups
        position = np.int64(positions[token])
        if (position - starts[token]) % _TOKENS:
            continue
        count = min(ends[token] - position, _TOKENS) * members
        own = queries[group][token * members :][:count]
        _attend_group(own, members, position, paging, page_table[lanes[token]], group, groups, state)
        for query in range(count):
            target = out[token + query // members, group * members + query % members]
            inverse = 1 / state[query, _DENOMINATOR]
            for i in range(len(target)):
                target[i] = state[query, PAGE_ROWS + i] * inverse


_share = together(_work)


@entry
def _attend(
    signals: np.ndarray, queries: np.ndarray, pages: np.ndarray, itemsize: int, skips_first: bool, scale: float,
    places: tuple, grouped: np.ndarray, scratch: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    page_bytes, pitch, _ = pages.strides
    paging = np.int64(pages.ctypes.data), page_bytes, pitch, itemsize, skips_first
    members = out.shape[1] // len(grouped)
    for token in range(len(queries)):
        for head in range(out.shape[1]):
            target = grouped[head // members, token * members + head % members]
            for i in range(len(target)):
                target[i] = queries[token, head, i] * np.float32(scale)
    _share(signals, (signals, grouped, paging, places, scratch, out))


@entry
def _store_heads(
    heads: np.ndarray, queries: int, keys: int, first_key: int, frequencies: np.ndarray, norm: np.ndarray, eps: float,
    norm_over_all_heads: bool, pages: np.ndarray, itemsize: int, places: tuple, own: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    """`own` is scratch for one token's queries, keys and values."""
    positions, _, _, lanes, page_table = places
    base = np.int64(pages.ctypes.data)
    page_bytes, pitch, _ = pages.strides
    width = heads.shape[2]
    for token in range(len(heads)):
        for head in range(len(own)):
            source = head * (first_key // queries) if head < queries else head - queries + first_key
            for i in range(width):
                own[head, i] = heads[token, source, i]
        if len(norm):
            _apply_norm(own[:queries], norm, eps, queries if norm_over_all_heads else 1)
            _apply_norm(own[queries : queries + keys], norm[queries:], eps, keys if norm_over_all_heads else 1)
        position = positions[token]
        _apply_rope(own[: queries + keys], position, frequencies)
        for head in range(queries):
            for i in range(width):
                out[token, head, i] = own[head, i]
        row = base + page_table[lanes[token], position // PAGE_ROWS] * page_bytes + position % PAGE_ROWS * pitch
        fresh = own[queries:]
        _store((address_of(fresh, 0), row, fresh.size, itemsize))
