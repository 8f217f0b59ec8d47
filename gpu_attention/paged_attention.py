"""Causal grouped-query attention over pages of keys and values."""

import torch
from torch import Tensor

from gpu_attention.cache_rows import paged_rows
from gpu_attention.rotary import turn
from gpu_attention.tokens import PAGE_TOKENS, Tokens


def paged_attention_twin(heads: Tensor, pages: Tensor, scale: float, frequencies: Tensor, tokens: Tokens) -> Tensor:
    """Store these tokens' keys and values, and attend, giving [T, H, d].

    heads is [T, H + 2 G, d]: queries, keys and values. The first two are turned here, with channel i paired to
    i + d / 2. pages is [pages, PAGE_TOKENS, 2 G × d], of the same type.
    """
    width = heads.shape[2]
    groups = pages.shape[2] // width // 2
    low, high = heads[:, :-groups].float().chunk(2, -1)
    turned = torch.cat(turn(low, high, tokens.positions, frequencies), -1)
    queries, fresh = turned[:, :-groups], torch.cat([turned[:, -groups:].to(pages.dtype), heads[:, -groups:]], 1)
    page = tokens.page_table[tokens.lanes, tokens.positions // PAGE_TOKENS]
    pages[page, tokens.positions % PAGE_TOKENS] = fresh.flatten(1)

    out = torch.empty_like(queries, dtype=heads.dtype)
    for run in tokens.runs:
        stored = paged_rows(pages, tokens.page_table, run, run.end).float().view(1, run.end, 2 * groups, width)
        keys, values = stored.transpose(1, 2).chunk(2, 1)
        allowed = torch.arange(run.end, device=heads.device) <= tokens.positions[run.span, None]
        out[run.span] = torch.nn.functional.scaled_dot_product_attention(
            queries[None, run.span].transpose(1, 2), keys, values, allowed, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)
    return out
