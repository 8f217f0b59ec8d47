"""The keys of MiniMax-M2's config that shape the model."""

from typing import Any, ClassVar

from ktlite.family.blocks.config import MoeConfig, Size
from ktlite.family.blocks.rope_config import Rope

_DEFAULT_ROPE_BASE = 5e6
_SOFTMAX_ATTENTION = 1  # in attn_type_list. MiniMax's earlier models have linear attention, which is 0


class Config(MoeConfig, frozen=True, kw_only=True):
    rotary_dim: Size | None = None
    attn_type_list: list[int] | None = None

    fixed: ClassVar[dict[str, Any]] = {
        "hidden_act": "silu",
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "routed_scaling_factor": 1.0,
        "shared_intermediate_size": 0,
        "layernorm_full_attention_beta": 1.0,
        "layernorm_linear_attention_beta": 1.0,
        "layernorm_mlp_beta": 1.0,
    }
    # Of parts that no release has: draft heads, a dense MLP and a shared expert.
    harmless: ClassVar = (
        "use_mtp",
        "num_mtp_modules",
        "mtp_transformer_layers",
        "mlp_intermediate_size",
        "shared_moe_mode",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.rope  # it refuses spellings that disagree
        if any(kind != _SOFTMAX_ATTENTION for kind in self.attn_type_list or ()):
            raise ValueError(f"attn_type_list may hold only {_SOFTMAX_ATTENTION}")

    @property
    def rope(self) -> Rope:
        return self.resolve_rope(self.rotary_dim, _DEFAULT_ROPE_BASE)
