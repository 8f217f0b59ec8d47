"""The keys of DeepSeek-V4's config that shape the model."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from ktlite.checkpoint.settings import agreed
from ktlite.models.deepseek_v4.rope_config import Base, Positive, Rope, RopeTables, resolve_rope

Size = Annotated[int, Meta(gt=0)]
Blocks = Annotated[int, Meta(gt=0, multiple_of=128)]  # FP8 matrices have a scale for each 128 × 128

DraftKind = Literal["dspark", "mtp"]

SPARSE_RATIO = 4
DENSE_RATIO = 128

_LayerType = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
_RATES = {"compressed_sparse_attention": SPARSE_RATIO, "heavily_compressed_attention": DENSE_RATIO}


class Quantization(Struct, frozen=True):
    """It describes the dense matrices."""

    fixed: ClassVar[dict[str, Any]] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": [128, 128],
    }
    # Each tensor's own type decides these. The last one only steers transformers' loader.
    harmless: ClassVar = ("expert_dtype", "scale_fmt", "modules_to_*convert", "ignored_layers", "dequantize")


class Config(Struct, frozen=True, kw_only=True, dict=True):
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
    rope_theta: Base | None = None
    compress_rope_theta: Base | None = None
    rope_scaling: RopeTables | None = None

    index_n_heads: Size
    index_head_dim: Blocks
    index_topk: Size

    n_routed_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Blocks
    routed_scaling_factor: Positive
    swiglu_limit: Positive

    dspark_block_size: Annotated[int, Meta(gt=0, le=5)] = 5  # drafts in a pass; the rings' slack allows no more
    dspark_noise_token_id: Annotated[int, Meta(ge=0)] = 0
    dspark_target_layer_ids: tuple[int, ...] = ()
    dspark_markov_rank: Size = 256

    quantization_config: Quantization | None = None

    # transformers saves some settings under other keys. The properties below join the two spellings.
    given_ratios: tuple[Literal[0, 4, 128], ...] | None = field(name="compress_ratios", default=None)
    layer_types: tuple[_LayerType, ...] | None = None
    given_hash_layers: Annotated[int, Meta(ge=0)] | None = field(name="num_hash_layers", default=None)
    mlp_layer_types: tuple[Literal["hash_moe", "moe"], ...] | None = None
    rope_parameters: RopeTables | None = None
    partial_rotary_factor: Positive | None = None
    num_local_experts: Size | None = None
    intermediate_size: Size | None = None

    fixed: ClassVar[dict[str, Any]] = {
        "num_key_value_heads": 1,
        "compress_rates": _RATES,
        "compress_rate_csa": SPARSE_RATIO,
        "compress_rate_hca": DENSE_RATIO,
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
        _ = self.rope, self.num_hash_layers  # they refuse spellings that disagree
        agreed({"qk_rope_head_dim": self._rope_share, "partial_rotary_factor": self.partial_rotary_factor})
        agreed({"n_routed_experts": self.n_routed_experts, "num_local_experts": self.num_local_experts})
        agreed({"moe_intermediate_size": self.moe_intermediate_size, "intermediate_size": self.intermediate_size})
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

    @cached_property
    def compress_ratios(self) -> tuple[int, ...]:
        """One for each layer, then one for each draft block, of which transformers' spelling knows nothing."""
        layers = self.num_hidden_layers
        given = self.given_ratios or ()
        named = tuple(_RATES.get(kind, 0) for kind in self.layer_types or ())
        ratios = agreed({"compress_ratios": given[:layers] or None, "layer_types": named[:layers] or None})
        return (*ratios, *given[layers:])

    @cached_property
    def num_hash_layers(self) -> int:
        layers = self.num_hidden_layers
        given = None if self.given_hash_layers is None else min(self.given_hash_layers, layers)
        named = None
        if self.mlp_layer_types is not None:
            kinds = self.mlp_layer_types[:layers]
            named = kinds.count("hash_moe")
            if len(kinds) < layers or "moe" in kinds[:named]:
                raise ValueError("mlp_layer_types must list every layer, and those of hash_moe first")
        return agreed({"num_hash_layers": given, "mlp_layer_types": named})

    @cached_property
    def rope(self) -> Rope:
        tables = {"rope_scaling": self.rope_scaling, "rope_parameters": self.rope_parameters}
        return resolve_rope(self.rope_theta, self.compress_rope_theta, tables, self._rope_share)

    @property
    def _rope_share(self) -> float:
        return self.qk_rope_head_dim / self.head_dim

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
