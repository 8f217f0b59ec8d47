"""The shapes of MiniMax-M3's blocks, and so every tensor of its text model."""

from collections.abc import Container

from cpu_experts.activation import Activation
from gpu_attention.attention.block_indexer import Selection
from ktlite.family.blocks.attention import AttentionShape
from ktlite.family.blocks.decoder import layer_norms
from ktlite.family.blocks.mlp import MlpShape
from ktlite.family.blocks.moe import MoeShape
from ktlite.family.blocks.norm import NormShape
from ktlite.family.blocks.parts import Tensors
from ktlite.family.blocks.routed import RoutedShape
from ktlite.family.blocks.vocabulary import VocabularyShape, head_unless_tied
from ktlite.models.minimax_m3.attention import IndexerShape
from ktlite.models.minimax_m3.config import Config

MODEL = "language_model.model"
VISION = ("vision_tower.", "multi_modal_projector.", "patch_merge_mlp.")


class Shapes:
    def __init__(self, whole: Config, stored: Container[str] = ()) -> None:
        """`stored` are the names of a checkpoint's tensors."""
        config = whole.text_config
        hidden = config.hidden_size
        self.layers = [f"{MODEL}.layers.{layer}" for layer in range(config.num_hidden_layers)]
        head = head_unless_tied("language_model.lm_head", whole.is_tied, stored)
        self.vocabulary = VocabularyShape(config.vocab_size, hidden, f"{MODEL}.embed_tokens", head)
        self.norm = NormShape(config.rms_norm_eps, offset=1.0)

        heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        self.attention = AttentionShape(hidden, *heads, config.rope, self.norm)
        self.sparse_layers = config.sparse_layers
        self.indexer = None
        if self.sparse_layers:
            index_dim, *selection = config.indexer
            self.indexer = IndexerShape(self.attention, index_dim, Selection(*selection))

        activation = Activation(limit=config.swiglu_limit, alpha=config.swiglu_alpha, up_offset=1.0)
        self.dense_mlp = MlpShape(hidden, config.dense_intermediate_size, activation)
        self.moe = MoeShape(
            hidden,
            config.num_local_experts,
            "sigmoid",
            total=config.routed_scaling_factor,
            bias="e_score_correction_bias",
            shared=MlpShape(hidden, config.shared_intermediate_size, activation),
        )
        mixtures = {layer: f"{self.layers[layer]}.block_sparse_moe" for layer in config.moe_layers}
        self.routed = RoutedShape.of(config, mixtures, activation)

    def dense_tensors(self) -> Tensors:
        hidden = self.vocabulary.hidden
        tensors = self.vocabulary.tensors() | {f"{MODEL}.norm.weight": self.norm.expected(hidden)}
        for layer, name in enumerate(self.layers):
            tensors |= layer_norms(self.norm, hidden, name)
            tensors |= self.attention.tensors(f"{name}.self_attn")
            if self.indexer and layer in self.sparse_layers:
                tensors |= self.indexer.tensors(f"{name}.self_attn")
            if layer in self.routed.modules:
                tensors |= self.moe.tensors(self.routed.modules[layer])
            else:
                tensors |= self.dense_mlp.tensors(f"{name}.mlp")
        return tensors

    def tensors(self) -> Tensors:
        return self.dense_tensors() | self.routed.tensors()
