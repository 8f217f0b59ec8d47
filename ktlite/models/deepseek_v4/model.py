"""DeepSeek-V4 as the engine sees it."""

import numpy as np

from gpu_attention.kernels import Kernels
from ktlite.checkpoint import Checkpoint
from ktlite.family.contract import Architecture, ExpertShape, Footprint, Model, Numerics, choose_draft_head
from ktlite.family.state import State, StateLayout
from ktlite.family.weights import WeightReader, not_finite
from ktlite.models.deepseek_v4.config import Config, DraftKind
from ktlite.models.deepseek_v4.layer import Parts
from ktlite.models.deepseek_v4.layout import state_layout
from ktlite.models.deepseek_v4.network import Network
from ktlite.models.deepseek_v4.tensors import DRAFT_PREFIX, EXPERT_MATRICES, draft_tensors, expected_tensors


class DeepSeekV4:
    name = "DeepSeek-V4"
    notices: tuple[str, ...] = ()

    def __init__(self, checkpoint: Checkpoint, speculate: str) -> None:
        self._checkpoint = checkpoint
        self._config = config = checkpoint.settings(Config)
        self._draft = draft = choose_draft_head(_stored_head(checkpoint, config), speculate)
        self.draft_head: str | None = draft
        expected = expected_tensors(config) | (draft_tensors(config, draft) if draft else {})
        checkpoint.verify(expected, skipped=(DRAFT_PREFIX,))
        self._dense_bytes = sum(checkpoint.tensors[name].size for name in expected if ".experts." not in name)
        self.vocab_size, self.max_positions = config.vocab_size, config.max_position_embeddings
        self.experts = ExpertShape(
            layers=config.draft_layers.stop if draft else config.num_hidden_layers,
            per_layer=config.n_routed_experts,
            top_k=config.num_experts_per_tok,
            hidden=config.hidden_size,
            inter=config.moe_intermediate_size,
            limit=config.swiglu_limit,
            table_layers=min(config.num_hash_layers, config.num_hidden_layers),
            draft_layers=len(config.draft_layers) if draft else 0,
        )

    def state_layout(self, numerics: Numerics) -> StateLayout:
        return state_layout(self._config, numerics, self._draft)

    def footprint(self, numerics: Numerics) -> Footprint:
        config, size = self._config, numerics.activations.itemsize
        heads = config.num_attention_heads * config.head_dim
        return Footprint(
            weights=self._dense_bytes,
            # The streams, the experts' input and the draft head's, and the experts' float32 output.
            per_chunk_token=config.hidden_size * ((5 + 2 * (self._draft == "dspark")) * size + 4),
            # Queries and their results, and two generations of streams.
            per_tile_token=(2 * heads + config.index_n_heads * config.index_head_dim + 12 * config.hidden_size) * size,
        )

    def read_expert(self, layer: int, expert: int) -> list[tuple[np.ndarray, np.ndarray]]:
        matrices = []
        for matrix in EXPERT_MATRICES:
            name = f"{self._config.name_of(layer)}.ffn.experts.{expert}.{matrix}"
            scales = self._checkpoint.read(f"{name}.scale")
            if scales.max() == 0xFF:
                raise not_finite(self._checkpoint, f"{name}.scale")
            matrices.append((self._checkpoint.read(f"{name}.weight"), scales))
        return matrices

    def load(self, weights: WeightReader, kernels: Kernels, state: State, numerics: Numerics) -> Model:
        return Network(Parts(self._config, weights, kernels, state), numerics.activations, self._draft)


def _stored_head(checkpoint: Checkpoint, config: Config) -> DraftKind | None:
    if config.draft_layers and "mtp.0.main_proj.weight" in checkpoint.tensors:
        return "dspark"
    return "mtp" if len(config.draft_layers) == 1 and "mtp.0.e_proj.weight" in checkpoint.tensors else None


def describe(checkpoint: Checkpoint, speculate: str = "off") -> Architecture:
    return DeepSeekV4(checkpoint, speculate)
