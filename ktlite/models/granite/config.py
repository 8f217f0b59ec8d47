"""The keys of Granite MoE's config that shape the model."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Size = Annotated[int, Meta(gt=0)]
Blocks = Annotated[int, Meta(gt=0, multiple_of=32)]  # quantised experts have a scale for each 32 values
Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True):
    rope_theta: Positive
    rope_type: Literal["default"] = "default"


class Config(Struct, frozen=True, kw_only=True):
    vocab_size: Size
    max_position_embeddings: Size
    num_hidden_layers: Size
    hidden_size: Blocks
    intermediate_size: Blocks
    num_attention_heads: Size
    num_key_value_heads: Size
    num_local_experts: Size
    num_experts_per_tok: Size
    rms_norm_eps: Positive
    attention_multiplier: float = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10000.0
    rope_parameters: Rope | None = None  # where transformers 5 writes the base

    # Other values of these would change the maths.
    rope_scaling: None = None
    hidden_act: Literal["silu"] = "silu"

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads or self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("the heads do not divide hidden_size, or the key-value heads do not divide the heads")
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok exceeds num_local_experts")

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def rope_base(self) -> float:
        return self.rope_parameters.rope_theta if self.rope_parameters else self.rope_theta
