"""MiniMax Sparse Attention. A small indexer chooses blocks of tokens for each KV head, which attends to those alone.

The indexer has a query for each KV head and one key, with the norms and the RoPE of the attention itself. A block's
score is its best key's, so no block can be summed up in advance, and every token's key is kept.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from gpu_attention.attention.block_indexer import Selection
from gpu_attention.tokens import PAGE_TOKENS, Tokens
from ktlite.family.blocks.attention import Attention, AttentionShape
from ktlite.family.blocks.parts import Parts, Tensors, matrices
from ktlite.family.contract import Numerics
from ktlite.family.state import Field

_INDEX_PAGES = "index_keys"


@dataclass(frozen=True)
class IndexerShape:
    attention: AttentionShape
    head_dim: int
    selection: Selection

    @property
    def as_attention(self) -> AttentionShape:
        return replace(self.attention, heads=self.attention.kv_heads, kv_heads=1, head_dim=self.head_dim)

    def tensors(self, name: str) -> Tensors:
        """Those that it adds to the attention's."""
        own = self.as_attention
        tensors = matrices(name, index_q_proj=(own.query_rows, own.hidden), index_k_proj=(own.kv_rows, own.hidden))
        return tensors | {f"{name}.index_{part}_norm.weight": own.norm.expected(self.head_dim) for part in "qk"}

    def pages(self, layers: Iterable[int], numerics: Numerics) -> dict[str, Field]:
        """Never FP8: they are a tenth of the cache, and rounding them would change which blocks are chosen."""
        return {_INDEX_PAGES: Field(tuple(layers), PAGE_TOKENS, numerics.activations, self.head_dim)}

    def scratch_bytes(self, numerics: Numerics) -> int:
        """For each token of a tile: its own heads, and one group's results for each chosen block."""
        results = self.selection.top_k * self.attention.query_rows // self.attention.kv_heads
        return self.as_attention.scratch_bytes(numerics) + results * numerics.activations.itemsize


class SparseAttention(Attention):
    def __init__(self, parts: Parts, indexer: IndexerShape, name: str, layer: int) -> None:
        super().__init__(parts, indexer.attention, name, layer, also=("index_q_proj", "index_k_proj"))
        self._selection = indexer.selection
        self._index_transform = indexer.as_attention.transform(
            parts.weights, f"{name}.index_q_norm", f"{name}.index_k_norm"
        )
        self._index_keys = parts.state.paged(_INDEX_PAGES, layer)

    def _attend(self, queries: Tensor, projected: Tensor, tokens: Tokens) -> Tensor:
        kernels = self._kernels
        shape = self._shape
        index_heads = projected[:, shape.query_rows + 2 * shape.kv_rows :].view(len(tokens), shape.kv_heads + 1, -1)
        index_queries = kernels.store_heads(index_heads, self._index_transform, self._index_keys, None, tokens)
        chosen = kernels.select_blocks(index_queries, self._index_keys, self._selection, tokens)
        block_tokens = self._selection.block_tokens
        return kernels.attend_blocks(queries, self._pages, self._scales, self._scale, chosen, block_tokens, tokens)
