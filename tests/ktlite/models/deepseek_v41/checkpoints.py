"""Random V4.1 checkpoints in the official layout."""

import json

import torch

from tests.checkpoints import Draws, write_checkpoint

# No two sizes that a loader could confuse are equal, and several are not powers of two.
TEXT = {
    "model_type": "deepseek_v41_text",
    "vocab_size": 300,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 6,
    "compress_ratios": [0, 2, 2, 1, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 5],
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 7,
    "candidate_block_size": 4,
    "hidden_size": 160,
    "num_attention_heads": 6,
    "num_key_value_heads": 1,
    "head_dim": 224,
    "qk_rope_head_dim": 48,
    "q_lora_rank": 64,
    "o_lora_rank": 32,
    "o_groups": 3,
    "sliding_window": 24,
    "index_n_heads": 12,
    "index_head_dim": 96,
    "index_topk": 10,
    "n_routed_experts": 7,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 192,
    "routed_scaling_factor": 2.5,
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "rms_norm_eps": 1e-20,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 1024},
    "engram_layer_ids": [1],
    "engram_num_embeddings": [53 + 59 + 61 + 67],
    "engram_max_ngram_size": 3,
    "engram_vocab_size": 50,
    "engram_n_heads": 2,
    "engram_head_dim": 32,
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": 300,
}

V41 = {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]},
    "text_config": TEXT,
}

# Its blocks have fewer experts than the layers, and another top-k.
DSPARK = {
    "compress_ratios": [*TEXT["compress_ratios"], 0, 0],
    "dspark_block_size": 4,
    "dspark_noise_token_id": 290,
    "dspark_target_layer_ids": [1, 4, 5],
    "dspark_markov_rank": 48,
    "dspark_n_routed_experts": 5,
    "dspark_num_experts_per_tok": 2,
}


class BlockDraws(Draws):
    def fp8(self, name, rows, columns, scale_rows=32):
        scales = self.exponents(columns, 64, rows // scale_rows, columns // 32)
        values = self.normal(rows, columns, scale=64).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {f"{name}.weight": values, f"{name}.scale": scales.view(torch.float8_e8m0fnu)}


def attention(draw, config, layer):
    hidden, rank, width = config["hidden_size"], config["q_lora_rank"], config["head_dim"]
    heads, groups, key_width = config["num_attention_heads"], config["o_groups"], config["index_head_dim"]
    out_rank = groups * config["o_lora_rank"]
    tensors = {"attn_sink": draw.normal(heads), "q_norm.weight": draw.norm(rank), "kv_norm.weight": draw.norm(width)}
    tensors |= draw.fp8("wq_a", rank, hidden) | draw.fp8("wq_b", heads * width, rank) | draw.fp8("wkv", width, hidden)
    tensors |= draw.fp8("wo_a", out_rank, heads * width // groups) | draw.fp8("wo_b", hidden, out_rank)
    if layer in config["index_source_layer_ids"]:
        tensors |= draw.fp8("indexer.wq_b", config["index_n_heads"] * key_width, rank)
        tensors["indexer.weights_proj.weight"] = draw.dense(config["index_n_heads"], hidden)
    if layer in config["kv_source_layer_ids"]:
        for name in ("wkv", "wgate")[: config["compress_ratios"][layer]]:
            tensors[f"compressor.{name}.weight"] = draw.dense(width, hidden)
        tensors["compressor.norm.weight"] = draw.norm(width)
        tensors |= {"indexer.wk.weight": draw.dense(key_width, width), "indexer.k_norm.weight": draw.norm(key_width)}
    return {f"attn.{name}": tensor for name, tensor in tensors.items()}


def engram(draw, config, layer):
    hidden, width = config["hidden_size"], config["engram_head_dim"]
    rows = config["engram_num_embeddings"][config["engram_layer_ids"].index(layer)]
    looked_up = (config["engram_max_ngram_size"] - 1) * config["engram_n_heads"] * width
    tensors = draw.fp8("engram.embed", rows, width, scale_rows=1) | draw.fp8("engram.wkv", 5 * hidden, looked_up)
    return tensors | {f"engram.{name}_weight": draw.normal(4, hidden).bfloat16() for name in "qk"}


def block(draw, config, layer, experts):
    hidden, inter = config["hidden_size"], config["moe_intermediate_size"]
    tensors = attention(draw, config, layer)
    for part in ("attn", "ffn"):
        tensors |= draw.hyper_connection(f"hc_{part}", 24, 3, hidden) | {f"{part}_norm.weight": draw.norm(hidden)}
    tensors |= {
        "ffn.gate.weight": draw.dense(experts, hidden, gain=2),
        "ffn.gate.bias": draw.normal(experts, scale=0.1),
    }
    for name, shape in {"w1": (inter, hidden), "w3": (inter, hidden), "w2": (hidden, inter)}.items():
        tensors |= draw.fp8(f"ffn.shared_experts.{name}", *shape)
        for expert in range(experts):
            tensors |= draw.fp4(f"ffn.experts.{expert}.{name}", *shape)
    return tensors | (engram(draw, config, layer) if layer in config["engram_layer_ids"] else {})


def write_v41(folder, seed=0, **changes):
    """`changes` are to the text config. Each ratio beyond the layers' makes a draft block."""
    config, draw = TEXT | changes, BlockDraws(seed)
    vocabulary, hidden, layers = config["vocab_size"], config["hidden_size"], config["num_hidden_layers"]
    top = {"embed": draw.normal(vocabulary, hidden).bfloat16(), "head": draw.dense(vocabulary, hidden, gain=2)}
    shards = [{f"{name}.weight": tensor for name, tensor in (top | {"norm": draw.norm(hidden)}).items()}]
    for layer in range(layers):
        tensors = block(draw, config, layer, config["n_routed_experts"])
        shards.append({f"layers.{layer}.{name}": tensor for name, tensor in tensors.items()})
    for layer in range(layers, len(config["compress_ratios"])):
        tensors = block(draw, config, layer, config["dspark_n_routed_experts"])
        if layer == layers:
            tensors |= draw.fp8("main_proj", hidden, len(config["dspark_target_layer_ids"]) * hidden)
            tensors["main_norm.weight"] = draw.norm(hidden)
        if layer == len(config["compress_ratios"]) - 1:
            rank = config["dspark_markov_rank"]
            tensors |= {f"markov_head.{name}.weight": draw.dense(vocabulary, rank) for name in ("embed", "head")}
            tensors |= {"norm.weight": draw.norm(hidden), "confidence_head.proj.weight": draw.dense(1, hidden + rank)}
        shards.append({f"mtp.{layer - layers}.{name}": tensor for name, tensor in tensors.items()})
    write_checkpoint(folder, config, shards)
    (folder / "config.json").write_text(json.dumps(V41 | {"text_config": config}))
    return folder
