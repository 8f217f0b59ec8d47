"""Grouped-query attention at the shapes of MiniMax-M2, MiniMax-M3 and Qwen3.5-397B, for tokens of one sequence."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_attention.attention.block_attention import attend_blocks
from gpu_attention.attention.block_indexer import Selection, choose_by_scores, select_blocks
from gpu_attention.attention.kv_cache import FP8_PAGES, HeadTransform, store_heads
from gpu_attention.attention.paged_attention import paged_attention
from gpu_attention.tokens import FEW_TOKENS, PAGE_TOKENS, Tokens, pages_for
from ktlite.tools.bench.kernels.cases import COLD_BYTES, Cases, Work

_ROTARY = 64
_SELECTION = Selection(block_tokens=128, top_k=16, local=1)
_MOST_LAYERS = 20


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int
    gated: bool = False


M2 = Heads(48, 8, 128)
M3 = Heads(64, 4, 128)
QWEN = Heads(32, 2, 256, gated=True)


def grouped_attention_cases(counts: Sequence[int], contexts: Sequence[int]) -> Cases:
    cases: Cases = {}
    for count, context in itertools.product(counts, contexts):
        context = max(context, count)
        size = f"{count} tokens at {context}"
        cases[f"select_blocks: M3, {size}"] = partial(_select, count, context)
        for stored, cache in ("BF16", torch.bfloat16), ("FP8", FP8_PAGES):
            cases[f"store_heads: M2, {stored}, {size}"] = partial(_store, M2, cache, count, context)
            cases[f"paged_attention: M2, {stored}, {size}"] = partial(_attend, M2, cache, count, context)
            cases[f"paged_attention: Qwen, {stored}, {size}"] = partial(_attend, QWEN, cache, count, context)
            cases[f"attend_blocks: M3, {stored}, {size}"] = partial(_attend_blocks, cache, count, context)
    return cases


def _store(heads: Heads, cache: torch.dtype, count: int, context: int) -> Work:
    norm = torch.ones(heads.queries + heads.keys, heads.width)
    transform = HeadTransform(heads.queries, heads.keys, torch.rand(_ROTARY // 2), norm, 1e-6, norm_over_all_heads=True)
    projected = _normal(count, heads.queries + 2 * heads.keys, heads.width)
    call = partial(store_heads, projected, transform, _pages(heads, cache, context), None, _tokens(count, context))
    return Work([call] * _MOST_LAYERS, 2 * projected.nbytes)


def _attend(heads: Heads, cache: torch.dtype, count: int, context: int) -> Work:
    queries = _normal(count, heads.queries, heads.width)
    rest = None, heads.width**-0.5, _tokens(count, context), queries if heads.gated else None
    size = context * 2 * heads.keys * heads.width * cache.itemsize
    calls = _layers(count, size, lambda: partial(paged_attention, queries, _pages(heads, cache, context), *rest))
    return Work(calls, size + 2 * queries.nbytes, 4 * queries.numel() * (context - count // 2))


def _select(count: int, context: int) -> Work:
    queries = _normal(count, M3.keys, M3.width)
    tokens = _tokens(count, context)
    shape = pages_for(context), PAGE_TOKENS, M3.width
    size = context * M3.width * queries.itemsize
    calls = _layers(count, size, lambda: partial(select_blocks, queries, _normal(*shape), _SELECTION, tokens))
    return Work(calls, size, 2 * queries.numel() * context)


def _attend_blocks(cache: torch.dtype, count: int, context: int) -> Work:
    """Each KV head of each token has chosen by chance."""
    queries = _normal(count, M3.queries, M3.width)
    tokens = _tokens(count, context)
    pages = _pages(M3, cache, context)

    def layer() -> Callable[[], Tensor]:
        scores = torch.rand(count, M3.keys, max(len(pages), _SELECTION.top_k))
        chosen = choose_by_scores(scores, _SELECTION, tokens.positions)
        return partial(attend_blocks, queries, pages, None, M3.width**-0.5, chosen, _SELECTION.block_tokens, tokens)

    read = min(_SELECTION.top_k * _SELECTION.block_tokens, context)
    size = min(count * read, context) * pages[0, 0].nbytes
    return Work(_layers(count, size, layer), size + 2 * queries.nbytes, 4 * queries.numel() * read)


def _layers(count: int, size: int, layer: Callable[[], Callable[[], Tensor]]) -> list[Callable[[], Tensor]]:
    """In decode, so many that none finds its data in the cache."""
    return [layer() for _ in range(min(COLD_BYTES // size + 2, _MOST_LAYERS) if count <= FEW_TOKENS else 1)]


def _tokens(count: int, context: int) -> Tokens:
    positions = torch.arange(context - count, context, dtype=torch.int32)
    starts, ends, lanes = (torch.full_like(positions, value) for value in (context - count, context, 0))
    return Tokens(positions, starts, ends, lanes, torch.rand(1, pages_for(context)).argsort().int(), context)


def _pages(heads: Heads, cache: torch.dtype, context: int) -> Tensor:
    values = _normal(pages_for(context), PAGE_TOKENS, 2 * heads.keys * heads.width)
    return values.to(torch.float8_e4m3fn).view(cache) if cache == FP8_PAGES else values


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)
