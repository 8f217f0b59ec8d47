"""V4's attention: a sliding window of recent tokens, and KV entries compressed from all earlier ones."""

import torch
from torch import Tensor

from gpu_attention.attention.compressor import Compressor
from gpu_attention.attention.sparse_attention import Memory
from gpu_attention.kernels import Kernels
from gpu_attention.tokens import Tokens
from ktlite.family.batch import Tile
from ktlite.family.state import State
from ktlite.family.weights import WeightReader
from ktlite.models.deepseek.rope import rotary_frequencies
from ktlite.models.deepseek_v4.config import SPARSE_RATIO, Config


class Attention:
    def __init__(self, config: Config, layer: int, weights: WeightReader, kernels: Kernels, state: State) -> None:
        self._config = config
        self._layer = layer
        self._kernels = kernels
        self._state = state
        name = f"{config.name_of(layer)}.attn"
        ratio = config.compress_ratios[layer]
        # Matrices with the same input are stacked, to make one product.
        self._wq_a_and_wkv = weights.matrix(f"{name}.wq_a", f"{name}.wkv")
        self._q_norm = weights.floats(f"{name}.q_norm.weight")
        self._kv_norm = weights.floats(f"{name}.kv_norm.weight")
        if ratio == SPARSE_RATIO:
            self._wq_b = weights.matrix(f"{name}.wq_b", f"{name}.indexer.wq_b")
        else:
            self._wq_b = weights.matrix(f"{name}.wq_b")
        self._sinks = weights.floats(f"{name}.attn_sink")
        self._wo_a = weights.matrix(f"{name}.wo_a")
        self._wo_b = weights.matrix(f"{name}.wo_b")
        self._frequencies = rotary_frequencies(config, ratio).to(self._sinks.device)
        self._window = state.ring("window", layer)
        self._compressed = CompressedKV(config, layer, weights, kernels, state, self._frequencies) if ratio else None

    def __call__(self, x: Tensor, tile: Tile) -> Tensor:
        config = self._config
        kernels = self._kernels
        q_latent, kv = self._project(x, tile.tokens)
        queries = kernels.linear(kernels.rms_norm(q_latent, self._q_norm, config.rms_norm_eps), self._wq_b)
        heads = self._attend(x, queries, kv, tile.tokens)
        if tile.snapshot:
            self._state.save(tile.snapshot, self._layer)
        grouped = kernels.linear(heads.flatten(1), self._wo_a, groups=config.o_groups)
        return kernels.linear(grouped, self._wo_b)

    def absorb(self, x: Tensor, tokens: Tokens, places: Tokens | None = None) -> None:
        """Only add the tokens to the window, at `places` if those are not their positions."""
        _, kv = self._project(x, tokens)
        self._kernels.remember(self._window, kv, places or tokens)

    def _project(self, x: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The queries' low-rank latent, and each token's KV vector as the window stores it."""
        q_latent, kv = self._kernels.linear(x, self._wq_a_and_wkv).tensor_split([self._config.q_lora_rank], 1)
        eps = self._config.rms_norm_eps
        return q_latent, self._kernels.window_rows(
            kv, self._kv_norm, eps, self._frequencies, tokens, self._window.dtype
        )

    def _attend(self, x: Tensor, queries: Tensor, kv: Tensor, tokens: Tokens) -> Tensor:
        config = self._config
        queries, index_queries = queries.tensor_split([config.num_attention_heads * config.head_dim], 1)
        if self._compressed:
            entries, selected = self._compressed(x, index_queries, tokens)
            memory = Memory(config.sliding_window, kv, self._window, entries, selected)
        else:
            memory = Memory(config.sliding_window, kv, self._window)
        heads = self._sparse_attention(queries, memory, tokens)
        self._kernels.remember(self._window, kv, tokens)
        return heads

    def _sparse_attention(self, queries: Tensor, memory: Memory, tokens: Tokens) -> Tensor:
        queries = queries.unflatten(1, (-1, self._config.head_dim))
        eps = self._config.rms_norm_eps
        return self._kernels.sparse_attention(queries, memory, self._sinks, eps, self._frequencies, tokens)


class CompressedKV:
    """A layer's compressors and, if it is sparse, its indexer."""

    def __init__(
        self, config: Config, layer: int, weights: WeightReader, kernels: Kernels, state: State, frequencies: Tensor
    ) -> None:
        self._config = config
        self._kernels = kernels
        self._frequencies = frequencies
        name = f"{config.name_of(layer)}.attn"
        ratio = config.compress_ratios[layer]
        self._pending = state.ring(f"pending_{ratio}", layer)
        self._entries = state.paged(f"entries_{ratio}", layer)
        self._keys = state.paged("keys", layer) if ratio == SPARSE_RATIO else None

        outputs = {f"{name}.compressor": self._entries}
        if self._keys is not None:
            outputs[f"{name}.indexer.compressor"] = self._keys
        projections = [f"{compressor}.{part}" for compressor in outputs for part in ("wkv", "wgate")]
        if self._keys is not None:
            projections.append(f"{name}.indexer.weights_proj")
        self._projections = weights.matrix(*projections)
        self._compressors: list[tuple[Compressor, slice, Tensor]] = []
        first = 0
        for prefix, pages in outputs.items():
            bias = weights.floats(f"{prefix}.ape")
            norm = weights.floats(f"{prefix}.norm.weight")
            compressor = Compressor(bias, norm, config.rms_norm_eps, makes_keys=pages is self._keys)
            columns = slice(first, first + 2 * bias.shape[1])  # its values, then its gates
            self._compressors.append((compressor, columns, pages))
            first = columns.stop

    def __call__(self, x: Tensor, index_queries: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor | None]:
        """The layer's entries, now with these tokens' too, and which of them each token attends to."""
        config = self._config
        kernels = self._kernels
        projected = kernels.linear(x, self._projections, torch.float32)
        fresh, head_weights = projected.tensor_split([self._pending.shape[2]], 1)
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
