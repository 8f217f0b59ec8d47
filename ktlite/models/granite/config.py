"""The keys of Granite MoE's config that shape the model."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from ktlite.checkpoint.settings import agreed

Size = Annotated[int, Meta(gt=0)]
Blocks = Annotated[int, Meta(gt=0, multiple_of=32)]  # quantised experts have a scale for each 32 values
Positive = Annotated[float, Meta(gt=0)]

_DEFAULT_ROPE_BASE = 10000.0


class Rope(Struct, frozen=True):
    rope_theta: Positive | None = None
    rope_type: Literal["default"] = "default"
    type: Literal["default"] = "default"

    fixed: ClassVar[dict[str, Any]] = {"factor": 1.0, "partial_rotary_factor": 1.0}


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
    given_head_dim: Size | None = field(name="head_dim", default=None)
    rope_theta: Positive | None = None
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None  # where transformers 5 writes the base

    fixed: ClassVar[dict[str, Any]] = {
        "hidden_act": "silu",
        "activation_function": "silu",
        "partial_rotary_factor": 1.0,
        "position_embedding_type": "rope",
        "shared_intermediate_size": 0,
        "use_sliding_window": False,
    }

    def __post_init__(self) -> None:
        _ = self.head_dim, self.rope_base  # they refuse spellings that disagree
        if self.hidden_size % self.num_attention_heads or self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("the heads do not divide hidden_size, or the key-value heads do not divide the heads")
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok exceeds num_local_experts")

    @property
    def head_dim(self) -> int:
        derived = self.hidden_size // self.num_attention_heads
        return agreed({"hidden_size / num_attention_heads": derived, "head_dim": self.given_head_dim})

    @property
    def rope_base(self) -> float:
        bases = {
            "rope_theta": self.rope_theta,
            "rope_scaling.rope_theta": self.rope_scaling.rope_theta if self.rope_scaling else None,
            "rope_parameters.rope_theta": self.rope_parameters.rope_theta if self.rope_parameters else None,
        }
        return agreed(bases) if any(bases.values()) else _DEFAULT_ROPE_BASE
