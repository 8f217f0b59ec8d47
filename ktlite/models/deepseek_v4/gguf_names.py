"""GGUF's names for DeepSeek-V4's tensors, and for those of a draft head in a file of its own."""

from ktlite.checkpoint.gguf.translation import unstack
from ktlite.checkpoint.stored import Stored

OUTSIDE_LAYERS = {
    "token_embd.weight": "embed.weight",
    "output.weight": "head.weight",
    "output_norm.weight": "norm.weight",
    **{f"output_hc_{part}.weight": f"hc_head_{part}" for part in ("fn", "base", "scale")},
}
_COMPRESSOR = {"kv": "wkv.weight", "gate": "wgate.weight", "ape": "ape", "norm": "norm.weight"}
IN_LAYERS = {
    **{f"hc_{of}_{part}.weight": f"hc_{of}_{part}" for of in ("attn", "ffn") for part in ("fn", "base", "scale")},
    "attn_norm.weight": "attn_norm.weight",
    "attn_q_a.weight": "attn.wq_a.weight",
    "attn_q_b.weight": "attn.wq_b.weight",
    "attn_kv.weight": "attn.wkv.weight",
    "attn_output_a.weight": "attn.wo_a.weight",
    "attn_output_b.weight": "attn.wo_b.weight",
    "attn_q_a_norm.weight": "attn.q_norm.weight",
    "attn_kv_a_norm.weight": "attn.kv_norm.weight",
    "attn_sinks.weight": "attn.attn_sink",
    **{f"attn_compressor_{part}.weight": f"attn.compressor.{name}" for part, name in _COMPRESSOR.items()},
    **{f"indexer_compressor_{part}.weight": f"attn.indexer.compressor.{name}" for part, name in _COMPRESSOR.items()},
    "indexer.attn_q_b.weight": "attn.indexer.wq_b.weight",
    "indexer.proj.weight": "attn.indexer.weights_proj.weight",
    "ffn_norm.weight": "ffn_norm.weight",
    "ffn_gate_inp.weight": "ffn.gate.weight",
    "exp_probs_b.bias": "ffn.gate.bias",
    "ffn_gate_tid2eid.weight": "ffn.gate.tid2eid",
    "ffn_gate_shexp.weight": "ffn.shared_experts.w1.weight",
    "ffn_up_shexp.weight": "ffn.shared_experts.w3.weight",
    "ffn_down_shexp.weight": "ffn.shared_experts.w2.weight",
}
STACKS = {"ffn_gate_exps.weight": "w1", "ffn_up_exps.weight": "w3", "ffn_down_exps.weight": "w2"}

# What a draft head has beside its blocks' layers. The first block holds its inputs, and the last its outputs.
DRAFT_INPUTS = {
    "fc.weight": "main_proj.weight",
    "enc.output_norm.weight": "main_norm.weight",
    "nextn.enorm.weight": "enorm.weight",
    "nextn.hnorm.weight": "hnorm.weight",
    **{f"{name}.weight": f"{name}.weight" for name in ("e_proj", "h_proj", "enorm", "hnorm")},  # in ds4's file
}
DRAFT_OUTPUTS = {
    "output_norm.weight": "norm.weight",
    "nextn.shared_head_norm.weight": "norm.weight",
    "norm.weight": "norm.weight",
    "markov_w1.weight": "markov_head.markov_w1.weight",
    "markov_w2.weight": "markov_head.markov_w2.weight",
    "conf_proj.weight": "confidence_head.proj.weight",
    **{f"{of}_{part}.weight": f"hc_head_{part}" for of in ("output_hc", "hc_head") for part in ("fn", "base", "scale")},
}


def layer_tensors(layer: str, name: str, stored: Stored, experts: int) -> dict[str, Stored]:
    """`layer` is the official prefix, such as "layers.3"."""
    if name in STACKS:
        matrices = enumerate(unstack(f"{name} of {layer}", stored, experts))
        return {f"{layer}.ffn.experts.{expert}.{STACKS[name]}.weight": matrix for expert, matrix in matrices}
    return {f"{layer}.{IN_LAYERS[name]}": stored} if name in IN_LAYERS else {}
