"""DeepSeek-V4 in GGUF files, as mainline llama.cpp and antirez's fork write them. The two differ only in a few keys."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from ktlite.checkpoint.checkpoint import RELEASE_KEY
from ktlite.checkpoint.gguf.metadata import Metadata
from ktlite.checkpoint.gguf.splits import Splits
from ktlite.checkpoint.gguf.translation import ExpertCount, GgufTranslation, Size
from ktlite.checkpoint.stored import Stored
from ktlite.errors import CheckpointError
from ktlite.models.deepseek_v4.gguf_draft import DraftFile
from ktlite.models.deepseek_v4.gguf_names import OUTSIDE_LAYERS, layer_tensors

# GGUF's key, and the config's with its type.
KEYS: dict[str, tuple[str, Any]] = {
    "block_count": ("num_hidden_layers", Size),
    "context_length": ("max_position_embeddings", Size),
    "embedding_length": ("hidden_size", Size),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", float),
    "attention.head_count": ("num_attention_heads", Size),
    "attention.key_length": ("head_dim", Size),
    "attention.q_lora_rank": ("q_lora_rank", Size),
    "attention.output_lora_rank": ("o_lora_rank", Size),
    "attention.output_group_count": ("o_groups", Size),
    "attention.sliding_window": ("sliding_window", Size),
    "attention.compress_rope_freq_base": ("compress_rope_theta", float),
    "attention.indexer.head_count": ("index_n_heads", Size),
    "attention.indexer.key_length": ("index_head_dim", Size),
    "attention.indexer.top_k": ("index_topk", Size),
    "rope.dimension_count": ("qk_rope_head_dim", Size),
    "rope.freq_base": ("rope_theta", float),
    "expert_count": ("n_routed_experts", ExpertCount),
    "expert_used_count": ("num_experts_per_tok", Size),
    "expert_feed_forward_length": ("moe_intermediate_size", Size),
    "expert_weights_scale": ("routed_scaling_factor", float),
    "hash_layer_count": ("num_hash_layers", int),
    "hyper_connection.count": ("hc_mult", Size),
    "hyper_connection.sinkhorn_iterations": ("hc_sinkhorn_iters", Size),
    "hyper_connection.epsilon": ("hc_eps", float),
}
FIXED_KEYS = {
    "attention.head_count_kv": 1,
    "attention.causal": True,
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_attn_factor": 1.0,
    "leading_dense_block_count": 0,
    "expert_shared_count": 1,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_norm": True,
    "expert_gating_func": 4,  # sqrtsoftplus
}

_EARLY_PORT = ("attn_kv_latent", "attn_compress_", "indexer.compress_", "hc_head_")
_SAYS_0731 = re.compile(r"(?<![0-9a-f])0731|0731(?![0-9a-f])")  # but not inside a hash
_DSPARK_BLOCKS = 3  # 0731's draft head, whose ratios follow the layers'. The first release's has one block


class Translation(GgufTranslation):
    def __init__(self, splits: Splits, keys: Metadata, vocab_size: int) -> None:
        _refuse_early_port(splits)
        self._draft: DraftFile | None = None
        config = {name: keys.get(key, kind) for key, (name, kind) in KEYS.items()}
        layers = config["num_hidden_layers"]
        ratios = keys.get("attention.compress_ratios", list[int])
        self.config = config | {
            "model_type": "deepseek_v4",
            "vocab_size": vocab_size,
            "compress_ratios": ratios[:layers],  # the draft head is never in the model's own files
            "swiglu_limit": _swiglu_limit(keys, layers),
            "rope_scaling": _rope_scaling(keys),
            RELEASE_KEY: _release(splits, draft_blocks=len(ratios) - layers),
        }
        derived = {
            "attention.value_length": config["head_dim"],
            "embedding_length_out": config["hc_mult"] * config["hidden_size"],
            "expert_shared_feed_forward_length": config["moe_intermediate_size"],
        }
        keys.fix(FIXED_KEYS | derived)
        keys.refuse_unread("nextn_predict_layers", "rope.scaling.finetuned")

    def official_tensors(self, layer: int | None, name: str, stored: Stored) -> Mapping[str, Stored]:
        if layer is None:
            return {OUTSIDE_LAYERS[name]: stored} if name in OUTSIDE_LAYERS else {}
        return layer_tensors(f"layers.{layer}", name, stored, self.config["n_routed_experts"])

    def add_draft(self, draft: Splits) -> dict[str, Mapping[str, Stored]]:
        self._draft = DraftFile(draft, self.config)
        self.config.update(self._draft.config)
        return self._draft.tensors

    def read(self, name: str, read_stored: Callable[[str], np.ndarray]) -> np.ndarray:
        return self._draft.read(name, read_stored) if self._draft else read_stored(name)


def _refuse_early_port(splits: Splits) -> None:
    for name, stored in splits.tensors.items():
        if any(mark in name for mark in _EARLY_PORT):
            raise CheckpointError(
                f"{stored.file} is in the dialect of an early port of DeepSeek-V4, as its tensor {name} shows, and "
                "ktlite does not know that layout. Use a file for mainline llama.cpp, or for antirez's ds4."
            )


def _swiglu_limit(keys: Metadata, layers: int) -> float:
    """antirez's dialect has no key for the shared expert, which is clamped all the same."""
    limits = keys.get("swiglu_clamp_exp", float | list[float])
    routed = _distinct(limits, layers)
    if len(routed) != 1:
        raise keys.refusal("swiglu_clamp_exp", "is not the same in every layer")
    if _distinct(keys.get("swiglu_clamp_shexp", float | list[float], limits), layers) != routed:
        raise keys.refusal("swiglu_clamp_shexp", "differs from swiglu_clamp_exp")
    return routed.pop()


def _distinct(per_layer: float | list[float], layers: int) -> set[float]:
    return set(per_layer[:layers]) if isinstance(per_layer, list) else {per_layer}


def _rope_scaling(keys: Metadata) -> dict[str, Any] | None:
    if keys.get("rope.scaling.type", Literal["none", "yarn"], "none") == "none":
        keys.fix({"rope.scaling.factor": 1.0})
        return None
    return {
        "type": "yarn",
        "factor": keys.get("rope.scaling.factor", float),
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length", Size),
        "beta_fast": keys.get("rope.scaling.yarn_beta_fast", float, 32.0),
        "beta_slow": keys.get("rope.scaling.yarn_beta_slow", float, 1.0),
    }


def _release(splits: Splits, draft_blocks: int) -> str:
    """The weights do not tell, and ds4's file of 0731 has the first release's metadata. So any sign counts."""
    names = [splits.metadata.get(key, str, "") for key in ("general.name", "general.version", "quantize.imatrix.file")]
    is_named = any(_SAYS_0731.search(name) for name in [*names, splits.first.name])
    return "0731" if is_named or draft_blocks == _DSPARK_BLOCKS else "first"
