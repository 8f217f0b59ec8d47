"""The keys and names that llama.cpp gives to grouped-query attention and routed experts. It needs no torch."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ktlite.checkpoint.gguf.metadata import Metadata
from ktlite.checkpoint.gguf.splits import Splits
from ktlite.checkpoint.gguf.translation import ExpertCount, GgufTranslation, Size, cut_rows, unstack_parts
from ktlite.checkpoint.stored import Stored

Keys = dict[str, tuple[str, Any]]  # GGUF's key, and the config's with its type

_KEYS: Keys = {
    "block_count": ("num_hidden_layers", Size),
    "context_length": ("max_position_embeddings", Size),
    "embedding_length": ("hidden_size", Size),
    "attention.head_count": ("num_attention_heads", Size),
    "attention.head_count_kv": ("num_key_value_heads", Size),
    "attention.key_length": ("head_dim", Size),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", float),
    "rope.freq_base": ("rope_theta", float),
    "expert_used_count": ("num_experts_per_tok", Size),
}
_YARN_KEYS: Keys = {
    "original_context_length": ("original_max_position_embeddings", Size),
    "yarn_attn_factor": ("attention_factor", float),
    "yarn_beta_fast": ("beta_fast", float),
    "yarn_beta_slow": ("beta_slow", float),
}
_SIGMOID = 2

OUTSIDE_LAYERS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_ATTENTION = {
    "attn_norm.weight": "input_layernorm.weight",
    **{f"attn_{part}.weight": f"self_attn.{part}_proj.weight" for part in "qkv"},
    **{f"attn_{part}_norm.weight": f"self_attn.{part}_norm.weight" for part in "qk"},
    "attn_output.weight": "self_attn.o_proj.weight",
}
# With the matrices that each expert has in it.
_STACKS = {f"ffn_{parts}_exps.weight": parts.split("_") for parts in ("gate", "up", "down", "gate_up")}


class DecoderTranslation(GgufTranslation):
    """A subclass reads its own keys, refuses the others, and sets `config`."""

    prefix: ClassVar[str] = ""  # of all official names
    own_keys: ClassVar[Keys]
    in_layers: ClassVar[Mapping[str, str]]  # beside attention's tensors and the routed experts
    expert_matrices: ClassVar[Mapping[str, str]]  # gate, up and down in a layer, with {} for the expert's number
    has_output_gate: ClassVar[bool] = False  # as in `AttentionShape`

    def __init__(self, splits: Splits, keys: Metadata, vocab_size: int) -> None:
        self.common = {name: keys.get(key, kind) for key, (name, kind) in (_KEYS | self.own_keys).items()}
        self.common["vocab_size"] = vocab_size
        self.common["tie_word_embeddings"] = "output.weight" not in splits.tensors
        self._experts = keys.get("expert_count", ExpertCount)
        if (kind := keys.get("rope.scaling.type", str, "none")) != "none":
            scaling = {name: keys.get(f"rope.scaling.{key}", of, None) for key, (name, of) in _YARN_KEYS.items()}
            self.common["rope_scaling"] = scaling | {
                "rope_type": kind,
                "factor": keys.get("rope.scaling.factor", float),
            }
        keys.fix(
            {"attention.causal": True, "attention.value_length": self.common["head_dim"], "expert_weights_norm": True}
        )

    def module_of(self, layer: int) -> str:
        return f"{self.prefix}model.layers.{layer}"

    def official_tensors(self, layer: int | None, name: str, stored: Stored) -> Mapping[str, Stored]:
        if layer is None:
            return {self.prefix + OUTSIDE_LAYERS[name]: stored} if name in OUTSIDE_LAYERS else {}
        module = self.module_of(layer)
        if own_name := _ATTENTION.get(name) or self.in_layers.get(name):
            return {f"{module}.{own_name}": stored}
        whole_name = f"blk.{layer}.{name}"
        if name == "attn_qkv.weight":
            parts = cut_rows(whole_name, stored, self._qkv_rows())
            return {f"{module}.self_attn.{kind}_proj.weight": part for kind, part in zip("qkv", parts, strict=True)}
        if name not in _STACKS:
            return {}
        tensors = {}
        matrices = [self.expert_matrices[part] for part in _STACKS[name]]
        for expert, parts in enumerate(unstack_parts(whole_name, stored, self._experts, len(matrices))):
            for matrix, part in zip(matrices, parts, strict=True):
                tensors[f"{module}.{matrix.format(expert)}"] = part
        return tensors

    def _qkv_rows(self) -> list[int]:
        queries = self.common["num_attention_heads"] * self.common["head_dim"]
        keys = self.common["num_key_value_heads"] * self.common["head_dim"]
        return [2 * queries if self.has_output_gate else queries, keys, keys]


class MoeTranslation(DecoderTranslation):
    """For a model with a `MoeConfig` and a sigmoid router."""

    own_keys: ClassVar = {
        "expert_count": ("num_local_experts", ExpertCount),
        "expert_feed_forward_length": ("intermediate_size", Size),
        "rope.dimension_count": ("rotary_dim", Size),
    }
    in_layers: ClassVar[Mapping[str, str]] = {
        "ffn_norm.weight": "post_attention_layernorm.weight",
        "ffn_gate_inp.weight": "block_sparse_moe.gate.weight",
        "exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias",
    }
    expert_matrices: ClassVar = {
        "gate": "block_sparse_moe.experts.{}.w1.weight",
        "up": "block_sparse_moe.experts.{}.w3.weight",
        "down": "block_sparse_moe.experts.{}.w2.weight",
    }

    def __init__(self, splits: Splits, keys: Metadata, vocab_size: int) -> None:
        super().__init__(splits, keys, vocab_size)
        keys.fix({"expert_gating_func": _SIGMOID})
