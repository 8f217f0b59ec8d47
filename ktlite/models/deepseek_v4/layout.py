"""What V4 remembers of a sequence."""

import torch

from gpu_attention.attention.cache_rows import key_row, vector_row
from gpu_attention.dense.hyper_connection import STREAMS
from gpu_attention.tokens import PAGE_TOKENS
from ktlite.family.contract import Numerics
from ktlite.family.state import Field, Ring, StateLayout
from ktlite.models.deepseek_v4.config import DENSE_RATIO, SPARSE_RATIO, Config, DraftKind, compressor_channels


def state_layout(config: Config, numerics: Numerics, draft: DraftKind | None) -> StateLayout:
    """Fields are named by their layers' ratio. A `pending` row holds a token's inputs to the layer's compressors."""
    key = key_row(config.index_head_dim, numerics.rounded_cache)
    vector = vector_row(config.head_dim, config.qk_rope_head_dim, numerics.rounded_cache, numerics.activations)
    sparse_layers = config.layers_of(SPARSE_RATIO)
    dense_layers = config.layers_of(DENSE_RATIO)
    sparse_row = 2 * compressor_channels(SPARSE_RATIO, config.head_dim + config.index_head_dim)
    layers = tuple(range(config.draft_layers.stop if draft else config.num_hidden_layers))
    rings = {
        "window": Ring(layers, config.sliding_window, *vector, reach=config.sliding_window),
        "pending_4": Ring(sparse_layers, SPARSE_RATIO, torch.float32, sparse_row, reach=2 * SPARSE_RATIO),
        "pending_128": Ring(dense_layers, 0, torch.float32, 2 * config.head_dim, reach=DENSE_RATIO),
    }
    if draft == "mtp":
        rings["streams"] = Ring(layers[-1:], 1, numerics.activations, STREAMS * config.hidden_size, reach=1)
    paged = {
        "entries_4": Field(sparse_layers, PAGE_TOKENS // SPARSE_RATIO, *vector),
        "entries_128": Field(dense_layers, PAGE_TOKENS // DENSE_RATIO, *vector),
        "keys": Field(sparse_layers, PAGE_TOKENS // SPARSE_RATIO, *key),
    }
    return StateLayout(paged, rings)
