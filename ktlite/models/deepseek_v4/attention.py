"""V4's attention: a window of recent tokens, and entries compressed from all earlier ones."""

import torch
from torch import Tensor

from gpu_attention.cache_rows import key_row, vector_row
from gpu_attention.compressor import Compressor
from gpu_attention.kernels import Kernels
from gpu_attention.sparse_attention import Memory
from gpu_attention.tokens import PAGE_TOKENS, Tokens
from ktlite.checkpoint.weights import WeightReader
from ktlite.layers.batch import Tile
from ktlite.layers.state import Field, Ring, State, StateLayout
from ktlite.models.deepseek_v4.config import DENSE_RATIO, SPARSE_RATIO, Config, compressor_channels
from ktlite.models.deepseek_v4.rope import rotary_frequencies


def state_layout(config: Config, packed: bool) -> StateLayout:
    """Fields are named by their layers' ratio. A `pending` row holds a token's inputs to the layer's compressors."""
    vector = vector_row(config.head_dim, config.qk_rope_head_dim, packed)
    sparse, dense = config.layers_of(SPARSE_RATIO), config.layers_of(DENSE_RATIO)
    sparse_row = 2 * compressor_channels(SPARSE_RATIO, config.head_dim + config.index_head_dim)
    window = config.sliding_window
    return StateLayout(
        paged={
            "entries_4": Field(sparse, PAGE_TOKENS // SPARSE_RATIO, *vector),
            "entries_128": Field(dense, PAGE_TOKENS // DENSE_RATIO, *vector),
            "keys": Field(sparse, PAGE_TOKENS // SPARSE_RATIO, *key_row(config.index_head_dim, packed)),
        },
        rings={
            "window": Ring(config.layers_of(0, SPARSE_RATIO, DENSE_RATIO), window, *vector, reach=window),
            "pending_4": Ring(sparse, SPARSE_RATIO, torch.float32, sparse_row, reach=2 * SPARSE_RATIO),
            "pending_128": Ring(dense, 0, torch.float32, 2 * config.head_dim, reach=DENSE_RATIO),
        },
    )


class Attention:
    def __init__(self, config: Config, layer: int, weights: WeightReader, kernels: Kernels, state: State) -> None:
        self._config, self._layer, self._kernels, self._state = config, layer, kernels, state
        name, ratio = f"layers.{layer}.attn", config.compress_ratios[layer]
        self._down = weights.matrix(f"{name}.wq_a", f"{name}.wkv")
        self._query_norm = weights.floats(f"{name}.q_norm.weight")
        self._window_norm = weights.floats(f"{name}.kv_norm.weight")
        self._up = weights.matrix(f"{name}.wq_b", *[f"{name}.indexer.wq_b"] * (ratio == SPARSE_RATIO))
        self._sinks = weights.floats(f"{name}.attn_sink")
        self._out_groups, self._out = weights.matrix(f"{name}.wo_a"), weights.matrix(f"{name}.wo_b")
        self._frequencies = rotary_frequencies(config, ratio).to(self._sinks.device)
        self._window = state.ring("window", layer)
        self._history = History(config, layer, weights, kernels, state, self._frequencies) if ratio else None

    def __call__(self, x: Tensor, tile: Tile) -> Tensor:
        config, kernels, tokens, eps = self._config, self._kernels, tile.tokens, self._config.rms_norm_eps
        latent, row = kernels.linear(x, self._down).tensor_split([config.q_lora_rank], 1)
        fresh = kernels.window_rows(row, self._window_norm, eps, self._frequencies, tokens, self._window.dtype)
        all_queries = kernels.linear(kernels.rms_norm(latent, self._query_norm, eps), self._up)
        queries, index_queries = all_queries.tensor_split([config.num_attention_heads * config.head_dim], 1)

        entries, selected = self._history(x, index_queries, tokens) if self._history else (None, None)
        memory = Memory(config.sliding_window, fresh, self._window, entries, selected)
        heads = kernels.sparse_attention(
            queries.unflatten(1, (-1, config.head_dim)), memory, self._sinks, eps, self._frequencies, tokens
        )
        kernels.remember(self._window, fresh, tokens)
        if tile.snapshot:
            self._state.save(tile.snapshot, self._layer)
        return kernels.linear(kernels.linear(heads.flatten(1), self._out_groups, groups=config.o_groups), self._out)


class History:
    """A layer's compressors and, if it is sparse, its indexer."""

    def __init__(
        self, config: Config, layer: int, weights: WeightReader, kernels: Kernels, state: State, frequencies: Tensor
    ) -> None:
        self._config, self._kernels, self._frequencies = config, kernels, frequencies
        name, ratio = f"layers.{layer}.attn", config.compress_ratios[layer]
        self._pending, self._entries = state.ring(f"pending_{ratio}", layer), state.paged(f"entries_{ratio}", layer)
        self._keys = state.paged("keys", layer) if ratio == SPARSE_RATIO else None

        outputs = {f"{name}.compressor": self._entries}
        if self._keys is not None:
            outputs[f"{name}.indexer.compressor"] = self._keys
        projections = [f"{compressor}.{part}" for compressor in outputs for part in ("wkv", "wgate")]
        self._project = weights.matrix(*projections, *[f"{name}.indexer.weights_proj"] * (self._keys is not None))
        self._compressors: list[tuple[Compressor, slice, Tensor]] = []
        first = 0
        for prefix, pages in outputs.items():
            bias, norm = weights.floats(f"{prefix}.ape"), weights.floats(f"{prefix}.norm.weight")
            columns = slice(first, first := first + 2 * bias.shape[1])
            self._compressors.append((Compressor(bias, norm, config.rms_norm_eps, pages is self._keys), columns, pages))

    def __call__(self, x: Tensor, index_queries: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor | None]:
        """The layer's entries, now with these tokens' too, and which of them each token attends to."""
        config, kernels = self._config, self._kernels
        fresh, head_weights = kernels.linear(x, self._project, torch.float32).tensor_split([self._pending.shape[2]], 1)
        for compressor, columns, pages in self._compressors:
            kernels.compress(
                fresh[:, columns], self._pending[..., columns], compressor, self._frequencies, tokens, pages
            )
        kernels.remember(self._pending, fresh, tokens)
        if self._keys is None:
            return self._entries, None
        # The model also scales the heads' weights by a positive constant, which cannot change their choice.
        queries = index_queries.unflatten(1, (-1, config.index_head_dim))
        selected = kernels.select_entries(
            queries, head_weights, self._keys, self._frequencies, tokens, config.index_topk
        )
        return self._entries, selected
