"""Every tensor of an official DeepSeek-V4 checkpoint's main model."""

from ktlite.checkpoint.checkpoint import Expected
from ktlite.models.deepseek_v4.config import SPARSE_RATIO, Config, compressor_channels

DRAFT_PREFIX = "mtp."
EXPERT_MATRICES = ("w1", "w3", "w2")  # gate, up, down

Tensors = dict[str, Expected]


def expected_tensors(config: Config) -> Tensors:
    hidden = config.hidden_size
    tensors = _floats(
        {
            "embed.weight": (config.vocab_size, hidden),
            "head.weight": (config.vocab_size, hidden),
            "norm.weight": (hidden,),
            "hc_head_fn": (4, 4 * hidden),
            "hc_head_base": (4,),
            "hc_head_scale": (1,),
        }
    )
    for layer in range(config.num_hidden_layers):
        tensors |= _under(f"layers.{layer}", _layer(config, layer))
    return tensors


def _layer(config: Config, layer: int) -> Tensors:
    hidden = config.hidden_size
    tensors = _under("attn", _attention(config, config.compress_ratios[layer])) | _under("ffn", _experts(config, layer))
    for part in ("attn", "ffn"):
        shapes = {"fn": (24, 4 * hidden), "base": (24,), "scale": (3,)}
        tensors |= _floats({f"hc_{part}_{name}": shape for name, shape in shapes.items()})
        tensors |= _floats({f"{part}_norm.weight": (hidden,)})
    return tensors


def _attention(config: Config, ratio: int) -> Tensors:
    hidden, rank, width = config.hidden_size, config.q_lora_rank, config.head_dim
    heads, groups = config.num_attention_heads, config.o_groups
    tensors = (
        _floats({"q_norm.weight": (rank,), "kv_norm.weight": (width,), "attn_sink": (heads,)})
        | _fp8("wq_a", rank, hidden)
        | _fp8("wq_b", heads * width, rank)
        | _fp8("wkv", width, hidden)
        | _fp8("wo_a", groups * config.o_lora_rank, heads * width // groups)
        | _fp8("wo_b", hidden, groups * config.o_lora_rank)
    )
    if ratio:
        tensors |= _under("compressor", _compressor(hidden, ratio, width))
    if ratio == SPARSE_RATIO:
        tensors |= _under("indexer.compressor", _compressor(hidden, ratio, config.index_head_dim))
        tensors |= _fp8("indexer.wq_b", config.index_n_heads * config.index_head_dim, rank)
        tensors |= _floats({"indexer.weights_proj.weight": (config.index_n_heads, hidden)})
    return tensors


def _compressor(hidden: int, ratio: int, width: int) -> Tensors:
    channels = compressor_channels(ratio, width)
    projection = (channels, hidden)
    return _floats(
        {"wkv.weight": projection, "wgate.weight": projection, "ape": (ratio, channels), "norm.weight": (width,)}
    )


def _experts(config: Config, layer: int) -> Tensors:
    hidden, inter, count = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
    tensors = _floats({"gate.weight": (count, hidden)})
    if layer < config.num_hash_layers:
        tensors["gate.tid2eid"] = Expected((config.vocab_size, config.num_experts_per_tok), ("I64", "I32"))
    else:
        tensors["gate.bias"] = Expected((count,))
    for name, (rows, columns) in zip(EXPERT_MATRICES, [(inter, hidden)] * 2 + [(hidden, inter)], strict=True):
        tensors |= _fp8(f"shared_experts.{name}", rows, columns)
        codes, scales = Expected((rows, columns // 2), ("I8", "U8")), Expected((rows, columns // 32), ("F8_E8M0",))
        for expert in range(count):
            tensors |= {f"experts.{expert}.{name}.weight": codes, f"experts.{expert}.{name}.scale": scales}
    return tensors


def _fp8(name: str, rows: int, columns: int) -> Tensors:
    return {
        f"{name}.weight": Expected((rows, columns), ("F8_E4M3",)),
        f"{name}.scale": Expected((rows // 128, columns // 128), ("F8_E8M0",)),
    }


def _floats(shapes: dict[str, tuple[int, ...]]) -> Tensors:
    return {name: Expected(shape) for name, shape in shapes.items()}


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": expected for name, expected in tensors.items()}
