"""The keys that transformers' mixtures of experts have in common. It needs no torch."""

from typing import Annotated

from msgspec import Meta, Struct

from ktlite.checkpoint.safetensors.quantization import Quantization
from ktlite.family.blocks.rope_config import Base, Positive, Rope, RopeParameters, Share, resolve_rope

Size = Annotated[int, Meta(gt=0)]
Width = Annotated[int, Meta(gt=0, multiple_of=32)]  # quantised experts have a scale for each 32 values
Layers = Annotated[int, Meta(gt=0, le=4096)]  # each is listed, so a damaged count must not be followed
Experts = Annotated[int, Meta(gt=0, le=4096)]
HeadWidth = Annotated[int, Meta(gt=0, le=256)]  # for the attention kernels' shared memory


class MoeConfig(Struct, frozen=True, kw_only=True):
    vocab_size: Size
    max_position_embeddings: Size
    num_hidden_layers: Layers
    hidden_size: Width
    intermediate_size: Width  # of a routed expert
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: HeadWidth
    num_local_experts: Experts
    num_experts_per_tok: Size
    rms_norm_eps: Positive
    tie_word_embeddings: bool = False
    rope_theta: Base | None = None
    partial_rotary_factor: Share | None = None
    rope_scaling: RopeParameters | None = None
    rope_parameters: RopeParameters | None = None
    quantization_config: Quantization | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok exceeds num_local_experts")

    def resolve_rope(self, rotary_dim: int | None, default_base: float) -> Rope:
        return resolve_rope(
            self.head_dim,
            self.max_position_embeddings,
            {"rope_parameters": self.rope_parameters, "rope_scaling": self.rope_scaling},
            rope_theta=self.rope_theta,
            partial_rotary_factor=self.partial_rotary_factor,
            rotary_dim=rotary_dim,
            default_base=default_base,
        )
