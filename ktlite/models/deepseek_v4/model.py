"""DeepSeek-V4 as the engine sees it."""

import numpy as np

from gpu_attention.kernels import Kernels
from ktlite.checkpoint.checkpoint import Checkpoint
from ktlite.checkpoint.weights import WeightReader, not_finite
from ktlite.layers.family import Architecture, ExpertShape, Footprint, Model, Numerics
from ktlite.layers.state import State, StateLayout
from ktlite.models.deepseek_v4.attention import state_layout
from ktlite.models.deepseek_v4.config import Config
from ktlite.models.deepseek_v4.network import Network
from ktlite.models.deepseek_v4.tensors import DRAFT_PREFIX, EXPERT_MATRICES, expected_tensors


class DeepSeekV4:
    name = "DeepSeek-V4"
    notices: tuple[str, ...] = ()

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._config = config = checkpoint.settings(Config)
        expected = expected_tensors(config)
        checkpoint.verify(expected, skipped=(DRAFT_PREFIX,))
        self._dense_bytes = sum(checkpoint.tensors[name].size for name in expected if ".experts." not in name)
        self.vocab_size, self.max_positions = config.vocab_size, config.max_position_embeddings
        self.experts = ExpertShape(
            layers=config.num_hidden_layers,
            per_layer=config.n_routed_experts,
            top_k=config.num_experts_per_tok,
            hidden=config.hidden_size,
            inter=config.moe_intermediate_size,
            limit=config.swiglu_limit,
        )

    def state_layout(self, numerics: Numerics) -> StateLayout:
        return state_layout(self._config, numerics.rounded_cache)

    def footprint(self, numerics: Numerics) -> Footprint:
        config, size = self._config, numerics.activations.itemsize
        heads = config.num_attention_heads * config.head_dim
        return Footprint(
            weights=self._dense_bytes,
            # The streams and the experts' input, and their float32 output.
            per_chunk_token=config.hidden_size * (5 * size + 4),
            # Queries and their results, and two generations of streams.
            per_tile_token=(2 * heads + config.index_n_heads * config.index_head_dim + 12 * config.hidden_size) * size,
        )

    def read_expert(self, layer: int, expert: int) -> list[tuple[np.ndarray, np.ndarray]]:
        matrices = []
        for matrix in EXPERT_MATRICES:
            name = f"layers.{layer}.ffn.experts.{expert}.{matrix}"
            scales = self._checkpoint.read(f"{name}.scale")
            if scales.max() == 0xFF:
                raise not_finite(self._checkpoint, f"{name}.scale")
            matrices.append((self._checkpoint.read(f"{name}.weight"), scales))
        return matrices

    def load(self, weights: WeightReader, kernels: Kernels, state: State, numerics: Numerics) -> Model:
        return Network(self._config, weights, kernels, state, numerics.activations)


def describe(checkpoint: Checkpoint) -> Architecture:
    return DeepSeekV4(checkpoint)
