"""The keys of DeepSeek-V4's config that shape the model."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, field

from ktlite.checkpoint.settings import agreed
from ktlite.models.deepseek.config import CommonConfig, Quantization, Size
from ktlite.models.deepseek.rope_config import Positive

FP8_BLOCK = 128

Blocks = Annotated[int, Meta(gt=0, multiple_of=FP8_BLOCK)]
DraftKind = Literal["dspark", "mtp"]

SPARSE_RATIO = 4
DENSE_RATIO = 128

_LayerType = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
_RATES = {"compressed_sparse_attention": SPARSE_RATIO, "heavily_compressed_attention": DENSE_RATIO}


class BlockQuantization(Quantization, frozen=True):
    fixed: ClassVar[dict[str, Any]] = Quantization.fixed | {"weight_block_size": [FP8_BLOCK, FP8_BLOCK]}


class Config(CommonConfig, frozen=True, kw_only=True, dict=True):
    fp8_block: ClassVar[int] = FP8_BLOCK

    hidden_size: Blocks
    head_dim: Blocks
    qk_rope_head_dim: Literal[64]
    q_lora_rank: Blocks
    o_lora_rank: Blocks
    index_head_dim: Blocks
    moe_intermediate_size: Blocks

    quantization_config: BlockQuantization | None = None

    # transformers saves some settings under other keys. The properties below join the two spellings.
    given_ratios: tuple[Literal[0, 4, 128], ...] | None = field(name="compress_ratios", default=None)
    layer_types: tuple[_LayerType, ...] | None = None
    given_hash_layers: Annotated[int, Meta(ge=0)] | None = field(name="num_hash_layers", default=None)
    mlp_layer_types: tuple[Literal["hash_moe", "moe"], ...] | None = None
    partial_rotary_factor: Positive | None = None
    num_local_experts: Size | None = None
    intermediate_size: Size | None = None

    fixed: ClassVar[dict[str, Any]] = CommonConfig.fixed | {
        "compress_rates": _RATES,
        "compress_rate_csa": SPARSE_RATIO,
        "compress_rate_hca": DENSE_RATIO,
    }

    def __post_init__(self) -> None:
        _ = self.num_hash_layers  # it refuses spellings that disagree
        agreed({"qk_rope_head_dim": self.rope_share, "partial_rotary_factor": self.partial_rotary_factor})
        agreed({"n_routed_experts": self.n_routed_experts, "num_local_experts": self.num_local_experts})
        agreed({"moe_intermediate_size": self.moe_intermediate_size, "intermediate_size": self.intermediate_size})
        super().__post_init__()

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

    def routes_by_table(self, layer: int) -> bool:
        return layer < self.num_hash_layers


def compressor_channels(ratio: int, width: int) -> int:
    """Sparse layers' blocks overlap, so each token has values for two of them."""
    return 2 * width if ratio == SPARSE_RATIO else width
