"""Random MiniMax checkpoints, under the names and the config keys of MiniMax's releases."""

import json
from functools import partial

import pytest
import torch

from tests.checkpoints import Draws, write_checkpoint
from tests.quantized_files import quantize_folder, write_dequantized

# No two sizes that a loader could confuse are equal.
M2 = {
    "model_type": "minimax_m2",
    "architectures": ["MiniMaxM2ForCausalLM"],
    "vocab_size": 300,
    "max_position_embeddings": 4096,
    "num_hidden_layers": 2,
    "hidden_size": 160,
    "intermediate_size": 64,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rotary_dim": 16,
    "rope_theta": 5000.0,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "rms_norm_eps": 1e-3,
    "tie_word_embeddings": False,
    "scoring_func": "sigmoid",
    "qk_norm_type": "per_layer",
    "num_mtp_modules": 3,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
M3_TEXT = {key: value for key, value in M2.items() if key != "model_type"} | {
    "architectures": ["MiniMaxM3SparseForCausalLM"],
    "num_hidden_layers": 3,
    "head_dim": 64,
    "rotary_dim": 32,
    "partial_rotary_factor": 0.5,
    "qk_norm_type": "per_head",
    "hidden_act": "swigluoai",
    "swiglu_alpha": 1.5,
    "swiglu_limit": 2.0,
    "dense_intermediate_size": 224,
    "shared_intermediate_size": 96,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.0,
    "moe_layer_freq": [0, 1, 1],
}
M3_SPARSE = {
    "sparse_attention_freq": [0, 1, 1],
    "sparse_num_index_heads": 2,
    "sparse_index_dim": 48,
    "sparse_block_size": 32,
    "sparse_topk_blocks": 3,
    "sparse_local_block": 1,
    "sparse_init_block": 0,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def m3_config(sparse=(), **changes):
    return {
        "model_type": "minimax_m3_vl",
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
        "text_config": M3_TEXT | {"sparse_attention_config": M3_SPARSE | dict(sparse)} | changes,
        "vision_config": _VISION,
        "projector_hidden_size": 16,
    }


def write_m2(folder, seed=0, **changes):
    config = M2 | changes
    draw = Draws(seed)
    tensors = _outside_layers(draw, config, draw.norm)
    for layer in range(config["num_hidden_layers"]):
        parts = _attention(draw, config, draw.norm) | _routed(draw, config)
        parts["self_attn.q_norm.weight"] = draw.norm(config["num_attention_heads"] * config["head_dim"])
        parts["self_attn.k_norm.weight"] = draw.norm(config["num_key_value_heads"] * config["head_dim"])
        tensors |= {f"model.layers.{layer}.{name}": tensor for name, tensor in parts.items()}
    return write_checkpoint(folder, config, [tensors])


def write_m3(folder, seed=0, sparse=(), **changes):
    """The first layer's first norm is all zeros, as an untrained one is. Of the vision tower it has a few tensors."""
    whole = m3_config(sparse, **changes)
    config = whole["text_config"]
    sparse = config["sparse_attention_config"]
    hidden = config["hidden_size"]
    draw = Draws(seed)

    def norm(width):
        return draw.norm(width) - 1

    tensors = _outside_layers(draw, config, norm)
    for layer in range(config["num_hidden_layers"]):
        parts = _attention(draw, config, norm)
        parts |= {f"self_attn.{part}_norm.weight": norm(config["head_dim"]) for part in "qk"}
        if sparse["sparse_attention_freq"][layer]:
            for part, heads in ("q", sparse["sparse_num_index_heads"]), ("k", 1):
                parts[f"self_attn.index_{part}_proj.weight"] = draw.dense(heads * sparse["sparse_index_dim"], hidden)
                parts[f"self_attn.index_{part}_norm.weight"] = norm(sparse["sparse_index_dim"])
        if config["moe_layer_freq"][layer]:
            parts |= _routed(draw, config)
            parts |= _mlp(draw, "block_sparse_moe.shared_experts", hidden, config["shared_intermediate_size"])
        else:
            parts |= _mlp(draw, "mlp", hidden, config["dense_intermediate_size"])
        tensors |= {f"model.layers.{layer}.{name}": tensor for name, tensor in parts.items()}
    tensors["model.layers.0.input_layernorm.weight"].zero_()
    tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    tensors["vision_tower.vision_model.pre_layrnorm.weight"] = draw.norm(16)
    tensors["multi_modal_projector.linear_1.weight"] = draw.dense(16, 16)
    tensors["patch_merge_mlp.linear_1.bias"] = draw.norm(16)
    write_checkpoint(folder, config, [tensors])
    (folder / "config.json").write_text(json.dumps(whole))
    return folder


def _outside_layers(draw, config, norm):
    shape = config["vocab_size"], config["hidden_size"]
    tensors = {"model.embed_tokens.weight": draw.normal(*shape).bfloat16(), "model.norm.weight": norm(shape[1])}
    return tensors if config["tie_word_embeddings"] else tensors | {"lm_head.weight": draw.dense(*shape, gain=2)}


def _attention(draw, config, norm):
    hidden = config["hidden_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    return {
        "input_layernorm.weight": norm(hidden),
        "post_attention_layernorm.weight": norm(hidden),
        "self_attn.q_proj.weight": draw.dense(queries, hidden),
        "self_attn.k_proj.weight": draw.dense(keys, hidden),
        "self_attn.v_proj.weight": draw.dense(keys, hidden),
        "self_attn.o_proj.weight": draw.dense(hidden, queries, gain=3),
    }


def _routed(draw, config):
    hidden, inter, experts = (config[key] for key in ("hidden_size", "intermediate_size", "num_local_experts"))
    tensors = {
        "block_sparse_moe.gate.weight": draw.normal(experts, hidden, scale=hidden**-0.5),
        "block_sparse_moe.e_score_correction_bias": draw.normal(experts, scale=0.2),
    }
    for expert in range(experts):
        for matrix, shape in ("w1", (inter, hidden)), ("w3", (inter, hidden)), ("w2", (hidden, inter)):
            tensors[f"block_sparse_moe.experts.{expert}.{matrix}.weight"] = draw.exact_in_q8_0(*shape) / 2
    return tensors


def _mlp(draw, name, hidden, width):
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return {f"{name}.{part}_proj.weight": draw.dense(*shape) for part, shape in shapes.items()}


# The writer, and the layouts of the routed experts and of the layers' other matrices.
RELEASES = {
    "m2 floats": (write_m2, None, None),
    "m2 nvfp4": (write_m2, "nvfp4_modelopt", None),
    "m2 fp8": (partial(write_m2, hidden_size=256, intermediate_size=128), "fp8_block_f32", "fp8_block_f32"),
    "m3 floats": (write_m3, None, None),
    "m3 mxfp4": (write_m3, "mxfp4_ct", "mxfp8_ct"),
    "m3 mxfp8": (write_m3, "mxfp8_minimax", "mxfp8_minimax"),
    "m3 nvfp4": (write_m3, "nvfp4_modelopt", "mxfp8_minimax"),
}


def write_release(parent, release):
    """The folder, and one with the same weights that transformers can read."""
    write, routed, dense = RELEASES[release]
    source = write(parent / "source")
    if routed is None:
        return source, source

    def layout_of(module):
        if ".experts." in module:
            return routed
        return dense if module.endswith("_proj") else None

    weights = quantize_folder(source, parent / "quantized", layout_of)
    return parent / "quantized", write_dequantized(source, parent / "floats", weights)


def transformers_model(folder):
    import transformers

    stored = json.loads((folder / "config.json").read_text())
    is_m3 = "text_config" in stored
    if is_m3:
        pytest.importorskip("transformers.models.minimax_m3_vl")
    kind = transformers.MiniMaxM3SparseForConditionalGeneration if is_m3 else transformers.MiniMaxM2ForCausalLM
    config = kind.config_class.from_pretrained(folder)
    if not is_m3:  # transformers 5.17 ignores rotary_dim, and turns every channel
        config.rope_parameters.setdefault("partial_rotary_factor", stored["rotary_dim"] / stored["head_dim"])
    model, info = kind.from_pretrained(folder, config=config, dtype=torch.float32, output_loading_info=True)
    assert all("vision" in name or "projector" in name for name in info["missing_keys"])
    assert not info["unexpected_keys"]
    return model.requires_grad_(False)
