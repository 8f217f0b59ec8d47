"""What V4.1 remembers of a sequence, apart from Engram's history."""

import torch

from gpu_attention.attention.cache_rows import key_row
from gpu_attention.attention.scaled_rows import fp4_row, fp8_row
from gpu_attention.tokens import PAGE_TOKENS
from ktlite.family.contract import Numerics
from ktlite.family.state import Field, Ring, StateLayout
from ktlite.models.deepseek_v41.config import TextConfig
from ktlite.models.deepseek_v41.short_prefill import replay_tokens


def state_layout(config: TextConfig, numerics: Numerics, with_drafts: bool) -> StateLayout:
    """Pages are named by their owners' ratio. A `pending` row holds a token's inputs to a compressor of pairs."""
    packed = numerics.rounded_cache
    owners = {
        ratio: tuple(layer for layer in config.kv_source_layer_ids if config.compress_ratios[layer] == ratio)
        for ratio in (1, 2)
    }
    paged = {}
    for ratio, layers in owners.items():
        paged[f"entries_{ratio}"] = Field(layers, PAGE_TOKENS // ratio, *fp4_row(config.head_dim, packed))
        paged[f"keys_{ratio}"] = Field(layers, PAGE_TOKENS // ratio, *key_row(config.index_head_dim, packed))
    window = config.sliding_window
    layers = tuple(range(config.draft_layers.stop if with_drafts else config.num_hidden_layers))
    rings = {
        "window": Ring(layers, window, *fp8_row(config.head_dim, packed), reach=window),
        "pending": Ring(owners[2], 0, torch.float32, 2 * config.head_dim, reach=2),  # no pair is open at a page's end
    }
    return StateLayout(paged, rings, replay_tokens=replay_tokens(config))
