"""The random MiniMax checkpoints as GGUF models, with the keys and names that llama.cpp's converter writes."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from tests.gguf_files import GgufModel, byte_tokenizer

_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "rotary_dim",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
}
_M3_KEYS = {
    "feed_forward_length": "dense_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "attention.indexer.head_count": "sparse_num_index_heads",
    "attention.indexer.key_length": "sparse_index_dim",
    "attention.indexer.top_k": "sparse_topk_blocks",
    "attention.indexer.block_size": "sparse_block_size",
    "attention.indexer.local_blocks": "sparse_local_block",
}
# Applied in turn to an official name.
_RENAMES = {
    r"^language_model\.": "",
    "^model.layers": "blk",
    "^model.embed_tokens": "token_embd",
    "^model.norm": "output_norm",
    "^lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.index_": "indexer.",
    "self_attn.o_proj": "attn_output",
    "self_attn.(.)_proj": r"attn_\1",
    "self_attn.": "attn_",
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.e_score_correction_bias": "exp_probs_b.bias",
    r"block_sparse_moe.shared_experts.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp.(\w+)_proj": r"ffn_\1",
    r"block_sparse_moe.experts.0.(w.)": r"ffn_\1_exps",
    "w1": "gate",
    "w3": "up",
    "w2": "down",
}
# What M3's files take for granted.
M3_IN_GGUF = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "shared_intermediate_size": 64}


def minimax_as_gguf(folder, type_of=lambda name: "F32"):
    """The folder's weights become those that the GGUF model has, so that transformers computes the same."""
    config = json.loads((folder / "config.json").read_text())
    is_m3 = "text_config" in config
    keys = {"expert_gating_func": 2}
    if is_m3:
        config = config["text_config"] | config["text_config"]["sparse_attention_config"]
        keys |= {"expert_weights_norm": True, "leading_dense_block_count": config["moe_layer_freq"].index(1)}
    keys |= {key: config[name] for key, name in (_KEYS | _M3_KEYS if is_m3 else _KEYS).items()}
    architecture = "minimax-m3" if is_m3 else "minimax-m2"
    vocabulary = byte_tokenizer(config["vocab_size"]) | {"tokenizer.ggml.pre": "minimax-m2"}
    model = GgufModel(architecture, {f"{architecture}.{key}": value for key, value in keys.items()} | vocabulary)

    weights = load_file(folder / "model.safetensors")
    for name, values in list(weights.items()):
        if not name.startswith(("language_model.", "model.", "lm_head.")) or re.search(r"\.experts\.[1-9]", name):
            continue
        own_name = name
        for pattern, replacement in _RENAMES.items():
            own_name = re.sub(pattern, replacement, own_name)
        if ".experts." in name:
            names = [name.replace(".experts.0.", f".experts.{each}.") for each in range(config["num_local_experts"])]
            stack = model.add(own_name, torch.stack([weights[each] for each in names]), type_of(own_name))
            weights.update(zip(names, map(torch.clone, stack), strict=True))
        elif values.ndim > 1:
            weights[name] = model.add(own_name, values, type_of(own_name))
        else:
            model.add(own_name, values.float() + 1 if is_m3 and "norm" in name else values)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return model
