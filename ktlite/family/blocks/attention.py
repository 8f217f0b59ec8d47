"""Grouped-query attention over pages, with norms on its queries and keys."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gpu_attention.attention.kv_cache import HeadTransform
from gpu_attention.tokens import PAGE_TOKENS, Tokens
from ktlite.family.batch import Tile
from ktlite.family.blocks.norm import NormShape
from ktlite.family.blocks.parts import Parts, Tensors, matrices
from ktlite.family.blocks.rope import rope_frequencies
from ktlite.family.blocks.rope_config import Rope
from ktlite.family.contract import Numerics
from ktlite.family.state import Field
from ktlite.family.weights import WeightReader

PAGES = "keys_and_values"


@dataclass(frozen=True)
class AttentionShape:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    norm: NormShape
    norm_over: Literal["head", "all_heads"] = "head"  # what one statistic covers, of the queries or of the keys
    output_gate: bool = False  # in `q_proj`, each head's query is followed by a gate for its output
    skips_first: bool = False  # position 0 holds no row, because the block runs one position ahead

    @property
    def query_rows(self) -> int:
        return self.heads * self.head_dim * (2 if self.output_gate else 1)

    @property
    def kv_rows(self) -> int:
        return self.kv_heads * self.head_dim

    def tensors(self, name: str) -> Tensors:
        tensors = matrices(
            name,
            q_proj=(self.query_rows, self.hidden),
            k_proj=(self.kv_rows, self.hidden),
            v_proj=(self.kv_rows, self.hidden),
            o_proj=(self.hidden, self.heads * self.head_dim),
        )
        for norm, heads in ("q_norm", self.heads), ("k_norm", self.kv_heads):
            width = self.head_dim if self.norm_over == "head" else heads * self.head_dim
            tensors[f"{name}.{norm}.weight"] = self.norm.expected(width)
        return tensors

    def pages(self, layers: Iterable[int], numerics: Numerics) -> dict[str, Field]:
        """For a `StateLayout`."""
        return {PAGES: Field(tuple(layers), PAGE_TOKENS, numerics.kv_dtype, 2 * self.kv_rows)}

    def scratch_bytes(self, numerics: Numerics) -> int:
        """For each token of a tile: the projections, the queries, the results, and those again for their splits."""
        values = self.query_rows + 2 * self.kv_rows + 3 * self.heads * self.head_dim
        return values * numerics.activations.itemsize

    def transform(self, weights: WeightReader, query_norm: str, key_norm: str) -> HeadTransform:
        """With the weights of these two norms."""
        per_head = [
            self.norm.weight(weights, name).view(-1, self.head_dim).expand(heads, -1)
            for name, heads in ((query_norm, self.heads), (key_norm, self.kv_heads))
        ]
        norm = torch.cat(per_head)
        if self.rope.yarn:  # a rotation is linear, so its factor can come before it
            norm[:, : self.rope.channels] *= self.rope.yarn.attention_factor
        return HeadTransform(
            self.heads,
            self.kv_heads,
            rope_frequencies(self.rope).to(norm.device),
            norm,
            self.norm.eps,
            norm_over_all_heads=self.norm_over == "all_heads",
            gated=self.output_gate,
        )


class Attention:
    def __init__(self, parts: Parts, shape: AttentionShape, name: str, layer: int, also: Iterable[str] = ()) -> None:
        """`also` are further linear layers of the module, whose outputs come of the same product as the heads."""
        weights = parts.weights
        self._kernels = parts.kernels
        self._shape = shape
        self._scale = shape.head_dim**-0.5
        self._projection = weights.matrix(*(f"{name}.{part}" for part in ("q_proj", "k_proj", "v_proj", *also)))
        self._transform = shape.transform(weights, f"{name}.q_norm", f"{name}.k_norm")
        self._pages = parts.state.paged(PAGES, layer)
        self._scales = None
        if parts.numerics.fp8_cache:
            self._scales = torch.tensor(weights.kv_scales(name), dtype=torch.float32, device=self._pages.device)
        self._out = weights.matrix(f"{name}.o_proj")

    def __call__(self, x: Tensor, tile: Tile) -> Tensor:
        """float32 [T, D], for one tile's tokens."""
        queries, projected = self.store(x, tile)
        attended = self._attend(queries, projected, tile.tokens)
        return self._kernels.linear(attended.flatten(1), self._out, torch.float32)

    def store(self, x: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        """Put the tile's keys and values in their pages. Returns its queries, and all its projections."""
        shape = self._shape
        projected = self._kernels.linear(x, self._projection)
        heads = projected[:, : shape.query_rows + 2 * shape.kv_rows].view(len(x), -1, shape.head_dim)
        stored = self._pages, self._scales
        return self._kernels.store_heads(heads, self._transform, *stored, tile.tokens, tile.rope_lags), projected

    def _attend(self, queries: Tensor, projected: Tensor, tokens: Tokens) -> Tensor:
        gates = None
        if self._shape.output_gate:
            gates = projected[:, : self._shape.query_rows].view(len(queries), -1, 2, self._shape.head_dim)[:, :, 1]
        return self._kernels.paged_attention(
            queries, self._pages, self._scales, self._scale, tokens, gates, self._shape.skips_first
        )
