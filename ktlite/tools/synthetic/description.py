"""The config and the tokenizer of a synthetic checkpoint."""

from typing import Any, Literal

from ktlite.errors import ConfigError
from ktlite.models.deepseek_v4.config import DraftKind

Width = Literal["flash", "pro", "tiny"]
Pattern = Literal["official", "repeating"]

MARK = "ktlite_synthetic"  # a key of config.json, which holds the version of this format
# Counting from <think> gives one word of reasoning, and then an answer of words alone.
CONTROLS = {
    0: "<｜begin▁of▁sentence｜>",
    1: "<｜end▁of▁sentence｜>",
    2: "<｜User｜>",
    3: "<｜Assistant｜>",
    4: "｜DSML｜",
    5: "<think>",
    7: "</think>",
}
FIRST_WORD = max(CONTROLS) + 1

_YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536, "beta_fast": 32, "beta_slow": 1}
_COMMON: dict[str, Any] = {
    MARK: 1,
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
_WIDTHS: dict[Width, dict[str, Any]] = {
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
_DRAFT_BLOCKS: dict[DraftKind, int] = {"mtp": 1, "dspark": 3}
VOCABULARIES = sorted({(_COMMON | width)["vocab_size"] for width in _WIDTHS.values()}, reverse=True)


def model_config(width: Width, layers: int | None, experts: int | None, pattern: Pattern | None) -> dict[str, Any]:
    if width not in _WIDTHS:
        raise ConfigError(f"There is no width {width!r}. Choose one of {', '.join(_WIDTHS)}.")
    config = _COMMON | _WIDTHS[width]
    depth = len(config["compress_ratios"])
    most_experts = config["hidden_size"] - identity_size(config["hidden_size"])
    layers = depth if layers is None else layers
    experts = config["n_routed_experts"] if experts is None else experts
    if not 1 <= layers <= depth:
        raise ConfigError(f"A {width} checkpoint has 1 to {depth} layers, not {layers}.")
    if not (top_k := config["num_experts_per_tok"]) <= experts <= most_experts:
        raise ConfigError(f"A {width} checkpoint has {top_k} to {most_experts} experts in a layer, not {experts}.")
    official = pattern == "official" if pattern else layers == depth
    return config | {
        "num_hidden_layers": layers,
        "n_routed_experts": experts,
        "compress_ratios": (config["compress_ratios"] if official else [4, 128] * layers)[:layers],
        "num_hash_layers": min(config["num_hash_layers"], layers) if official else 0,
    }


def with_draft_blocks(config: dict[str, Any], kind: DraftKind) -> dict[str, Any]:
    if kind not in _DRAFT_BLOCKS:
        raise ConfigError(f"There is no draft head {kind!r}. Choose {' or '.join(_DRAFT_BLOCKS)}.")
    ratios = [*config["compress_ratios"], *[0] * _DRAFT_BLOCKS[kind]]
    dspark = {
        "dspark_block_size": 5,
        "dspark_noise_token_id": config["vocab_size"] - 481,
        "dspark_target_layer_ids": list(range(config["num_hidden_layers"]))[-3:],
        "dspark_markov_rank": min(identity_size(config["hidden_size"]), 256),
    }
    return config | {"compress_ratios": ratios, "num_nextn_predict_layers": 1} | (dspark if kind == "dspark" else {})


def identity_size(hidden: int) -> int:
    """How many of the embedding's last channels hold the identity code. The others are for routing."""
    return min(hidden // 4, 1024)


def documents(config: dict[str, Any]) -> dict[str, Any]:
    """The JSON files beside the weights. The tokenizer has a word, "w<id>", for each id but the control tokens'."""
    words = {CONTROLS.get(token, f"w{token}"): token for token in range(config["vocab_size"])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "config.json": config,
        "generation_config.json": {"do_sample": False, "eos_token_id": config["eos_token_id"]},
        "inference/config.json": {  # DeepSeek's own names, which some engines read
            "n_layers": config["num_hidden_layers"],
            "n_hash_layers": config["num_hash_layers"],
            "n_mtp_layers": len(config["compress_ratios"]) - config["num_hidden_layers"],
            "n_routed_experts": config["n_routed_experts"],
            "compress_ratios": config["compress_ratios"],
        },
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": token, "content": spelling, "special": token <= config["eos_token_id"], **flags}
                for token, spelling in CONTROLS.items()
            ],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": words, "unk_token": f"w{FIRST_WORD}"},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": config["max_position_embeddings"],
        },
    }
