"""MiniMax-M3's synthetic checkpoints, without the vision tower: MXFP4 experts and MXFP8, in compressed-tensors."""

from typing import Any

import msgspec

from ktlite.errors import ConfigError
from ktlite.family.blocks.synthetic import MXFP4, MXFP8, parts_of
from ktlite.family.synthetic import Choices, Layout, Part, Role, Sizes, SyntheticFamily

_DENSE_LAYERS = 3  # the first ones, which have neither experts nor an indexer
_INDEXER = {
    "use_sparse_attention": True,
    "sparse_index_dim": 128,
    "sparse_num_index_heads": 4,
    "sparse_block_size": 128,
    "sparse_topk_blocks": 16,
    "sparse_init_block": 0,
    "sparse_local_block": 1,
    "sparse_score_type": "max",
}
_FULL: dict[str, Any] = {
    "architectures": ["MiniMaxM3SparseForCausalLM"],
    "dtype": "bfloat16",
    "num_hidden_layers": 60,
    "vocab_size": 200064,
    "max_position_embeddings": 1 << 20,
    "hidden_size": 6144,
    "rms_norm_eps": 1e-6,
    "use_gemma_norm": True,
    "tie_word_embeddings": False,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "attention_output_gate": False,
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
    "rope_theta": 5_000_000,
    "rotary_dim": 64,
    "partial_rotary_factor": 0.5,
    "sparse_attention_config": _INDEXER,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "n_shared_experts": 1,
    "intermediate_size": 3072,
    "shared_intermediate_size": 3072,
    "dense_intermediate_size": 12288,
    "hidden_act": "swigluoai",
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "routed_scaling_factor": 2.0,
}
_TINY = _FULL | {
    "num_hidden_layers": 5,
    "vocab_size": 4096,
    "max_position_embeddings": 8192,
    "hidden_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sparse_attention_config": _INDEXER | {"sparse_num_index_heads": 1, "sparse_topk_blocks": 2},
    "num_local_experts": 32,
    "intermediate_size": 128,
    "shared_intermediate_size": 128,
    "dense_intermediate_size": 256,
}
_BLOCKS = {"type": "float", "strategy": "group", "group_size": 32, "symmetric": True}
_AROUND_TEXT: dict[str, Any] = {
    "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
    "model_type": "minimax_m3_vl",
    "torch_dtype": "bfloat16",
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "config_groups": {
            "group_0": {
                "targets": [r"re:.*\.experts\.\d+\..*"],
                "format": "mxfp4-pack-quantized",
                "weights": _BLOCKS | {"num_bits": 4},
            },
            "group_1": {
                "targets": [r"re:.*\.(self_attn|mlp|shared_experts)\.\w+_proj$"],
                "format": "mxfp8-quantized",
                "weights": _BLOCKS | {"num_bits": 8, "scale_dtype": "torch.uint8"},
            },
        },
        "ignore": ["re:.*lm_head$", "re:.*embed_tokens$", r"re:.*\.gate$"],
    },
}


class Synthetic(SyntheticFamily):
    name = "MiniMax-M3"
    tiny_width = "m3-tiny"
    widths = {"m3": _AROUND_TEXT | {"text_config": _FULL}, "m3-tiny": _AROUND_TEXT | {"text_config": _TINY}}  # noqa: RUF012
    controls = {0: "]~!b[", 1: "[e~["}  # noqa: RUF012

    def sizes(self, config: dict[str, Any]) -> Sizes:
        text = config["text_config"]
        return Sizes(
            layers=text["num_hidden_layers"],
            scored_layers=sum(text.get("moe_layer_freq", ())),
            experts=text["num_local_experts"],
            top_k=text["num_experts_per_tok"],
            hidden=text["hidden_size"],
            inter=text["intermediate_size"],
            vocabulary=text["vocab_size"],
            positions=text["max_position_embeddings"],
        )

    def config(self, choices: Choices) -> dict[str, Any]:
        """Only the official pattern has the dense layers."""
        dense = _DENSE_LAYERS if choices.pattern == "official" else 0
        if choices.layers <= dense:
            raise ConfigError(f"The first {dense} layers have no experts. Ask for more, or for --pattern repeating.")
        flags = [0] * dense + [1] * (choices.layers - dense)
        text = self.widths[choices.width]["text_config"]
        indexer = text["sparse_attention_config"] | {
            "sparse_attention_freq": flags,
            "sparse_disable_index_value": flags,
        }
        own = {"num_hidden_layers": choices.layers, "num_local_experts": choices.experts, "moe_layer_freq": flags}
        return _AROUND_TEXT | {"text_config": text | own | {"sparse_attention_config": indexer}}

    def parts(self, config: dict[str, Any], draft: str | None) -> dict[str, Part]:
        # These load torch, which a benchmark that only lists the widths can do without.
        from ktlite.models.minimax_m3.config import Config
        from ktlite.models.minimax_m3.tensors import Shapes

        return parts_of(Shapes(msgspec.convert(config, Config)).tensors(), {"norm.weight": Role.ZEROS}, _storage_of)


def _storage_of(name: str) -> str | Layout:
    if ".experts." in name:
        return MXFP4
    if name.endswith("_proj.weight"):
        return MXFP8
    return "F32" if name.endswith((".gate.weight", "_bias")) else "BF16"
