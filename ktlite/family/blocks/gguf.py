"""The keys and names that llama.cpp gives to what a `MoeConfig` and a `RoutedShape` describe. It needs no torch."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ktlite.checkpoint.gguf.metadata import Metadata
from ktlite.checkpoint.gguf.splits import Splits
from ktlite.checkpoint.gguf.translation import ExpertCount, GgufTranslation, Size, cut_rows, unstack_parts
from ktlite.checkpoint.stored import Stored

# GGUF's key, and the config's with its type.
_KEYS: dict[str, tuple[str, Any]] = {
    "block_count": ("num_hidden_layers", Size),
    "context_length": ("max_position_embeddings", Size),
    "embedding_length": ("hidden_size", Size),
    "expert_feed_forward_length": ("intermediate_size", Size),
    "attention.head_count": ("num_attention_heads", Size),
    "attention.head_count_kv": ("num_key_value_heads", Size),
    "attention.key_length": ("head_dim", Size),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", float),
    "rope.dimension_count": ("rotary_dim", Size),
    "rope.freq_base": ("rope_theta", float),
    "expert_count": ("num_local_experts", ExpertCount),
    "expert_used_count": ("num_experts_per_tok", Size),
}
_YARN_KEYS: dict[str, tuple[str, Any]] = {
    "original_context_length": ("original_max_position_embeddings", Size),
    "yarn_attn_factor": ("attention_factor", float),
    "yarn_beta_fast": ("beta_fast", float),
    "yarn_beta_slow": ("beta_slow", float),
}
_SIGMOID = 2

_OUTSIDE_LAYERS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_IN_LAYERS = {
    "attn_norm.weight": "input_layernorm.weight",
    **{f"attn_{part}.weight": f"self_attn.{part}_proj.weight" for part in "qkv"},
    **{f"attn_{part}_norm.weight": f"self_attn.{part}_norm.weight" for part in "qk"},
    "attn_output.weight": "self_attn.o_proj.weight",
    "ffn_norm.weight": "post_attention_layernorm.weight",
    "ffn_gate_inp.weight": "block_sparse_moe.gate.weight",
    "exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias",
}
_STACKS = {  # with the matrices that each expert has in it
    "ffn_gate_exps.weight": ("w1",),
    "ffn_up_exps.weight": ("w3",),
    "ffn_down_exps.weight": ("w2",),
    "ffn_gate_up_exps.weight": ("w1", "w3"),
}


class MoeTranslation(GgufTranslation):
    """For a model with a sigmoid router. A subclass reads its own keys, refuses the others, and sets `config`."""

    prefix: ClassVar[str] = ""  # of all official names
    also_in_layers: ClassVar[Mapping[str, str]] = {}

    def __init__(self, splits: Splits, keys: Metadata, vocab_size: int) -> None:
        self.common = {name: keys.get(key, kind) for key, (name, kind) in _KEYS.items()}
        self.common["vocab_size"] = vocab_size
        self.common["tie_word_embeddings"] = "output.weight" not in splits.tensors
        if (kind := keys.get("rope.scaling.type", str, "none")) != "none":
            scaling = {name: keys.get(f"rope.scaling.{key}", of, None) for key, (name, of) in _YARN_KEYS.items()}
            self.common["rope_scaling"] = scaling | {
                "rope_type": kind,
                "factor": keys.get("rope.scaling.factor", float),
            }
        keys.fix(
            {
                "attention.causal": True,
                "attention.value_length": self.common["head_dim"],
                "expert_gating_func": _SIGMOID,
                "expert_weights_norm": True,
            }
        )

    def official_tensors(self, layer: int | None, name: str, stored: Stored) -> Mapping[str, Stored]:
        if layer is None:
            return {self.prefix + _OUTSIDE_LAYERS[name]: stored} if name in _OUTSIDE_LAYERS else {}
        module = f"{self.prefix}model.layers.{layer}"
        if own_name := _IN_LAYERS.get(name) or self.also_in_layers.get(name):
            return {f"{module}.{own_name}": stored}
        whole_name = f"blk.{layer}.{name}"
        if name == "attn_qkv.weight":
            heads = [self.common[f"num_{kind}_heads"] for kind in ("attention", "key_value", "key_value")]
            parts = cut_rows(whole_name, stored, [count * self.common["head_dim"] for count in heads])
            return {f"{module}.self_attn.{kind}_proj.weight": part for kind, part in zip("qkv", parts, strict=True)}
        if name not in _STACKS:
            return {}
        tensors = {}
        matrices = _STACKS[name]
        experts = unstack_parts(whole_name, stored, self.common["num_local_experts"], len(matrices))
        for expert, parts in enumerate(experts):
            for matrix, part in zip(matrices, parts, strict=True):
                tensors[f"{module}.block_sparse_moe.experts.{expert}.{matrix}.weight"] = part
        return tensors
