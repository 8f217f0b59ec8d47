"""The keys of DeepSeek-V4's config that shape the model."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Size = Annotated[int, Meta(gt=0)]
Blocks = Annotated[int, Meta(gt=0, multiple_of=128)]  # FP8 matrices have a scale for each 128 × 128
Positive = Annotated[float, Meta(gt=0)]

DraftKind = Literal["dspark", "mtp"]

SPARSE_RATIO = 4
DENSE_RATIO = 128


class Yarn(Struct, frozen=True):
    factor: Positive
    original_max_position_embeddings: Size
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    type: Literal["yarn"] = "yarn"


class Config(Struct, frozen=True, kw_only=True):
    vocab_size: Size
    max_position_embeddings: Size
    num_hidden_layers: Size
    hidden_size: Blocks
    rms_norm_eps: Positive

    hc_mult: Literal[4]
    hc_sinkhorn_iters: Size
    hc_eps: Positive

    num_attention_heads: Size
    head_dim: Blocks
    qk_rope_head_dim: Literal[64]
    q_lora_rank: Blocks
    o_lora_rank: Blocks
    o_groups: Size
    sliding_window: Annotated[int, Meta(gt=0, le=128)]
    compress_ratios: tuple[Literal[0, 4, 128], ...]  # one for each layer, then one for each draft block
    rope_theta: Positive
    compress_rope_theta: Annotated[float, Meta(gt=1)]  # YaRN takes logarithms to this base
    rope_scaling: Yarn | None = None

    index_n_heads: Size
    index_head_dim: Blocks
    index_topk: Size

    n_routed_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Blocks
    num_hash_layers: Annotated[int, Meta(ge=0)]
    routed_scaling_factor: Positive
    swiglu_limit: Positive

    dspark_block_size: Annotated[int, Meta(gt=0, le=5)] = 5  # drafts in a pass; the rings' slack allows no more
    dspark_noise_token_id: Annotated[int, Meta(ge=0)] = 0
    dspark_target_layer_ids: tuple[int, ...] = ()
    dspark_markov_rank: Size = 256

    # Other values of these would change the maths.
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    hidden_act: Literal["silu"] = "silu"
    norm_topk_prob: bool = True

    def __post_init__(self) -> None:
        if len(self.compress_ratios) < self.num_hidden_layers:
            raise ValueError("compress_ratios has fewer entries than there are layers")
        if self.num_attention_heads % self.o_groups:
            raise ValueError("o_groups does not divide num_attention_heads")
        if self.num_experts_per_tok > self.n_routed_experts:
            raise ValueError("num_experts_per_tok exceeds n_routed_experts")
        if not self.norm_topk_prob:
            raise ValueError("norm_topk_prob is false")
        if self.dspark_noise_token_id >= self.vocab_size:
            raise ValueError("dspark_noise_token_id is outside the vocabulary")
        if list(self.dspark_target_layer_ids) != sorted(set(self.dspark_target_layer_ids)):
            raise ValueError("dspark_target_layer_ids do not rise")
        if any(self.compress_ratios[self.num_hidden_layers :]):
            raise ValueError("compress_ratios has more compressed layers than num_hidden_layers")

    @property
    def draft_layers(self) -> range:
        """Draft blocks are numbered after the layers. Their count in `num_nextn_predict_layers` is not reliable."""
        return range(self.num_hidden_layers, len(self.compress_ratios))

    def name_of(self, layer: int) -> str:
        return f"layers.{layer}" if layer < self.num_hidden_layers else f"mtp.{layer - self.num_hidden_layers}"

    def layers_of(self, *ratios: int) -> tuple[int, ...]:
        return tuple(layer for layer in range(self.num_hidden_layers) if self.compress_ratios[layer] in ratios)


def compressor_channels(ratio: int, width: int) -> int:
    """Sparse layers' blocks overlap, so each token has values for two of them."""
    return 2 * width if ratio == SPARSE_RATIO else width
