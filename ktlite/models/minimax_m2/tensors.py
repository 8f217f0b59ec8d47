"""The shapes of MiniMax-M2's blocks, and so every tensor of its checkpoints."""

from collections.abc import Container

from cpu_experts.activation import Activation
from ktlite.family.blocks.attention import AttentionShape
from ktlite.family.blocks.decoder import layer_norms
from ktlite.family.blocks.moe import MoeShape
from ktlite.family.blocks.norm import NormShape
from ktlite.family.blocks.parts import Tensors
from ktlite.family.blocks.routed import RoutedShape
from ktlite.family.blocks.vocabulary import VocabularyShape, head_unless_tied
from ktlite.models.minimax_m2.config import Config


class Shapes:
    def __init__(self, config: Config, stored: Container[str] = ()) -> None:
        """`stored` are the names of a checkpoint's tensors."""
        hidden = config.hidden_size
        self.layers = [f"model.layers.{layer}" for layer in range(config.num_hidden_layers)]
        head = head_unless_tied("lm_head", config.tie_word_embeddings, stored)
        self.vocabulary = VocabularyShape(config.vocab_size, hidden, head=head)
        self.norm = NormShape(config.rms_norm_eps)
        self.attention = AttentionShape(
            hidden,
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            config.rope,
            self.norm,
            norm_over="all_heads",
        )
        self.moe = MoeShape(hidden, config.num_local_experts, "sigmoid", bias="e_score_correction_bias")
        mixtures = {layer: f"{name}.block_sparse_moe" for layer, name in enumerate(self.layers)}
        self.routed = RoutedShape.of(config, mixtures, Activation())

    def dense_tensors(self) -> Tensors:
        hidden = self.vocabulary.hidden
        tensors = self.vocabulary.tensors() | {"model.norm.weight": self.norm.expected(hidden)}
        for name in self.layers:
            tensors |= layer_norms(self.norm, hidden, name)
            tensors |= self.attention.tensors(f"{name}.self_attn")
            tensors |= self.moe.tensors(f"{name}.block_sparse_moe")
        return tensors

    def tensors(self) -> Tensors:
        return self.dense_tensors() | self.routed.tensors()
