"""The random checkpoints of `tests.checkpoints` as GGUF files, written by the gguf package as llama.cpp does it."""

import json
import re
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel


@dataclass
class GgufModel:
    architecture: str
    keys: dict
    tensors: dict = field(default_factory=dict)  # name: (array, its type if the array holds blocks)

    def add(self, name, values, kind="F32"):
        """Returns the values that the file then has."""
        blocks = gguf.quantize(values.float().numpy(), Type[kind])
        self.tensors[name] = (blocks, Type[kind])
        return torch.from_numpy(gguf.dequantize(blocks, Type[kind]).copy())

    def changed(self, keys=(), tensors=()):
        """None removes one."""
        keys = {key: value for key, value in (self.keys | dict(keys)).items() if value is not None}
        tensors = {name: each for name, each in (self.tensors | dict(tensors)).items() if each is not None}
        return GgufModel(keys.pop("general.architecture", self.architecture), keys, tensors)

    def write(self, file, per_split=0):
        """Returns the first file. With splits, that has no tensors."""
        file.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(file, self.architecture, split_max_tensors=per_split, small_first_shard=per_split > 0)
        for key, value in self.keys.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (array, kind) in self.tensors.items():
            writer.add_tensor(name, array, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(file)[0]


def byte_tokenizer(size):
    """A token for each byte after two control tokens, and padding. It has no merges and no chat tokens."""
    tokens = ["<s>", "</s>", *sorted(ByteLevel.alphabet())]
    padding = [f"[PAD{token}]" for token in range(len(tokens), size)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "refact",
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": [3, 3] + [1] * 256 + [5] * len(padding),
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
    }


_GRANITE_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "vocab_size": "vocab_size",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def granite_as_gguf(folder, type_of=lambda name: "F32"):
    """The folder's weights become those that the GGUF model has, so that transformers computes the same."""
    config = json.loads((folder / "config.json").read_text())
    keys = {f"granitemoe.{key}": config[name] for key, name in _GRANITE_KEYS.items()}
    model = GgufModel("granitemoe", keys | byte_tokenizer(config["vocab_size"]))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_MOE, config["num_hidden_layers"])
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    weights = load_file(folder / "model.safetensors")

    def add(name, values):
        return model.add(name, values, type_of(name) if values.ndim > 1 else "F32")

    for name, values in weights.items():
        if "input_linear" in name:
            halves = zip(("gate", "up"), values.chunk(2, 1), strict=True)
            layer = name.split(".")[2]
            weights[name] = torch.cat([add(f"blk.{layer}.ffn_{part}_exps.weight", half) for part, half in halves], 1)
        elif re.search("[qk]_proj", name):
            order = torch.arange(len(values)).reshape(-1, 2, head_dim // 2).mT.flatten()
            weights[name] = add(names.get_name(name, [".weight"]), values[order])[order.argsort()]
        else:
            weights[name] = add(names.get_name(name, [".weight"]), values)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return model


_V4_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.key_length": "head_dim",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.sliding_window": "sliding_window",
    "attention.output_lora_rank": "o_lora_rank",
    "attention.output_group_count": "o_groups",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.compress_ratios": "compress_ratios",
    "attention.compress_rope_freq_base": "compress_rope_theta",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "rope.dimension_count": "qk_rope_head_dim",
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "expert_count": "n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
    "hash_layer_count": "num_hash_layers",
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.epsilon": "hc_eps",
}
# Applied in turn to an official name without its ".weight".
_V4_RENAMES = {
    "^layers": "blk",
    "^embed": "token_embd",
    "^head": "output",
    "^norm": "output_norm",
    "^hc_head": "output_hc",
    r"attn\.indexer\.compressor\.w?": "indexer_compressor_",
    r"attn\.compressor\.w?": "attn_compressor_",
    "attn.indexer.wq_b": "indexer.attn_q_b",
    "attn.indexer.weights_proj": "indexer.proj",
    r"attn\.wo": "attn_output",
    r"attn\.w": "attn_",
    r"attn\.(q|kv)_norm": r"attn_\1_a_norm",
    "attn.attn_sink": "attn_sinks",
    "ffn.gate.tid2eid": "ffn_gate_tid2eid",
    r"ffn\.gate$": "ffn_gate_inp",
    r"ffn\.shared_experts\.(w.)": r"ffn_\1_shexp",
    r"ffn\.experts\.0\.(w.)": r"ffn_\1_exps",
    "w1": "gate",
    "w3": "up",
    "w2": "down",
    "$": ".weight",
    "ffn.gate.bias.weight": "exp_probs_b.bias",
}


def v4_as_gguf(folder):
    """In the mainline dialect, and exact: the experts stay MXFP4, and FP8 becomes BF16. A draft head is `mtp.N.*`."""
    config = json.loads((folder / "config.json").read_text())
    keys = {f"deepseek4.{key}": (config | config["rope_scaling"])[name] for key, name in _V4_KEYS.items()}
    limits = [config["swiglu_limit"]] * config["num_hidden_layers"]
    keys |= {"deepseek4.swiglu_clamp_exp": limits, "deepseek4.swiglu_clamp_shexp": limits}
    model = GgufModel("deepseek4", keys | byte_tokenizer(config["vocab_size"]))
    weights = {name: each for file in sorted(folder.glob("*.safetensors")) for name, each in load_file(file).items()}
    for official, values in weights.items():
        if re.search(r"\.scale$|\.experts\.[1-9]", official):
            continue
        name = stem = official.removesuffix(".weight")
        for pattern, replacement in _V4_RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if ".experts." in stem:
            experts = [stem.replace("experts.0", f"experts.{each}") for each in range(config["n_routed_experts"])]
            blocks = [_mxfp4_blocks(weights[f"{each}.weight"], weights[f"{each}.scale"]) for each in experts]
            model.tensors[name] = (np.stack(blocks), Type.MXFP4)
        elif "tid2eid" in name:
            model.tensors[name] = (values.int().numpy(), None)
        elif f"{stem}.scale" in weights:
            model.add(name, values.float() * weights[f"{stem}.scale"].float().kron(torch.ones(128, 128)), "BF16")
        else:
            model.add(name, values)
    return model


def _mxfp4_blocks(codes, scales):
    pairs = codes.view(torch.uint8).numpy().reshape(len(codes), -1, 16)
    nibbles = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(codes), -1, 32)
    fields = [scales.view(torch.uint8).numpy()[..., None], nibbles[..., :16] | nibbles[..., 16:] << 4]
    return np.concatenate(fields, -1).reshape(len(codes), -1)
