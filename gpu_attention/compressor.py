"""What sparse attention stores: a window row for each token, and an entry pooled from each block of tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_attention.cache_rows import store_keys, store_vectors
from gpu_attention.norm import rms
from gpu_attention.rings import recall
from gpu_attention.rotary import rotate_tail
from gpu_attention.tokens import Tokens


@dataclass(frozen=True)
class Compressor:
    """With overlap, a token's channels come in two halves: the first serves the next block, the second its own."""

    position_bias: Tensor  # float32 [ratio, width], or [ratio, 2 width] with overlap
    norm: Tensor  # float32 [width]
    eps: float
    makes_keys: bool  # the indexer's keys rather than attention's vectors


def window_rows_twin(
    x: Tensor, norm: Tensor, eps: float, frequencies: Tensor, tokens: Tokens, dtype: torch.dtype
) -> Tensor:
    """x [T, d], perhaps a range of a wider tensor's columns, normed, turned and laid out as rows of `dtype`."""
    return store_vectors(rotate_tail(rms(x, eps) * norm, tokens.positions, frequencies), 2 * len(frequencies), dtype)


def compress_twin(
    fresh: Tensor, ring: Tensor, weights: Compressor, frequencies: Tensor, tokens: Tokens, pages: Tensor
) -> None:
    """Write an entry to `pages` [pages, PAGE_TOKENS / ratio, row] for each block that these tokens complete.

    A row of `fresh` or `ring` is float32: a token's values, then their scores. Both may be ranges of wider rows.
    """
    ratio, width = len(weights.position_bias), len(weights.norm)
    overlaps = weights.position_bias.shape[1] > width
    for run in tokens.runs:
        first, last = run.start // ratio, run.end // ratio
        if first == last:
            continue
        oldest = max(first - overlaps, 0)
        blocks = recall(ring, fresh, run, oldest * ratio)[: (last - oldest) * ratio].unflatten(0, (-1, ratio))
        values, scores = blocks.chunk(2, -1)
        scores = scores + weights.position_bias
        if overlaps:
            values, scores = _with_previous_block(values, 0), _with_previous_block(scores, -torch.inf)
        pooled = (scores.softmax(1) * values).sum(1)[first - oldest :]
        numbers = torch.arange(first, last, device=fresh.device)
        entries = rotate_tail(rms(pooled, weights.eps) * weights.norm, numbers * ratio, frequencies)
        if weights.makes_keys:
            rows = store_keys(entries, pages.dtype)
        else:
            rows = store_vectors(entries, 2 * len(frequencies), pages.dtype)
        pages[tokens.page_table[run.lane, numbers // pages.shape[1]], numbers % pages.shape[1]] = rows


def _with_previous_block(blocks: Tensor, missing: float) -> Tensor:
    for_next, own = blocks.chunk(2, -1)
    return torch.cat([torch.cat([torch.full_like(own[:1], missing), for_next[:-1]]), own], 1)
