"""DeepSeek-V4's synthetic checkpoints, in the official layout or as ds4's GGUF files."""

from collections.abc import Mapping
from typing import Any

import msgspec

from ktlite.family.synthetic import Choices, GgufContents, Part, Sizes, SyntheticFamily
from ktlite.models.deepseek.synthetic import CONTROLS, DSPARK_BLOCKS, dspark_keys, parts_of, sizes_of
from ktlite.models.deepseek_v4.config import Config
from ktlite.models.deepseek_v4.gguf import FIXED_KEYS, KEYS
from ktlite.models.deepseek_v4.gguf_names import IN_LAYERS, OUTSIDE_LAYERS, STACKS
from ktlite.models.deepseek_v4.tensors import draft_tensors, expected_tensors

_YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536, "beta_fast": 32, "beta_slow": 1}
_COMMON: dict[str, Any] = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "vocab_size": 129280,
    "max_position_embeddings": 1 << 20,
    "tie_word_embeddings": False,
    "num_nextn_predict_layers": 0,
    "num_hash_layers": 3,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": _YARN,
    "expert_dtype": "fp4",
    "torch_dtype": "bfloat16",
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
}
_WIDTHS: dict[str, dict[str, Any]] = {
    "flash": {
        "compress_ratios": [0, 0, *[4, 128] * 20, 4],
        "hidden_size": 4096,
        "num_attention_heads": 64,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "index_topk": 512,
        "n_routed_experts": 256,
        "moe_intermediate_size": 2048,
    },
    "pro": {
        "compress_ratios": [128, 128, *[4, 128] * 29, 4],
        "hidden_size": 7168,
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "o_groups": 16,
        "index_topk": 1024,
        "n_routed_experts": 384,
        "moe_intermediate_size": 3072,
        "routed_scaling_factor": 2.5,
    },
    "tiny": {
        "compress_ratios": [0, 128, 4, 128],
        "vocab_size": 4096,
        "max_position_embeddings": 8192,
        "rope_scaling": _YARN | {"original_max_position_embeddings": 512},
        "num_hash_layers": 1,
        "hidden_size": 512,
        "num_attention_heads": 4,
        "head_dim": 128,
        "q_lora_rank": 128,
        "o_lora_rank": 128,
        "o_groups": 2,
        "index_n_heads": 16,
        "index_topk": 32,
        "n_routed_experts": 32,
        "moe_intermediate_size": 128,
    },
}
# ds4 keeps attention, the shared expert and the head in Q8_0, and its other dense matrices in F16.
_IN_Q8_0 = ("attn_q_", "attn_kv", "attn_output_", "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp", "output.")


class Synthetic(SyntheticFamily):
    name = "DeepSeek-V4"
    tiny_width = "tiny"
    widths = {  # noqa: RUF012
        name: _COMMON | own | {"num_hidden_layers": len(own["compress_ratios"])} for name, own in _WIDTHS.items()
    }
    controls = CONTROLS
    drafts = ("mtp", "dspark")

    def sizes(self, config: dict[str, Any]) -> Sizes:
        return sizes_of(config)

    def config(self, choices: Choices) -> dict[str, Any]:
        """The official pattern begins with the hash and ratio-0 layers. The other has only the two later kinds."""
        layers = choices.layers
        config: dict[str, Any] = dict(self.widths[choices.width])
        config["num_hidden_layers"] = layers
        config["n_routed_experts"] = choices.experts
        if choices.pattern == "official":
            config["compress_ratios"] = config["compress_ratios"][:layers]
            config["num_hash_layers"] = min(config["num_hash_layers"], layers)
        else:
            config["compress_ratios"] = ([4, 128] * layers)[:layers]
            config["num_hash_layers"] = 0
        if choices.draft:
            config["compress_ratios"] += [0] * (DSPARK_BLOCKS if choices.draft == "dspark" else 1)
            config["num_nextn_predict_layers"] = 1
        if choices.draft == "dspark":
            config |= dspark_keys(config)
        return config

    def parts(self, config: dict[str, Any], draft: str | None) -> dict[str, Part]:
        typed = msgspec.convert(config, Config)
        tensors = expected_tensors(typed)
        if draft:
            tensors |= draft_tensors(typed, "dspark" if draft == "dspark" else "mtp")
        return parts_of(tensors, sizes_of(config))

    def documents(self, config: dict[str, Any]) -> dict[str, Any]:
        return {
            "inference/config.json": {  # DeepSeek's own names, which some engines read
                "n_layers": config["num_hidden_layers"],
                "n_hash_layers": config["num_hash_layers"],
                "n_mtp_layers": len(config["compress_ratios"]) - config["num_hidden_layers"],
                "n_routed_experts": config["n_routed_experts"],
                "compress_ratios": config["compress_ratios"],
            }
        }

    def gguf(self, config: dict[str, Any], parts: Mapping[str, Part], expert_types: tuple[str, str]) -> GgufContents:
        gate_up, down = expert_types
        tensors = {name: (_dense_type(name, parts[official]), [official]) for name, official in OUTSIDE_LAYERS.items()}
        for layer in range(config["num_hidden_layers"]):
            for name, ending in IN_LAYERS.items():
                if (official := f"layers.{layer}.{ending}") in parts:
                    tensors[f"blk.{layer}.{name}"] = _dense_type(name, parts[official]), [official]
            for name, matrix in STACKS.items():
                experts = range(config["n_routed_experts"])
                stack = [f"layers.{layer}.ffn.experts.{expert}.{matrix}.weight" for expert in experts]
                tensors[f"blk.{layer}.{name}"] = down if matrix == "w2" else gate_up, stack
        return GgufContents("deepseek4", _gguf_keys(config), tensors)


def _dense_type(name: str, part: Part) -> str:
    if len(part.shape) == 1:
        return "F32"
    if part.storage == "I64":
        return "I32"
    return "Q8_0" if name.startswith(_IN_Q8_0) else "F16"


def _gguf_keys(config: dict[str, Any]) -> dict[str, Any]:
    yarn = config["rope_scaling"]
    limits = [config["swiglu_limit"]] * config["num_hidden_layers"]
    return {
        **{key: float(config[name]) if kind is float else config[name] for key, (name, kind) in KEYS.items()},
        **FIXED_KEYS,
        "attention.value_length": config["head_dim"],
        "attention.compress_ratios": config["compress_ratios"],
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": float(yarn["factor"]),
        "rope.scaling.original_context_length": yarn["original_max_position_embeddings"],
    }
