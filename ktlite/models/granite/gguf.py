"""Granite MoE in GGUF files."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ktlite.checkpoint.gguf.metadata import Metadata
from ktlite.checkpoint.gguf.splits import Splits
from ktlite.checkpoint.gguf.translation import ExpertCount, GgufTranslation, Size, cut_rows, unstack
from ktlite.checkpoint.stored import Stored
from ktlite.models.granite.tensors import expert_matrices

# GGUF's key, and the config's with its type.
_KEYS: dict[str, tuple[str, Any]] = {
    "block_count": ("num_hidden_layers", Size),
    "context_length": ("max_position_embeddings", Size),
    "embedding_length": ("hidden_size", Size),
    "feed_forward_length": ("intermediate_size", Size),
    "attention.head_count": ("num_attention_heads", Size),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", float),
    "expert_count": ("num_local_experts", ExpertCount),
    "expert_used_count": ("num_experts_per_tok", Size),
}
_FIXED = {
    "attention.causal": True,
    "rope.scaling.type": "none",
    "rope.scaling.factor": 1.0,
    "rope.scaling.finetuned": True,  # in Granite's files, whether there is any RoPE
    "expert_shared_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_weights_norm": True,
    "expert_weights_scale": 1.0,
    "expert_gating_func": 1,  # softmax
}

_OUTSIDE_LAYERS = {
    "token_embd.weight": "model.embed_tokens",
    "output_norm.weight": "model.norm",
    "output.weight": "lm_head",
}
_IN_LAYERS = {
    "attn_norm.weight": "input_layernorm",
    "attn_q.weight": "self_attn.q_proj",
    "attn_k.weight": "self_attn.k_proj",
    "attn_v.weight": "self_attn.v_proj",
    "attn_output.weight": "self_attn.o_proj",
    "ffn_norm.weight": "post_attention_layernorm",
    "ffn_gate_inp.weight": "block_sparse_moe.router.layer",
}
_STACKS = ("ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight")


class Translation(GgufTranslation):
    def __init__(self, splits: Splits, keys: Metadata, vocab_size: int) -> None:
        config = {name: keys.get(key, kind) for key, (name, kind) in _KEYS.items()}
        heads = config["num_attention_heads"]
        self._head_dim = head_dim = max(config["hidden_size"] // heads, 1)
        self.config = config | {
            "model_type": "granitemoe",
            "vocab_size": vocab_size,
            "tie_word_embeddings": "output.weight" not in splits.tensors,
            "num_key_value_heads": keys.get("attention.head_count_kv", Size, heads),
            "rope_theta": keys.get("rope.freq_base", float, None),
            # To llama.cpp, a scale of 0 is one that is not set.
            "attention_multiplier": keys.get("attention.scale", float, 0) or head_dim**-0.5,
            "embedding_multiplier": keys.get("embedding_scale", float, 0) or 1.0,
            "residual_multiplier": keys.get("residual_scale", float, 0) or 1.0,
            "logits_scaling": keys.get("logit_scale", float, 0) or 1.0,
        }
        widths = dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), head_dim)
        keys.fix(_FIXED | widths | {"expert_feed_forward_length": config["intermediate_size"]})
        keys.refuse_unread()

    def official_tensors(self, layer: int | None, name: str, stored: Stored) -> Mapping[str, Stored]:
        if layer is None:
            return {f"{_OUTSIDE_LAYERS[name]}.weight": stored} if name in _OUTSIDE_LAYERS else {}
        if name in _IN_LAYERS:
            return {f"model.layers.{layer}.{_IN_LAYERS[name]}.weight": stored}
        whole_name = f"blk.{layer}.{name}"
        if name == "attn_qkv.weight":
            keys = self.config["num_key_value_heads"] * self._head_dim
            parts = zip("qkv", cut_rows(whole_name, stored, (self.config["hidden_size"], keys, keys)), strict=True)
            return {f"model.layers.{layer}.self_attn.{part}_proj.weight": matrix for part, matrix in parts}
        if name not in (*_STACKS, "ffn_gate_up_exps.weight"):
            return {}
        tensors = {}
        for expert, matrix in enumerate(unstack(whole_name, stored, self.config["num_local_experts"])):
            names = expert_matrices(layer, expert)
            if name in _STACKS:
                tensors[names[_STACKS.index(name)]] = matrix
            else:
                halves = cut_rows(whole_name, matrix, [self.config["intermediate_size"]] * 2)
                tensors.update(zip(names[:2], halves, strict=True))
        return tensors

    def read(self, name: str, read_stored: Callable[[str], np.ndarray]) -> np.ndarray:
        """llama.cpp's RoPE rotates neighbours: in each head, rows 2i and 2i + 1 are the official i and i + d/2."""
        rows = read_stored(name)
        if not name.endswith(("q_proj.weight", "k_proj.weight")):
            return rows
        pairs = rows.reshape(-1, self._head_dim // 2, 2, rows.shape[-1])
        return pairs.swapaxes(1, 2).reshape(rows.shape)
