"""The lightning indexer, which chooses the entries that a token attends to."""

import torch
from torch import Tensor

from gpu_attention.cache_rows import load_keys, paged_rows, store_keys
from gpu_attention.rotary import rotate_tail
from gpu_attention.tokens import PAGE_TOKENS, Tokens

_TWIN_KEYS = 1024


def select_entries_twin(
    queries: Tensor, head_weights: Tensor, keys: Tensor, frequencies: Tensor, tokens: Tokens, count: int
) -> Tensor:
    """The `count` best visible entries of each token, as int32 [T, count] in rising order, and then -1.

    queries is [T, H, d], not yet turned, and head_weights float32 [T, H]; both may be ranges of wider rows.
    keys is [pages, PAGE_TOKENS / ratio, row]. Of equal scores the earlier entry wins.
    """
    ratio, width = PAGE_TOKENS // keys.shape[1], queries.shape[2]
    turned = load_keys(store_keys(rotate_tail(queries, tokens.positions, frequencies), keys.dtype), width)
    selected = torch.full((len(tokens), count), -1, dtype=torch.int32, device=queries.device)
    for run in tokens.runs:
        stored = load_keys(paged_rows(keys, tokens.page_table, run, run.end // ratio), width)
        weights = head_weights[run.span, :, None]
        scores = torch.cat(
            [((turned[run.span] @ part.T).relu() * weights).sum(1) for part in stored.split(_TWIN_KEYS)], 1
        )
        visible = (tokens.positions[run.span, None] + 1) // ratio
        scores.masked_fill_(torch.arange(len(stored), device=keys.device) >= visible, -torch.inf)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, :count].sort().values
        selected[run.span, : best.shape[1]] = torch.where(best < visible, best, -1)
    return selected
