"""DeepSeek-V4.1's synthetic checkpoints, in the official layout and without the image encoder."""

from typing import Any

import msgspec

from ktlite.family.synthetic import Choices, Part, Sizes, SyntheticFamily
from ktlite.models.deepseek.synthetic import CONTROLS, DSPARK_BLOCKS, dspark_keys, parts_of, sizes_of
from ktlite.models.deepseek_v41 import engram_hash
from ktlite.models.deepseek_v41.config import FP8_BLOCK, TextConfig
from ktlite.models.deepseek_v41.engram_tensors import engram_tensors
from ktlite.models.deepseek_v41.tensors import draft_tensors, expected_tensors

_YARN = {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 65536, "beta_fast": 32, "beta_slow": 1}
_FLASH: dict[str, Any] = {
    "model_type": "deepseek_v41_text",
    "num_hidden_layers": 40,
    "vocab_size": 129280,
    "max_position_embeddings": 1 << 20,
    "hidden_size": 5120,
    "rms_norm_eps": 1e-20,
    "tie_word_embeddings": False,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1280,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "sliding_window": 128,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": _YARN,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 512,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "n_routed_experts": 384,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2304,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "engram_max_ngram_size": 4,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "engram_pad_token_id": 2,
    "engram_vocab_size": 250_000,  # a 64th of the real one, so that the tables take 3 GB
    "num_nextn_predict_layers": 0,
    "dspark_block_size": 0,
    "dspark_noise_token_id": 0,
    "dspark_target_layer_ids": [],
    "dspark_markov_rank": 256,
    "dspark_n_routed_experts": 0,
    "dspark_num_experts_per_tok": 0,
}
_TINY = _FLASH | {
    "num_hidden_layers": 6,
    "vocab_size": 4096,
    "max_position_embeddings": 8192,
    "rope_scaling": _YARN | {"original_max_position_embeddings": 512},
    "hidden_size": 512,
    "num_attention_heads": 4,
    "head_dim": 128,
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "o_groups": 2,
    "index_n_heads": 16,
    "index_topk": 32,
    "candidate_topk_blocks": 16,
    "n_routed_experts": 32,
    "moe_intermediate_size": 128,
    "engram_n_heads": 2,
    "engram_head_dim": 64,
    "engram_vocab_size": 20_000,
}
_AROUND_TEXT: dict[str, Any] = {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
        "scale_fmt": "ue8m0",
        "expert_dtype": "fp4",
    },
}


class Synthetic(SyntheticFamily):
    name = "DeepSeek-V4.1"
    tiny_width = "v4.1-tiny"
    widths = {  # noqa: RUF012
        "v4.1": _AROUND_TEXT | {"text_config": _FLASH},
        "v4.1-tiny": _AROUND_TEXT | {"text_config": _TINY},
    }
    controls = CONTROLS | {5: "<｜System｜>", 7: "<think>", 9: "</think>"}
    drafts = ("dspark",)
    fewest_layers = 5

    def sizes(self, config: dict[str, Any]) -> Sizes:
        return sizes_of(config["text_config"])

    def config(self, choices: Choices) -> dict[str, Any]:
        """Either pattern has every kind of layer."""
        text = self.widths[choices.width]["text_config"] | _kinds_of_layer(choices.layers)
        text["n_routed_experts"] = choices.experts
        text["engram_compressed_vocab_size"] = text["vocab_size"]  # no two words are alike
        columns = (text["engram_max_ngram_size"] - 1) * text["engram_n_heads"]
        primes = engram_hash.primes(text["engram_vocab_size"], len(text["engram_layer_ids"]), columns)
        text["engram_num_embeddings"] = primes.sum(1).tolist()
        if choices.draft:
            text["compress_ratios"] += [0] * DSPARK_BLOCKS
            text["num_nextn_predict_layers"] = DSPARK_BLOCKS
            text["dspark_num_experts_per_tok"] = text["num_experts_per_tok"] // 2
            text["dspark_n_routed_experts"] = max(choices.experts // 3, text["dspark_num_experts_per_tok"])
            text |= dspark_keys(text)
        return _AROUND_TEXT | {"text_config": text}

    def parts(self, config: dict[str, Any], draft: str | None) -> dict[str, Part]:
        text = msgspec.convert(config["text_config"], TextConfig)
        tensors = expected_tensors(text) | engram_tensors(text)
        if draft:
            tensors |= draft_tensors(text)
        return parts_of(tensors, self.sizes(config))


def _kinds_of_layer(layers: int) -> dict[str, Any]:
    """The real model's at 40 layers, and in proportion at fewer.

    Layers without entries come first, and then those of ratio 2. The second half has ratio 1 and a single owner.
    """
    first_owner = 2 if layers >= 8 else 1
    last_owner = max(layers // 2, first_owner + 2)
    owners = [*range(first_owner, last_owner, 6), last_owner]
    return {
        "num_hidden_layers": layers,
        "compress_ratios": [0] * first_owner + [2] * (last_owner - first_owner) + [1] * (layers - last_owner),
        "kv_source_layer_ids": owners,
        "index_source_layer_ids": [*owners, *range(min(last_owner + 4, layers - 1), layers, 4)],
        "candidate_source_layer_id": last_owner,
        "engram_layer_ids": [1, max(layers * 14 // 40, 2)],
    }
