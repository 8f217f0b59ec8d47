"""MiniMax-M3 in GGUF files. They have no keys for the activation, and make just the layers with experts sparse."""

from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from ktlite.checkpoint.files import damaged
from ktlite.checkpoint.gguf.metadata import Metadata
from ktlite.checkpoint.gguf.splits import Splits
from ktlite.checkpoint.gguf.translation import Size
from ktlite.checkpoint.stored import Stored
from ktlite.family.blocks.config import Layers
from ktlite.family.blocks.gguf import MoeTranslation

_INDEXER_KEYS = {
    "head_count": "sparse_num_index_heads",
    "key_length": "sparse_index_dim",
    "top_k": "sparse_topk_blocks",
    "block_size": "sparse_block_size",
    "local_blocks": "sparse_local_block",
}
_MLP = ("gate", "up", "down")
_NORM = "norm.weight"


class Translation(MoeTranslation):
    prefix = "language_model."
    in_layers: ClassVar = {
        **MoeTranslation.in_layers,
        **{f"ffn_{part}.weight": f"mlp.{part}_proj.weight" for part in _MLP},
        **{f"ffn_{part}_shexp.weight": f"block_sparse_moe.shared_experts.{part}_proj.weight" for part in _MLP},
        **{
            f"indexer.{part}.weight": f"self_attn.index_{part}.weight"
            for part in ("q_proj", "k_proj", "q_norm", "k_norm")
        },
    }

    def __init__(self, splits: Splits, keys: Metadata, vocab_size: int) -> None:
        super().__init__(splits, keys, vocab_size)
        layers = keys.get("block_count", Layers)
        dense = keys.get("leading_dense_block_count", Annotated[int, Meta(ge=0, lt=layers)], 0)
        flags = [0] * dense + [1] * (layers - dense)
        indexer = {name: keys.get(f"attention.indexer.{key}", Size) for key, name in _INDEXER_KEYS.items()}
        text_config = self.common | {
            "dense_intermediate_size": keys.get("feed_forward_length", Size),
            "shared_intermediate_size": self.common["intermediate_size"],
            "routed_scaling_factor": keys.get("expert_weights_scale", float, 0) or 1.0,  # 0 means not set
            "moe_layer_freq": flags,
            "sparse_attention_config": indexer | {"sparse_attention_freq": flags},
        }
        self.config = {"model_type": "minimax_m3_vl", "num_hidden_layers": layers, "text_config": text_config}
        keys.fix({"expert_shared_count": 1})
        keys.refuse_unread()

    def official_tensors(self, layer: int | None, name: str, stored: Stored) -> Mapping[str, Stored]:
        if name.endswith(_NORM) and stored.dtype != "F32":
            raise damaged(stored.file, f"stores {name} as {stored.dtype}, where llama.cpp's converter writes F32")
        return super().official_tensors(layer, name, stored)

    def read(self, name: str, read_stored: Callable[[str], np.ndarray]) -> np.ndarray:
        """The files hold a norm's 1 + w."""
        data = read_stored(name)
        return (data.view(np.float32) - 1).view(np.uint8) if name.endswith(_NORM) else data
