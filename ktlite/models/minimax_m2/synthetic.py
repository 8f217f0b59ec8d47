"""MiniMax-M2.5's synthetic checkpoints, in NVIDIA's layout: NVFP4 experts, and all else in BF16."""

from typing import Any

import msgspec

from ktlite.family.blocks.synthetic import NVFP4, modelopt_files, nvfp4_config, parts_of
from ktlite.family.synthetic import Choices, Part, Role, Sizes, SyntheticFamily

_FULL: dict[str, Any] = {
    "architectures": ["MiniMaxM2ForCausalLM"],
    "model_type": "minimax_m2",
    "dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "num_hidden_layers": 62,
    "vocab_size": 200064,
    "max_position_embeddings": 196608,
    "hidden_size": 3072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "rope_theta": 5_000_000,
    "rotary_dim": 64,
    "partial_rotary_factor": 0.5,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "intermediate_size": 1536,
    "shared_intermediate_size": 0,
    "hidden_act": "silu",
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "quantization_config": nvfp4_config("*.self_attn*", "*.block_sparse_moe.gate"),
}
_TINY = _FULL | {
    "num_hidden_layers": 3,
    "vocab_size": 4096,
    "max_position_embeddings": 8192,
    "hidden_size": 512,
    "num_attention_heads": 6,
    "num_key_value_heads": 1,
    "num_local_experts": 32,
    "intermediate_size": 128,
}


class Synthetic(SyntheticFamily):
    name = "MiniMax-M2"
    tiny_width = "m2.5-tiny"
    widths = {"m2.5": _FULL, "m2.5-tiny": _TINY}  # noqa: RUF012
    controls = {0: "]~!b[", 1: "[e~["}  # noqa: RUF012

    def sizes(self, config: dict[str, Any]) -> Sizes:
        return Sizes(
            layers=config["num_hidden_layers"],
            scored_layers=config["num_hidden_layers"],
            experts=config["num_local_experts"],
            top_k=config["num_experts_per_tok"],
            hidden=config["hidden_size"],
            inter=config["intermediate_size"],
            vocabulary=config["vocab_size"],
            positions=config["max_position_embeddings"],
        )

    def config(self, choices: Choices) -> dict[str, Any]:
        return self.widths[choices.width] | {
            "num_hidden_layers": choices.layers,
            "attn_type_list": [1] * choices.layers,
            "num_local_experts": choices.experts,
        }

    def parts(self, config: dict[str, Any], draft: str | None) -> dict[str, Part]:
        # These load torch, which a benchmark that only lists the widths can do without.
        from ktlite.models.minimax_m2.config import Config
        from ktlite.models.minimax_m2.tensors import Shapes

        tensors = Shapes(msgspec.convert(config, Config)).tensors()
        return parts_of(tensors, {"norm.weight": Role.ONES}, lambda name: NVFP4 if ".experts." in name else "BF16")

    def documents(self, config: dict[str, Any]) -> dict[str, Any]:
        return modelopt_files(config)
