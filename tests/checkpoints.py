"""Random checkpoints in the publishers' layouts, and transformers' logits for them."""

import json

import torch
from safetensors.torch import save_file

# No two sizes that a loader could confuse are equal, and several are not powers of two.
V4 = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "vocab_size": 300,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "hidden_size": 384,
    "num_attention_heads": 6,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 256,
    "o_lora_rank": 128,
    "o_groups": 3,
    "sliding_window": 128,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 24,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "swiglu_limit": 10.0,
    "hidden_act": "silu",
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 8,
        "original_max_position_embeddings": 1024,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "num_nextn_predict_layers": 0,
    "tie_word_embeddings": False,
    "expert_dtype": "fp4",
    "torch_dtype": "bfloat16",
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
}

GRANITE = {
    "architectures": ["GraniteMoeForCausalLM"],
    "model_type": "granitemoe",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "vocab_size": 301,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 2,
    "hidden_size": 192,
    "intermediate_size": 96,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_local_experts": 10,
    "num_experts_per_tok": 3,
    "attention_multiplier": 0.25,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
    "rms_norm_eps": 1e-6,
    "rope_theta": 50000.0,
    "tie_word_embeddings": True,
}


class Draws:
    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape, scale=1.0):
        return torch.randn(shape, generator=self.generator) * scale

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator)

    def dense(self, *shape, gain=1.0):
        return self.normal(*shape, scale=gain / shape[-1] ** 0.5).bfloat16()

    def norm(self, width):
        return (1 + self.normal(width, scale=0.2)).bfloat16()

    def exponents(self, columns, spread, *shape):
        """E8M0 bytes under which a row of values with this spread keeps its input's size."""
        middle = 127 - round(torch.tensor(spread * columns**0.5).log2().item())
        return self.integers(middle - 1, middle + 2, *shape).to(torch.uint8)

    def fp8(self, name, rows, columns):
        scales = self.exponents(columns, 64, rows // 128, columns // 128)
        values = self.normal(rows, columns, scale=64).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {f"{name}.weight": values, f"{name}.scale": scales.view(torch.float8_e8m0fnu)}

    def fp4(self, name, rows, columns):
        scales = self.exponents(columns, 3, rows, columns // 32)
        codes = self.integers(-128, 128, rows, columns // 2).to(torch.int8)
        return {f"{name}.weight": codes, f"{name}.scale": scales.view(torch.float8_e8m0fnu)}

    def exact_in_q8_0(self, *shape):
        """Whole numbers times a power of two, with 127 in each block."""
        blocks = (*shape[:-1], shape[-1] // 32)
        scales = torch.exp2(self.exponents(shape[-1], 64, *blocks) - 127.0)
        codes = self.integers(-127, 128, *blocks, 32).scatter(-1, self.integers(0, 32, *blocks, 1), 127)
        signs = 2 * self.integers(0, 2, *blocks, 1) - 1
        return (codes * signs * scales[..., None]).flatten(-2).bfloat16()

    def hyper_connection(self, name, gates, scales, hidden):
        return {
            f"{name}_fn": self.dense(gates, 4 * hidden).float(),
            f"{name}_base": self.normal(gates),
            f"{name}_scale": 1 + self.normal(scales, scale=0.2),
        }


def v4_layer(draw, config, ratio, hashed):
    hidden, rank, width = config["hidden_size"], config["q_lora_rank"], config["head_dim"]
    heads, groups, inter = config["num_attention_heads"], config["o_groups"], config["moe_intermediate_size"]
    experts, out_rank = config["n_routed_experts"], config["o_groups"] * config["o_lora_rank"]
    tensors = {"attn.attn_sink": draw.normal(heads), "ffn.gate.weight": draw.dense(experts, hidden, gain=2)}
    for name, size in {"attn_norm": hidden, "ffn_norm": hidden, "attn.q_norm": rank, "attn.kv_norm": width}.items():
        tensors[f"{name}.weight"] = draw.norm(size)
    tensors |= draw.hyper_connection("hc_attn", 24, 3, hidden) | draw.hyper_connection("hc_ffn", 24, 3, hidden)
    tensors |= draw.fp8("attn.wq_a", rank, hidden) | draw.fp8("attn.wq_b", heads * width, rank)
    tensors |= draw.fp8("attn.wkv", width, hidden) | draw.fp8("attn.wo_b", hidden, out_rank)
    tensors |= draw.fp8("attn.wo_a", out_rank, heads * width // groups)

    compressors = {"attn.compressor": width} if ratio else {}
    if ratio == 4:
        compressors["attn.indexer.compressor"] = config["index_head_dim"]
        tensors |= draw.fp8("attn.indexer.wq_b", config["index_n_heads"] * config["index_head_dim"], rank)
        tensors["attn.indexer.weights_proj.weight"] = draw.dense(config["index_n_heads"], hidden)
    for name, size in compressors.items():
        channels = size * (2 if ratio == 4 else 1)
        tensors |= {f"{name}.{part}.weight": draw.dense(channels, hidden) for part in ("wkv", "wgate")}
        tensors |= {f"{name}.ape": draw.normal(ratio, channels), f"{name}.norm.weight": draw.norm(size)}

    if hashed:
        order = draw.normal(config["vocab_size"], experts).argsort(1)
        tensors["ffn.gate.tid2eid"] = order[:, : config["num_experts_per_tok"]].contiguous()
    else:
        tensors["ffn.gate.bias"] = draw.normal(experts, scale=0.1)
    for name, shape in {"w1": (inter, hidden), "w3": (inter, hidden), "w2": (hidden, inter)}.items():
        tensors |= draw.fp8(f"ffn.shared_experts.{name}", *shape)
        for expert in range(experts):
            tensors |= draw.fp4(f"ffn.experts.{expert}.{name}", *shape)
    return tensors


def draft_parts(draw, config, is_first, is_last):
    hidden, targets, tensors = config["hidden_size"], config.get("dspark_target_layer_ids"), {}
    if is_first and targets:
        tensors |= draw.fp8("main_proj", hidden, len(targets) * hidden) | {"main_norm.weight": draw.norm(hidden)}
    elif is_first:
        for part in "eh":
            tensors |= draw.fp8(f"{part}_proj", hidden, hidden) | {f"{part}norm.weight": draw.norm(hidden)}
    if is_last:
        tensors |= draw.hyper_connection("hc_head", 4, 1, hidden) | {"norm.weight": draw.norm(hidden)}
    if is_last and targets:
        rank = config["dspark_markov_rank"]
        tensors |= {f"markov_head.markov_w{n}.weight": draw.dense(config["vocab_size"], rank) for n in (1, 2)}
        tensors["confidence_head.proj.weight"] = draw.dense(1, hidden + rank)
    return tensors


def write_v4(folder, seed=0, unquantised=(), **changes):
    """Each ratio beyond the layers' makes a draft block: DSpark's if its keys are set, and otherwise MTP's.

    `unquantised` names routed experts' matrices to store as BF16, such as ("layers.1", "w2").
    """
    config, draw = V4 | changes, Draws(seed)
    vocabulary, hidden = config["vocab_size"], config["hidden_size"]
    shards = [
        {
            "embed.weight": draw.normal(vocabulary, hidden).bfloat16(),
            "head.weight": draw.dense(vocabulary, hidden, gain=2),
        }
        | {"norm.weight": draw.norm(hidden)}
        | draw.hyper_connection("hc_head", 4, 1, hidden)
    ]
    for layer in range(config["num_hidden_layers"]):
        tensors = v4_layer(draw, config, config["compress_ratios"][layer], layer < config["num_hash_layers"])
        shards.append({f"layers.{layer}.{name}": tensor for name, tensor in tensors.items()})
    blocks = len(config["compress_ratios"]) - config["num_hidden_layers"]
    for block in range(blocks):
        tensors = v4_layer(draw, config, 0, hashed=False) | draft_parts(draw, config, block == 0, block == blocks - 1)
        shards.append({f"mtp.{block}.{name}": tensor for name, tensor in tensors.items()})
    for layer, matrix in unquantised:
        (shard,) = (each for each in shards if f"{layer}.attn_norm.weight" in each)
        for expert in range(config["n_routed_experts"]):
            name = f"{layer}.ffn.experts.{expert}.{matrix}"
            rows, blocks = shard.pop(f"{name}.scale").shape
            shard[f"{name}.weight"] = draw.dense(rows, 32 * blocks)
    return write_checkpoint(folder, config, shards)


def write_granite(folder, seed=0, **changes):
    config, draw = GRANITE | changes, Draws(seed)
    hidden, inter, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    tensors = {"model.embed_tokens": draw.dense(config["vocab_size"], hidden, gain=2), "model.norm": draw.norm(hidden)}
    if not config["tie_word_embeddings"]:
        tensors["lm_head"] = draw.dense(config["vocab_size"], hidden, gain=2)
    for layer in range(config["num_hidden_layers"]):
        parts = {f"self_attn.{name}_proj": draw.dense(keys if name in "kv" else hidden, hidden) for name in "qkvo"}
        parts |= {
            "input_layernorm": draw.norm(hidden),
            "post_attention_layernorm": draw.norm(hidden),
            "block_sparse_moe.router.layer": draw.dense(experts, hidden),
            "block_sparse_moe.input_linear": draw.exact_in_q8_0(experts, 2 * inter, hidden),
            "block_sparse_moe.output_linear": draw.exact_in_q8_0(experts, hidden, inter),
        }
        tensors |= {f"model.layers.{layer}.{name}": tensor for name, tensor in parts.items()}
    return write_checkpoint(folder, config, [{f"{name}.weight": tensor for name, tensor in tensors.items()}])


def write_checkpoint(folder, config, shards):
    """One shard makes a single file without an index. The tokenizer has a word, "w<id>", for each id."""
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    files = dict(zip(names if len(shards) > 1 else ["model.safetensors"], shards, strict=True))
    for name, tensors in files.items():
        save_file(tensors, folder / name, {"format": "pt"})
    words = {"type": "WordLevel", "vocab": {f"w{i}": i for i in range(config["vocab_size"])}, "unk_token": "w2"}
    documents = {
        "config.json": config,
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": words,
        },
    }
    if len(shards) > 1:
        weight_map = {tensor: name for name, tensors in files.items() for tensor in tensors}
        documents["model.safetensors.index.json"] = {"metadata": {}, "weight_map": weight_map}
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    return folder


def random_ids(length, seed=0, vocabulary=300):
    return Draws(seed).integers(2, vocabulary, length).tolist()


def transformers_model(folder):
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config

    options = {}
    if "quantization_config" in json.loads((folder / "config.json").read_text()):
        options["quantization_config"] = FineGrainedFP8Config(dequantize=True)  # where there is a GPU too
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    return model.float().requires_grad_(False)  # some versions expand to BF16


def transformers_logits(folder, ids):
    return transformers_model(folder)(torch.tensor([ids])).logits[0]
