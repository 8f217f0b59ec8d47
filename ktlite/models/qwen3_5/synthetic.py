"""Qwen3.5's synthetic checkpoints, without the vision tower: the 397B in NVIDIA's NVFP4, and the 35B in Qwen's FP8."""

from typing import Any

import msgspec

from ktlite.family.blocks.synthetic import BLOCK_FP8, NVFP4, modelopt_files, nvfp4_config, parts_of
from ktlite.family.synthetic import Choices, Layout, Part, Role, Sizes, SyntheticFamily

_INTERVAL = 4  # between the layers of full attention
_35B: dict[str, Any] = {
    "model_type": "qwen3_5_moe_text",
    "dtype": "bfloat16",
    "eos_token_id": 1,
    "num_hidden_layers": 40,
    "full_attention_interval": _INTERVAL,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "hidden_size": 2048,
    "rms_norm_eps": 1e-6,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "attn_output_gate": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "hidden_act": "silu",
}
_397B = _35B | {
    "num_hidden_layers": 60,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "linear_num_value_heads": 64,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
}
_TINY = _35B | {
    "num_hidden_layers": 4,
    "vocab_size": 4096,
    "max_position_embeddings": 8192,
    "hidden_size": 512,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts": 32,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
_NVFP4 = nvfp4_config("*.linear_attn*", "*.self_attn*", "*.mlp.shared_expert*", "*.mlp.gate", "mtp*")
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": list(BLOCK_FP8.block)}
_IN_FP8 = ("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")
_ENDINGS = {
    "linear_attn.norm.weight": Role.ONES,
    **dict.fromkeys(("norm.weight", "norm_embedding.weight", "norm_hidden.weight"), Role.ZEROS),  # they get 1 added
    "mtp.fc.weight": Role.DRAFT_EMBEDDING,
}


def _whole(text: dict[str, Any], quantization: dict[str, Any]) -> dict[str, Any]:
    return {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "model_type": "qwen3_5_moe",
        "tie_word_embeddings": False,
        "text_config": text,
        "quantization_config": quantization,
    }


class Synthetic(SyntheticFamily):
    name = "Qwen3.5"
    tiny_width = "qwen-tiny"
    widths = {  # noqa: RUF012
        "qwen-397b": _whole(_397B, _NVFP4),
        "qwen-35b": _whole(_35B, _FP8),
        "qwen-tiny": _whole(_TINY, _FP8),
    }
    controls = {0: "<|endoftext|>", 1: "<|im_end|>"}  # noqa: RUF012
    drafts = ("mtp",)
    fewest_layers = _INTERVAL

    def sizes(self, config: dict[str, Any]) -> Sizes:
        text = config["text_config"]
        return Sizes(
            layers=text["num_hidden_layers"],
            scored_layers=text["num_hidden_layers"],
            experts=text["num_experts"],
            top_k=text["num_experts_per_tok"],
            hidden=text["hidden_size"],
            inter=text["moe_intermediate_size"],
            vocabulary=text["vocab_size"],
            positions=text["max_position_embeddings"],
        )

    def config(self, choices: Choices) -> dict[str, Any]:
        config = self.widths[choices.width]
        period = ["linear_attention"] * (_INTERVAL - 1) + ["full_attention"]
        text = config["text_config"] | {
            "num_hidden_layers": choices.layers,
            "layer_types": (period * choices.layers)[: choices.layers],
            "num_experts": choices.experts,
            "mtp_num_hidden_layers": 1 if choices.draft else 0,
        }
        return config | {"text_config": text}

    def parts(self, config: dict[str, Any], draft: str | None) -> dict[str, Part]:
        # These load torch, which a benchmark that only lists the widths can do without.
        from ktlite.models.qwen3_5.config import Config
        from ktlite.models.qwen3_5.tensors import Shapes

        shapes = Shapes(msgspec.convert(config, Config))
        tensors = shapes.dense_tensors(with_mtp=bool(draft)) | shapes.routed(with_mtp=bool(draft)).tensors()
        return parts_of(tensors, _ENDINGS, _in_fp8 if config["quantization_config"] == _FP8 else _in_nvfp4)

    def documents(self, config: dict[str, Any]) -> dict[str, Any]:
        return modelopt_files(config)


def _in_fp8(name: str) -> str | Layout:
    if name.endswith(_IN_FP8):
        return BLOCK_FP8
    return "F32" if name.endswith(("A_log", "linear_attn.norm.weight")) else "BF16"


def _in_nvfp4(name: str) -> str | Layout:
    return NVFP4 if ".experts." in name and not name.startswith("mtp.") else "BF16"
