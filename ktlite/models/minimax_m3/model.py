"""MiniMax-M3 as the engine sees it."""

from cpu_experts.formats import Quantized
from gpu_attention.kernels import Kernels
from ktlite.checkpoint import Checkpoint
from ktlite.family.blocks.attention import Attention
from ktlite.family.blocks.decoder import Decoder, DecoderLayer, Mlp, chunk_token_bytes
from ktlite.family.blocks.mlp import GatedMlp
from ktlite.family.blocks.moe import Moe
from ktlite.family.blocks.norm import Norm
from ktlite.family.blocks.parts import Parts
from ktlite.family.blocks.vocabulary import Vocabulary
from ktlite.family.contract import Architecture, Footprint, Model, Numerics, choose_draft_head
from ktlite.family.state import State, StateLayout
from ktlite.family.vision import Vision
from ktlite.family.weights import WeightReader
from ktlite.models.minimax_m3.attention import SparseAttention
from ktlite.models.minimax_m3.config import Config
from ktlite.models.minimax_m3.tensors import MODEL, VISION, Shapes
from ktlite.models.minimax_m3.vision import M3Tower


class MiniMaxM3:
    name = "MiniMax-M3"

    def __init__(self, checkpoint: Checkpoint, speculate: str) -> None:
        self.draft_head: str | None = choose_draft_head(None, speculate)  # configs announce one, and no release has it
        config = checkpoint.settings(Config)
        text = config.text_config
        self._checkpoint = checkpoint
        self._shapes = Shapes(config, checkpoint.tensors)
        checkpoint.verify(self._shapes.tensors(), skipped=VISION)
        self._widest_mlp = max(text.dense_intermediate_size, text.shared_intermediate_size)
        self.vocab_size = text.vocab_size
        self.max_positions = text.rope.context(text.max_position_embeddings)
        self.experts = self._shapes.routed.describe(checkpoint)
        self.conversion = self._shapes.routed.conversion(checkpoint)
        self.vision = Vision(checkpoint, VISION, M3Tower)

    def state_layout(self, numerics: Numerics) -> StateLayout:
        shapes = self._shapes
        pages = shapes.attention.pages(range(len(shapes.layers)), numerics)
        if shapes.indexer:
            pages |= shapes.indexer.pages(shapes.sparse_layers, numerics)
        return StateLayout(pages)

    def footprint(self, numerics: Numerics) -> Footprint:
        shapes = self._shapes
        indexer_bytes = shapes.indexer.scratch_bytes(numerics) if shapes.indexer else 0
        return Footprint(
            weights=sum(self._checkpoint.tensors[name].size for name in shapes.dense_tensors()),
            per_chunk_token=chunk_token_bytes(self.experts.hidden, self._widest_mlp, numerics),
            per_tile_token=shapes.attention.scratch_bytes(numerics) + indexer_bytes,
            embedding=shapes.vocabulary.untied_bytes(self._checkpoint),
        )

    def read_expert(self, layer: int, expert: int) -> list[Quantized]:
        return self._shapes.routed.read(self._checkpoint, layer, expert)

    def load(self, weights: WeightReader, kernels: Kernels, state: State, numerics: Numerics) -> Model:
        shapes = self._shapes
        parts = Parts(weights, kernels, state, numerics)
        layers = [
            DecoderLayer(parts, shapes.norm, name, self._attention(parts, layer), self._mlp(parts, layer))
            for layer, name in enumerate(shapes.layers)
        ]
        final_norm = Norm(parts, shapes.norm, f"{MODEL}.norm")
        encoder = self.vision.load(state.pages.device, numerics)
        return Decoder(Vocabulary(parts, shapes.vocabulary), layers, final_norm, encoder)

    def _attention(self, parts: Parts, layer: int) -> Attention:
        shapes = self._shapes
        name = f"{shapes.layers[layer]}.self_attn"
        if shapes.indexer and layer in shapes.sparse_layers:
            return SparseAttention(parts, shapes.indexer, name, layer)
        return Attention(parts, shapes.attention, name, layer)

    def _mlp(self, parts: Parts, layer: int) -> Mlp:
        shapes = self._shapes
        mixtures = shapes.routed.modules
        if layer in mixtures:
            return Moe(parts, shapes.moe, mixtures[layer], expert_layer=list(mixtures).index(layer))
        return GatedMlp(parts, shapes.dense_mlp, f"{shapes.layers[layer]}.mlp")


def describe(checkpoint: Checkpoint, speculate: str = "off") -> Architecture:
    return MiniMaxM3(checkpoint, speculate)
