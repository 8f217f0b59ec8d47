"""The part of attention that every layer has: its projections, and a sliding window of recent tokens."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from torch import Tensor

from gpu_attention.attention.sparse_attention import Memory
from gpu_attention.tokens import Tokens
from ktlite.family.batch import Tile
from ktlite.models.deepseek.parts import Parts
from ktlite.models.deepseek.rope import rotary_frequencies


class Projected(NamedTuple):
    queries: Tensor  # [T, H, d]
    index_queries: Tensor  # [T, Hi × di], or no columns without an indexer
    kv: Tensor  # [T, row], as the window stores it


class WindowAttention(ABC):
    all_fp8: ClassVar[bool]  # whether a packed window row's rotary channels are FP8 too

    def __init__(self, parts: Parts, layer: int, has_indexer: bool, sees_ahead: bool) -> None:
        """With `sees_ahead`, as in DSpark, all tokens see the window and each other, and their rows are not kept."""
        config = parts.config
        weights = parts.weights
        self._config = config
        self._layer = layer
        self._kernels = parts.kernels
        self._state = parts.state
        self._sees_ahead = sees_ahead
        name = f"{config.name_of(layer)}.attn"
        # Matrices with the same input are stacked, to make one product.
        self._wq_a_and_wkv = weights.matrix(f"{name}.wq_a", f"{name}.wkv")
        self._q_norm = weights.floats(f"{name}.q_norm.weight")
        self._kv_norm = weights.floats(f"{name}.kv_norm.weight")
        if has_indexer:
            self._wq_b = weights.matrix(f"{name}.wq_b", f"{name}.indexer.wq_b")
        else:
            self._wq_b = weights.matrix(f"{name}.wq_b")
        self._sinks = weights.floats(f"{name}.attn_sink")
        self._wo_a = weights.matrix(f"{name}.wo_a")
        self._wo_b = weights.matrix(f"{name}.wo_b")
        self._frequencies = rotary_frequencies(config, config.compress_ratios[layer]).to(self._sinks.device)
        self._window = parts.state.ring("window", layer)

    def __call__(self, x: Tensor, tile: Tile) -> Tensor:
        return self._attend(self._project(x, tile.tokens), tile)

    def absorb(self, x: Tensor, tokens: Tokens, places: Tokens | None = None) -> None:
        """Only add the tokens to the window, at `places` if those are not their positions."""
        _, kv = self._latent_and_row(x, tokens)
        self._kernels.remember(self._window, kv, places or tokens)

    @abstractmethod
    def _heads(self, queries: Tensor, memory: Memory, tokens: Tokens) -> Tensor:
        """The family's attention kernel."""

    def _latent_and_row(self, x: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The queries' low-rank latent, and each token's KV vector as the window stores it."""
        q_latent, kv = self._kernels.linear(x, self._wq_a_and_wkv).tensor_split([self._config.q_lora_rank], 1)
        return q_latent, self._kernels.window_rows(
            kv, self._kv_norm, self._config.rms_norm_eps, self._frequencies, tokens, self._window.dtype, self.all_fp8
        )

    def _project(self, x: Tensor, tokens: Tokens) -> Projected:
        config = self._config
        kernels = self._kernels
        q_latent, kv = self._latent_and_row(x, tokens)
        both = kernels.linear(kernels.rms_norm(q_latent, self._q_norm, config.rms_norm_eps), self._wq_b)
        queries, index_queries = both.tensor_split([config.num_attention_heads * config.head_dim], 1)
        return Projected(queries.unflatten(1, (-1, config.head_dim)), index_queries, kv)

    def _attend(
        self, projected: Projected, tile: Tile, entries: Tensor | None = None, selected: Tensor | None = None
    ) -> Tensor:
        config = self._config
        kernels = self._kernels
        window = config.sliding_window + config.dspark_block_size if self._sees_ahead else config.sliding_window
        memory = Memory(window, projected.kv, self._window, entries, selected, self._sees_ahead)
        heads = self._heads(projected.queries, memory, tile.tokens)
        if not self._sees_ahead:
            kernels.remember(self._window, projected.kv, tile.tokens)
        if tile.snapshot:
            self._state.save(tile.snapshot, self._layer)
        return kernels.linear(kernels.linear(heads.flatten(1), self._wo_a, groups=config.o_groups), self._wo_b)
