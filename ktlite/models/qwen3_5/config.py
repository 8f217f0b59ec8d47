"""The keys of Qwen3.5 MoE's config that shape the model. Their defaults are those of transformers."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import fields

from ktlite.checkpoint.safetensors.quantization import Quantization
from ktlite.family.blocks.config import Experts, HeadWidth, Layers, Size, Width
from ktlite.family.blocks.rope_config import Base, Positive, Rope, RopeParameters, Share, resolve_rope

LinearHead = Annotated[int, Meta(gt=0, le=128)]  # the kernels keep a head's matrix in registers


class TextRope(RopeParameters, frozen=True):
    harmless: ClassVar = ("mrope_section", "mrope_interleaved")  # in text, all three axes have the same position


class TextConfig(Struct, frozen=True, kw_only=True):
    vocab_size: Size = 248320
    max_position_embeddings: Size = 32768
    num_hidden_layers: Layers = 40
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None
    full_attention_interval: Size = 4  # without `layer_types`
    hidden_size: Width = 2048
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    mtp_num_hidden_layers: Annotated[int, Meta(ge=0)] | None = None

    num_attention_heads: Size = 16
    num_key_value_heads: Size = 2
    head_dim: HeadWidth = 256
    rope_parameters: TextRope | None = None
    rope_scaling: TextRope | None = None
    rope_theta: Base | None = None
    partial_rotary_factor: Share | None = None

    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: LinearHead = 128
    linear_value_head_dim: LinearHead = 128
    linear_conv_kernel_dim: Annotated[int, Meta(gt=0, le=16)] = 4
    output_gate_type: Literal["silu", "swish"] = "silu"
    ktlite_key_heads_alternate: bool = False  # value head j has key head j mod G, in place of j div (H / G)

    num_experts: Experts = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Width = 512
    shared_expert_intermediate_size: Size = 512
    quantization_config: Quantization | None = None

    fixed: ClassVar[dict[str, Any]] = {
        "hidden_act": "silu",
        "attn_output_gate": True,
        "norm_topk_prob": True,
        "mlp_only_layers": [],
        "decoder_sparse_step": 1,
        "use_sliding_window": False,
        "mtp_use_dedicated_embeddings": False,
    }
    # The state is always float32, and no layer has a dense MLP.
    harmless: ClassVar = ("mamba_ssm_dtype", "intermediate_size", "vision_config", "language_model_only")

    def __post_init__(self) -> None:
        _ = self.rope  # it refuses spellings that disagree
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types does not have num_hidden_layers entries")
        if not self.full_layers:
            raise ValueError("layer_types or full_attention_interval leaves no layer of full attention")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads does not divide linear_num_value_heads")
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok exceeds num_experts")

    @property
    def full_layers(self) -> tuple[int, ...]:
        if self.layer_types is None:
            return tuple(range(self.full_attention_interval - 1, self.num_hidden_layers, self.full_attention_interval))
        return tuple(layer for layer, kind in enumerate(self.layer_types) if kind == "full_attention")

    @property
    def linear_layers(self) -> tuple[int, ...]:
        return tuple(sorted(set(range(self.num_hidden_layers)) - set(self.full_layers)))

    @property
    def rope(self) -> Rope:
        return resolve_rope(
            self.head_dim,
            self.max_position_embeddings,
            {"rope_parameters": self.rope_parameters, "rope_scaling": self.rope_scaling},
            rope_theta=self.rope_theta,
            partial_rotary_factor=self.partial_rotary_factor,
            default_base=10000.0,
            default_share=0.25,
        )


class Config(TextConfig, frozen=True, kw_only=True):
    """A model with a vision tower has its sizes under `text_config`, and one without has them at the top."""

    text_config: TextConfig | None = None

    def __post_init__(self) -> None:
        if self.text_config is None:
            super().__post_init__()
            return
        for each in fields(TextConfig):
            has_own_meaning = each.name in ("tie_word_embeddings", "quantization_config")
            if not has_own_meaning and getattr(self, each.name) not in (each.default, getattr(self.text, each.name)):
                raise ValueError(f"{each.name} and text_config.{each.name} disagree")

    @property
    def text(self) -> TextConfig:
        return self.text_config or self

    @property
    def has_tied_head(self) -> bool:
        return self.tie_word_embeddings or self.text.tie_word_embeddings
