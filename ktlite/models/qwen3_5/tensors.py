"""The blocks' shapes, and every tensor of a checkpoint. An MTP block counts as the layer after the last."""

from collections.abc import Container
from dataclasses import replace

from cpu_experts.activation import Activation
from ktlite.family.blocks.attention import AttentionShape
from ktlite.family.blocks.decoder import layer_norms
from ktlite.family.blocks.mlp import MlpShape
from ktlite.family.blocks.moe import MoeShape
from ktlite.family.blocks.norm import NormShape
from ktlite.family.blocks.parts import Tensors, matrices
from ktlite.family.blocks.routed import RoutedShape
from ktlite.family.blocks.vocabulary import VocabularyShape, head_unless_tied
from ktlite.models.qwen3_5.config import Config
from ktlite.models.qwen3_5.delta_net import DeltaNetShape

TEXT_PREFIX = "model.language_model"  # or only "model", in a checkpoint without a vision tower
MTP_NORMS = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")


class Shapes:
    def __init__(self, config: Config, prefix: str = TEXT_PREFIX, stored: Container[str] = ()) -> None:
        """`stored` are the names of a checkpoint's tensors."""
        self.config = text = config.text
        self.prefix = prefix
        self.mtp_layer = text.num_hidden_layers
        hidden = text.hidden_size
        head = head_unless_tied("lm_head", config.has_tied_head, stored)
        self.vocabulary = VocabularyShape(text.vocab_size, hidden, f"{prefix}.embed_tokens", head)
        self.norm = NormShape(text.rms_norm_eps, offset=1.0)
        self.delta_net = DeltaNetShape(text)
        heads = text.num_attention_heads, text.num_key_value_heads, text.head_dim
        self.attention = AttentionShape(hidden, *heads, text.rope, self.norm, output_gate=True)
        self.mtp_attention = replace(self.attention, skips_first=True)
        shared = MlpShape(hidden, text.shared_expert_intermediate_size, Activation())
        self.moe = MoeShape(
            hidden, text.num_experts, "softmax", shared=shared, shared_name="shared_expert",
            shared_gate="shared_expert_gate",
        )  # fmt: skip

    def name_of(self, layer: int) -> str:
        return "mtp.layers.0" if layer == self.mtp_layer else f"{self.prefix}.layers.{layer}"

    def layers(self, with_mtp: bool) -> range:
        return range(self.mtp_layer + 1 if with_mtp else self.mtp_layer)

    def dense_tensors(self, with_mtp: bool) -> Tensors:
        hidden = self.config.hidden_size
        tensors = self.vocabulary.tensors() | {f"{self.prefix}.norm.weight": self.norm.expected(hidden)}
        for layer in self.layers(with_mtp):
            name = self.name_of(layer)
            tensors |= layer_norms(self.norm, hidden, name) | self.moe.tensors(f"{name}.mlp")
            if layer in self.config.linear_layers:
                tensors |= self.delta_net.tensors(f"{name}.linear_attn")
            else:
                tensors |= self.attention.tensors(f"{name}.self_attn")
        if with_mtp:
            tensors |= matrices("mtp", fc=(hidden, 2 * hidden))
            tensors |= {f"{norm}.weight": self.norm.expected(hidden) for norm in MTP_NORMS}
        return tensors

    def routed(self, with_mtp: bool) -> RoutedShape:
        config = self.config
        return RoutedShape(
            modules={layer: f"{self.name_of(layer)}.mlp" for layer in self.layers(with_mtp)},
            model_layers=config.num_hidden_layers,
            per_layer=config.num_experts,
            top_k=config.num_experts_per_tok,
            hidden=config.hidden_size,
            inter=config.moe_intermediate_size,
            activation=Activation(),
            matrices=("gate_proj", "up_proj", "down_proj"),
        )
