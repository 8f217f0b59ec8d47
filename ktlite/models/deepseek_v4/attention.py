"""V4's attention: a window of recent tokens, and entries compressed from all earlier ones."""

import torch
from torch import Tensor

from gpu_attention.attention.compressor import Compressor
from gpu_attention.attention.sparse_attention import Memory
from gpu_attention.kernels import Kernels
from gpu_attention.tokens import Tokens
from ktlite.family.batch import Tile
from ktlite.family.state import State
from ktlite.family.weights import WeightReader
from ktlite.models.deepseek_v4.config import SPARSE_RATIO, Config
from ktlite.models.deepseek_v4.rope import rotary_frequencies


class Attention:
    def __init__(self, config: Config, layer: int, weights: WeightReader, kernels: Kernels, state: State) -> None:
        self._config, self._layer, self._kernels, self._state = config, layer, kernels, state
        name, ratio = f"{config.name_of(layer)}.attn", config.compress_ratios[layer]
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
        config, kernels = self._config, self._kernels
        latent, fresh = self._project(x, tile.tokens)
        queries = kernels.linear(kernels.rms_norm(latent, self._query_norm, config.rms_norm_eps), self._up)
        heads = self._attend(x, queries, fresh, tile.tokens)
        if tile.snapshot:
            self._state.save(tile.snapshot, self._layer)
        return kernels.linear(kernels.linear(heads.flatten(1), self._out_groups, groups=config.o_groups), self._out)

    def absorb(self, x: Tensor, tokens: Tokens, places: Tokens | None = None) -> None:
        """Only add the tokens to the window, at `places` if those are not their positions."""
        self._kernels.remember(self._window, self._project(x, tokens)[1], places or tokens)

    def _project(self, x: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """What the queries are made from, and the window's new rows."""
        latent, row = self._kernels.linear(x, self._down).tensor_split([self._config.q_lora_rank], 1)
        eps, dtype = self._config.rms_norm_eps, self._window.dtype
        return latent, self._kernels.window_rows(row, self._window_norm, eps, self._frequencies, tokens, dtype)

    def _attend(self, x: Tensor, queries: Tensor, fresh: Tensor, tokens: Tokens) -> Tensor:
        config = self._config
        queries, index_queries = queries.tensor_split([config.num_attention_heads * config.head_dim], 1)
        entries, selected = self._history(x, index_queries, tokens) if self._history else (None, None)
        memory = Memory(config.sliding_window, fresh, self._window, entries, selected)
        heads = self._read(queries.unflatten(1, (-1, config.head_dim)), memory, tokens)
        self._kernels.remember(self._window, fresh, tokens)
        return heads

    def _read(self, queries: Tensor, memory: Memory, tokens: Tokens) -> Tensor:
        eps = self._config.rms_norm_eps
        return self._kernels.sparse_attention(queries, memory, self._sinks, eps, self._frequencies, tokens)


class History:
    """A layer's compressors and, if it is sparse, its indexer."""

    def __init__(
        self, config: Config, layer: int, weights: WeightReader, kernels: Kernels, state: State, frequencies: Tensor
    ) -> None:
        self._config, self._kernels, self._frequencies = config, kernels, frequencies
        name, ratio = f"{config.name_of(layer)}.attn", config.compress_ratios[layer]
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
