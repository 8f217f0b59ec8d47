"""Qwen3.5 MoE in GGUF files.

llama.cpp orders the value heads by their place in a group first, and by key head second. That cannot be undone in the
columns of a quantised `ssm_out`, so all tensors keep that order, and the config says so.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from ktlite.checkpoint.files import damaged
from ktlite.checkpoint.gguf.metadata import Metadata
from ktlite.checkpoint.gguf.splits import Splits
from ktlite.checkpoint.gguf.translation import (
    ExpertCount,
    GgufTranslation,
    Size,
    layer_and_name,
    unknown_tensor,
    unstack_parts,
)
from ktlite.checkpoint.stored import Stored
from ktlite.errors import CheckpointError

# GGUF's key, and the config's with its type.
_KEYS: dict[str, tuple[str, Any]] = {
    "context_length": ("max_position_embeddings", Size),
    "embedding_length": ("hidden_size", Size),
    "attention.head_count": ("num_attention_heads", Size),
    "attention.head_count_kv": ("num_key_value_heads", Size),
    "attention.key_length": ("head_dim", Size),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", float),
    "rope.freq_base": ("rope_theta", float),
    "ssm.conv_kernel": ("linear_conv_kernel_dim", Size),
    "ssm.group_count": ("linear_num_key_heads", Size),
    "ssm.state_size": ("linear_key_head_dim", Size),
    "ssm.time_step_rank": ("linear_num_value_heads", Size),
    "expert_count": ("num_experts", ExpertCount),
    "expert_used_count": ("num_experts_per_tok", Size),
    "expert_feed_forward_length": ("moe_intermediate_size", Size),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size", Size),
}
_FIXED = {"attention.causal": True, "expert_weights_norm": True, "expert_weights_scale": 1.0, "expert_gating_func": 1}

_OUTSIDE_LAYERS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_AROUND_MTP = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
_NO_WEIGHTS = {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}
_STACKS = {f"ffn_{parts}_exps": parts.split("_") for parts in ("gate", "up", "down", "gate_up")}


class Translation(GgufTranslation):
    def __init__(self, splits: Splits, keys: Metadata, vocab_size: int) -> None:
        config = {name: keys.get(key, kind) for key, (name, kind) in _KEYS.items()}
        self.draft_blocks = keys.get("nextn_predict_layers", Annotated[int, Meta(ge=0, le=1)], 0)
        self._layers = layers = keys.get("block_count", Size) - self.draft_blocks
        self._has_mtp = f"blk.{layers}.nextn.eh_proj.weight" in splits.tensors  # the key may outlive the block
        self.config = config | {
            "model_type": "qwen3_5_moe_text",
            "vocab_size": vocab_size,
            "num_hidden_layers": layers,
            "full_attention_interval": keys.get("full_attention_interval", Size, 4),
            "tie_word_embeddings": "output.weight" not in splits.tensors,
            # The half keeps the product with the head's width from rounding down.
            "partial_rotary_factor": min((keys.get("rope.dimension_count", Size) + 0.5) / config["head_dim"], 1),
            "linear_value_head_dim": keys.get("ssm.inner_size", Size) // config["linear_num_value_heads"],
            "ktlite_key_heads_alternate": True,
        }
        if recurrent := keys.get("attention.recurrent_layers", list[bool], [])[:layers]:
            self.config["layer_types"] = ["linear_attention" if each else "full_attention" for each in recurrent]
        if (scaling := keys.get("rope.scaling.type", str, "none")) != "none":
            self.config["rope_scaling"] = {
                "rope_type": scaling,
                "factor": keys.get("rope.scaling.factor", float),
                "original_max_position_embeddings": keys.get("rope.scaling.original_context_length", Size, None),
            }
        keys.fix(_FIXED | {"attention.value_length": config["head_dim"]})
        keys.refuse_unread("rope.dimension_sections", "feed_forward_length")

    def official_tensors(self, layer: int | None, name: str, stored: Stored) -> Mapping[str, Stored]:
        stem = name.removesuffix(".weight") if name.endswith(".weight") else ""
        if ("norm" in name or name == "ssm_a") and stored.dtype != "F32":
            raise damaged(stored.file, f"stores {name} as {stored.dtype}, where llama.cpp's converter writes F32")
        if layer is None:
            return {f"{_OUTSIDE_LAYERS[stem]}.weight": stored} if stem in _OUTSIDE_LAYERS else {}
        if layer == self._layers and stem in _AROUND_MTP:
            return {f"{_AROUND_MTP[stem]}.weight": stored}
        module = "mtp.layers.0" if layer == self._layers else f"model.layers.{layer}"
        if name in _NO_WEIGHTS:
            return {f"{module}.{_NO_WEIGHTS[name]}": stored}
        if stem == "ssm_conv1d":
            stored = stored._replace(shape=(*stored.shape[:-1], 1, stored.shape[-1]))
        if stem == "ffn_gate_inp_shexp" and len(stored.shape) == 1:  # llama.cpp's quantiser drops an axis of one row
            stored = stored._replace(shape=(1, *stored.shape))
        if stem in _IN_LAYERS:
            return {f"{module}.{_IN_LAYERS[stem]}.weight": stored}
        if stem not in _STACKS:
            return {}
        tensors = {}
        whole_name = f"blk.{layer}.{name}"
        parts = _STACKS[stem]
        for expert, pieces in enumerate(unstack_parts(whole_name, stored, self.config["num_experts"], len(parts))):
            for part, piece in zip(parts, pieces, strict=True):
                tensors[f"{module}.mlp.experts.{expert}.{part}_proj.weight"] = piece
        return tensors

    def read(self, name: str, read_stored: Callable[[str], np.ndarray]) -> np.ndarray:
        """The files hold -exp(A_log), and 1 + w for the norms that multiply by it."""
        data = read_stored(name)
        if name.endswith(".A_log"):
            with np.errstate(all="ignore"):  # a rate that is not negative gives NaN or infinity, which is refused
                return np.log(-data.view(np.float32)).view(np.uint8)
        if data.ndim == 1 and name.endswith(".weight") and ".linear_attn." not in name:
            return (data.view(np.float32) - 1).view(np.uint8)
        return data

    def add_draft(self, draft: Splits) -> dict[str, Mapping[str, Stored]]:
        if self._has_mtp:
            raise CheckpointError(f"This model has its own MTP head, and needs no {draft.first}. Leave --draft out.")
        if f"blk.{self._layers}.nextn.eh_proj.weight" not in draft.tensors:
            raise CheckpointError(f"{draft.first} holds no MTP head for a Qwen3.5 of {self._layers} layers.")
        tensors = {}
        for name, stored in draft.tensors.items():
            if name.removesuffix(".weight") not in _OUTSIDE_LAYERS:  # the file repeats those
                tensors[name] = self.official_tensors(*layer_and_name(name), stored)
                if not tensors[name]:
                    raise unknown_tensor(name, stored)
        return tensors
