"""The config keys that mean the same in V4 and V4.1."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from ktlite.models.deepseek.rope_config import Base, Positive, Rope, RopeTables, resolve_rope

Size = Annotated[int, Meta(gt=0)]
Count = Annotated[int, Meta(ge=0)]

MOST_DRAFTS = 5  # in a pass; the rings' slack allows no more


class Quantization(Struct, frozen=True):
    """It describes the dense matrices. Each family adds its `weight_block_size`."""

    fixed: ClassVar[dict[str, Any]] = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
    # Each tensor's own type decides these. The last one only steers transformers' loader.
    harmless: ClassVar = ("expert_dtype", "scale_fmt", "modules_to_*convert", "ignored_layers", "dequantize")


class CommonConfig(Struct, frozen=True, kw_only=True, dict=True):
    """A family narrows the sizes of its FP8 matrices to whole blocks."""

    fp8_block: ClassVar[int]  # an FP8 matrix has a scale for each square of this side

    vocab_size: Size
    max_position_embeddings: Size
    num_hidden_layers: Size
    hidden_size: Size
    rms_norm_eps: Positive

    hc_mult: Literal[4]
    hc_sinkhorn_iters: Size
    hc_eps: Positive

    num_attention_heads: Size
    head_dim: Size
    qk_rope_head_dim: Size
    q_lora_rank: Size
    o_lora_rank: Size
    o_groups: Size
    sliding_window: Annotated[int, Meta(gt=0, le=128)]
    rope_theta: Base | None = None
    compress_rope_theta: Base | None = None
    rope_scaling: RopeTables | None = None
    rope_parameters: RopeTables | None = None  # as transformers saves it

    index_n_heads: Size
    index_head_dim: Size
    index_topk: Size

    n_routed_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    routed_scaling_factor: Positive
    swiglu_limit: Positive

    dspark_block_size: Annotated[int, Meta(gt=0, le=MOST_DRAFTS)] = MOST_DRAFTS
    dspark_noise_token_id: Count = 0
    dspark_target_layer_ids: tuple[int, ...] = ()
    dspark_markov_rank: Size = 256

    fixed: ClassVar[dict[str, Any]] = {
        "num_key_value_heads": 1,
        "n_shared_experts": 1,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "moe_layer_freq": 1,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
    }
    harmless: ClassVar = ("expert_dtype", "num_nextn_predict_layers")  # unreliable, so the tensors decide

    def __post_init__(self) -> None:
        _ = self.rope  # it refuses spellings that disagree
        if len(self.compress_ratios) < self.num_hidden_layers:
            raise ValueError("compress_ratios has fewer entries than there are layers")
        if self.num_attention_heads % self.o_groups:
            raise ValueError("o_groups does not divide num_attention_heads")
        if self.num_experts_per_tok > self.n_routed_experts:
            raise ValueError("num_experts_per_tok exceeds n_routed_experts")
        if self.dspark_noise_token_id >= self.vocab_size:
            raise ValueError("dspark_noise_token_id is outside the vocabulary")
        if list(self.dspark_target_layer_ids) != sorted(set(self.dspark_target_layer_ids)):
            raise ValueError("dspark_target_layer_ids do not rise")
        if any(self.compress_ratios[self.num_hidden_layers :]):
            raise ValueError("compress_ratios has more compressed layers than num_hidden_layers")

    @property
    def compress_ratios(self) -> tuple[int, ...]:
        """One for each layer, then one for each draft block."""
        raise NotImplementedError

    @cached_property
    def rope(self) -> Rope:
        tables = {"rope_scaling": self.rope_scaling, "rope_parameters": self.rope_parameters}
        return resolve_rope(self.rope_theta, self.compress_rope_theta, tables, self.rope_share)

    @property
    def rope_share(self) -> float:
        return self.qk_rope_head_dim / self.head_dim

    @property
    def draft_layers(self) -> range:
        """Draft blocks are numbered after the layers. Their count in `num_nextn_predict_layers` is not reliable."""
        return range(self.num_hidden_layers, len(self.compress_ratios))

    def name_of(self, layer: int) -> str:
        return f"layers.{layer}" if layer < self.num_hidden_layers else f"mtp.{layer - self.num_hidden_layers}"

    def layers_of(self, *ratios: int) -> tuple[int, ...]:
        return tuple(layer for layer in range(self.num_hidden_layers) if self.compress_ratios[layer] in ratios)

    def experts_in(self, layer: int) -> int:
        """How many routed experts a layer or a draft block has."""
        return self.n_routed_experts

    def routes_by_table(self, layer: int) -> bool:
        """Whether a table on the token id chooses the layer's experts."""
        return False
