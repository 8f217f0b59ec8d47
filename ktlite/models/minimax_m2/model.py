"""MiniMax-M2 as the engine sees it."""

from cpu_experts.formats import Quantized
from gpu_attention.kernels import Kernels
from ktlite.checkpoint import Checkpoint
from ktlite.family.blocks.attention import Attention
from ktlite.family.blocks.decoder import Decoder, DecoderLayer, chunk_token_bytes
from ktlite.family.blocks.moe import Moe
from ktlite.family.blocks.norm import Norm
from ktlite.family.blocks.parts import Parts
from ktlite.family.blocks.vocabulary import Vocabulary
from ktlite.family.contract import Architecture, Footprint, Model, Numerics, choose_draft_head
from ktlite.family.state import State, StateLayout
from ktlite.family.weights import WeightReader
from ktlite.models.minimax_m2.config import Config
from ktlite.models.minimax_m2.tensors import Shapes


class MiniMaxM2:
    name = "MiniMax-M2"

    def __init__(self, checkpoint: Checkpoint, speculate: str) -> None:
        self.draft_head: str | None = choose_draft_head(None, speculate)  # configs announce one, and no release has it
        config = checkpoint.settings(Config)
        self._checkpoint = checkpoint
        self._shapes = Shapes(config, checkpoint.tensors)
        checkpoint.verify(self._shapes.tensors())
        self.full_attention_width = config.num_hidden_layers * config.num_attention_heads * config.head_dim
        self.vocab_size = config.vocab_size
        self.max_positions = config.rope.context(config.max_position_embeddings)
        self.experts = self._shapes.routed.describe(checkpoint)
        self.conversion = self._shapes.routed.conversion(checkpoint)

    def state_layout(self, numerics: Numerics) -> StateLayout:
        return StateLayout(self._shapes.attention.pages(range(len(self._shapes.layers)), numerics))

    def footprint(self, numerics: Numerics) -> Footprint:
        return Footprint(
            weights=sum(self._checkpoint.tensors[name].size for name in self._shapes.dense_tensors()),
            per_chunk_token=chunk_token_bytes(self.experts.hidden, 0, numerics),
            per_tile_token=self._shapes.attention.scratch_bytes(numerics),
            embedding=self._shapes.vocabulary.untied_bytes(self._checkpoint),
        )

    def read_expert(self, layer: int, expert: int) -> list[Quantized]:
        return self._shapes.routed.read(self._checkpoint, layer, expert)

    def load(self, weights: WeightReader, kernels: Kernels, state: State, numerics: Numerics) -> Model:
        shapes = self._shapes
        parts = Parts(weights, kernels, state, numerics)
        layers = []
        for layer, name in enumerate(shapes.layers):
            attention = Attention(parts, shapes.attention, f"{name}.self_attn", layer)
            experts = Moe(parts, shapes.moe, f"{name}.block_sparse_moe", layer)
            layers.append(DecoderLayer(parts, shapes.norm, name, attention, experts))
        return Decoder(Vocabulary(parts, shapes.vocabulary), layers, Norm(parts, shapes.norm, "model.norm"))


def describe(checkpoint: Checkpoint, speculate: str = "off") -> Architecture:
    return MiniMaxM2(checkpoint, speculate)
