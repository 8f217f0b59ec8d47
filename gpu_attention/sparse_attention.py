"""Attention over a sliding window and compressed entries, where one vector is both key and value for all heads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_attention.cache_rows import load_vectors, paged_rows
from gpu_attention.norm import rms
from gpu_attention.rings import recall
from gpu_attention.rotary import rotate_tail
from gpu_attention.tokens import PAGE_TOKENS, Tokens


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
    """queries [T, H, d] are normed and turned here, and the result is turned back. They may be a range of wider rows."""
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
