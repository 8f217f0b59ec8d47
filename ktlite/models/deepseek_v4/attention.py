"""V4's attention: a sliding window of recent tokens, and KV entries compressed from all earlier ones."""

import torch
from torch import Tensor

from gpu_attention.attention.compressor import Compressor
from gpu_attention.attention.sparse_attention import Memory
from gpu_attention.tokens import Tokens
from ktlite.family.batch import Tile
from ktlite.models.deepseek.attention import WindowAttention
from ktlite.models.deepseek.parts import Parts
from ktlite.models.deepseek_v4.config import SPARSE_RATIO


class Attention(WindowAttention):
    all_fp8 = False

    def __init__(self, parts: Parts, layer: int, sees_ahead: bool = False) -> None:
        ratio = parts.config.compress_ratios[layer]
        super().__init__(parts, layer, ratio == SPARSE_RATIO, sees_ahead)
        self._compressed = CompressedKV(parts, layer, self._frequencies) if ratio else None

    def __call__(self, x: Tensor, tile: Tile) -> Tensor:
        if not self._compressed:
            return super().__call__(x, tile)
        projected = self._project(x, tile.tokens)
        return self._attend(projected, tile, *self._compressed(x, projected.index_queries, tile.tokens))

    def _heads(self, queries: Tensor, memory: Memory, tokens: Tokens) -> Tensor:
        eps = self._config.rms_norm_eps
        return self._kernels.sparse_attention(queries, memory, self._sinks, eps, self._frequencies, tokens)


class CompressedKV:
    """A layer's compressors and, if it is sparse, its indexer."""

    def __init__(self, parts: Parts, layer: int, frequencies: Tensor) -> None:
        config = parts.config
        weights = parts.weights
        state = parts.state
        self._config = config
        self._kernels = parts.kernels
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
