"""V4.1's attention: each layer's own window, and entries and choices that several layers share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_attention.attention.shared_entries import Norm
from gpu_attention.attention.sparse_attention import Memory
from gpu_attention.tokens import Tokens
from ktlite.family.batch import Tile
from ktlite.models.deepseek.attention import WindowAttention
from ktlite.models.deepseek.parts import Parts
from ktlite.models.deepseek_v41.config import TextConfig
from ktlite.models.deepseek_v41.tensors import compressor_matrices


@dataclass
class Choices:
    """What the indexers so far chose for a tile's tokens."""

    entries: Tensor | None = None  # by the latest indexer
    blocks: Tensor | None = None  # by the candidate layer


class Attention(WindowAttention):
    """Of a layer without entries, or of a draft block."""

    all_fp8 = True

    def __init__(self, parts: Parts, layer: int, sees_ahead: bool = False, has_indexer: bool = False) -> None:
        super().__init__(parts, layer, has_indexer, sees_ahead)

    def _heads(self, queries: Tensor, memory: Memory, tokens: Tokens) -> Tensor:
        return self._kernels.selected_attention(queries, memory, self._sinks, self._frequencies, tokens)


class CompressedAttention(Attention):
    """Of a layer that also attends to its owner's entries."""

    def __init__(self, parts: Parts, config: TextConfig, layer: int, owner: int) -> None:
        has_indexer = layer in config.index_source_layer_ids
        super().__init__(parts, layer, has_indexer=has_indexer)
        ratio = config.compress_ratios[layer]
        self._entries = parts.state.paged(f"entries_{ratio}", owner)
        keys = parts.state.paged(f"keys_{ratio}", owner)
        self._indexer = Indexer(parts, config, layer, keys, self._frequencies) if has_indexer else None
        self._compressor = None
        if layer == owner:
            self._compressor = Compressor(parts, config, layer, self._entries, keys, self._frequencies)

    def store_entries(self, x: Tensor, tokens: Tokens) -> None:
        """An owner's first step, which no token may skip."""
        if self._compressor:
            self._compressor(x, tokens)

    def with_entries(self, x: Tensor, tile: Tile, choices: Choices) -> Tensor:
        projected = self._project(x, tile.tokens)
        if self._indexer:
            self._indexer(x, projected.index_queries, tile.tokens, choices)
        return self._attend(projected, tile, self._entries, choices.entries)


class Compressor:
    def __init__(
        self, parts: Parts, config: TextConfig, layer: int, entries: Tensor, keys: Tensor, frequencies: Tensor
    ) -> None:
        weights = parts.weights
        name = f"{config.name_of(layer)}.attn"
        self._kernels = parts.kernels
        self._pages = entries, keys
        self._frequencies = frequencies
        self._projection = weights.matrix(*(f"{name}.compressor.{each}" for each in compressor_matrices(config, layer)))
        self._norm = Norm(weights.floats(f"{name}.compressor.norm.weight"), config.rms_norm_eps)
        self._wk = weights.matrix(f"{name}.indexer.wk")
        self._key_norm = Norm(weights.floats(f"{name}.indexer.k_norm.weight"), config.rms_norm_eps)
        self._pending = parts.state.ring("pending", layer) if config.compress_ratios[layer] == 2 else None

    def __call__(self, x: Tensor, tokens: Tokens) -> None:
        kernels = self._kernels
        if self._pending is None:
            latents = kernels.rms_norm(kernels.linear(x, self._projection), self._norm.weight, self._norm.eps)
        else:
            fresh = kernels.linear(x, self._projection, torch.float32)
            latents = kernels.pool_pairs(fresh, self._pending, self._norm, tokens, x.dtype)
            kernels.remember(self._pending, fresh, tokens)
        raw_keys = kernels.linear(latents, self._wk, torch.float32)
        kernels.store_entries(latents, raw_keys, self._key_norm, self._frequencies, tokens, *self._pages)


class Indexer:
    def __init__(self, parts: Parts, config: TextConfig, layer: int, keys: Tensor, frequencies: Tensor) -> None:
        self._config = config
        self._kernels = parts.kernels
        self._keys = keys
        self._frequencies = frequencies
        self._weights_proj = parts.weights.matrix(f"{config.name_of(layer)}.attn.indexer.weights_proj")
        self._picks_blocks = layer == config.candidate_layer

    def __call__(self, x: Tensor, queries: Tensor, tokens: Tokens, choices: Choices) -> None:
        """Brings `choices` up to date."""
        config = self._config
        kernels = self._kernels
        # The model also scales the heads' weights by a positive constant, which cannot change their choice.
        head_weights = kernels.linear(x, self._weights_proj, torch.float32)
        heads = queries.unflatten(1, (-1, config.index_head_dim))
        inputs = heads, head_weights, self._keys, self._frequencies, tokens, config.index_topk
        block_size = config.candidate_block_size
        if self._picks_blocks:
            choices.entries, choices.blocks = kernels.select_candidates(
                *inputs, config.candidate_topk_blocks, block_size
            )
        elif choices.blocks is not None:
            choices.entries = kernels.select_among_candidates(*inputs, choices.blocks, block_size)
        else:
            choices.entries = kernels.select_entries(*inputs, with_hadamard=False)
