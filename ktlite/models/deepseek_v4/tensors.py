"""Every tensor of a DeepSeek-V4 checkpoint in the official layout."""

from collections.abc import Container

from cpu_experts.formats import MXFP4
from cpu_experts.layout import matrix_shapes
from ktlite.checkpoint.checkpoint import Expected
from ktlite.models.deepseek_v4.config import SPARSE_RATIO, Config, DraftKind, compressor_channels

DRAFT_PREFIX = "mtp."
EXPERT_MATRICES = ("w1", "w3", "w2")  # gate, up, down

Tensors = dict[str, Expected]


def expected_tensors(config: Config, unscaled: Container[str] = ()) -> Tensors:
    """`unscaled` names the tensors without a `.scale`. A layer's first expert decides the formats of the others."""
    table = (config.vocab_size, config.hidden_size)
    tensors = _floats({"embed.weight": table, "head.weight": table}) | _collapse(config.hidden_size)
    for layer in range(config.num_hidden_layers):
        tensors |= _under(config.name_of(layer), _layer(config, layer, unscaled))
    return tensors


def draft_tensors(config: Config, kind: DraftKind, unscaled: Container[str] = ()) -> Tensors:
    hidden = config.hidden_size
    rank = config.dspark_markov_rank
    layers = config.draft_layers
    last = _collapse(hidden)
    if kind == "mtp":
        first = _fp8("e_proj", hidden, hidden) | _fp8("h_proj", hidden, hidden)
        first |= _floats({"enorm.weight": (hidden,), "hnorm.weight": (hidden,)})
    else:
        first = _fp8("main_proj", hidden, len(config.dspark_target_layer_ids) * hidden)
        first |= _floats({"main_norm.weight": (hidden,)})
        last |= _floats({f"markov_head.markov_w{number}.weight": (config.vocab_size, rank) for number in (1, 2)})
        last |= _floats({"confidence_head.proj.weight": (1, hidden + rank)})
    tensors = _under(config.name_of(layers[0]), first) | _under(config.name_of(layers[-1]), last)
    for layer in layers:
        tensors |= _under(config.name_of(layer), _layer(config, layer, unscaled))
    return tensors


def _collapse(hidden: int) -> Tensors:
    return _floats(
        {"norm.weight": (hidden,), "hc_head_fn": (4, 4 * hidden), "hc_head_base": (4,), "hc_head_scale": (1,)}
    )


def _layer(config: Config, layer: int, unscaled: Container[str]) -> Tensors:
    hidden = config.hidden_size
    tensors = _under("attn", _attention(config, config.compress_ratios[layer]))
    tensors |= _under("ffn", _experts(config, layer, unscaled))
    for part in ("attn", "ffn"):
        shapes = {"fn": (24, 4 * hidden), "base": (24,), "scale": (3,)}
        tensors |= _floats({f"hc_{part}_{name}": shape for name, shape in shapes.items()})
        tensors |= _floats({f"{part}_norm.weight": (hidden,)})
    return tensors


def _attention(config: Config, ratio: int) -> Tensors:
    hidden = config.hidden_size
    rank = config.q_lora_rank
    width = config.head_dim
    heads = config.num_attention_heads
    groups = config.o_groups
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


def _experts(config: Config, layer: int, unscaled: Container[str]) -> Tensors:
    hidden = config.hidden_size
    inter = config.moe_intermediate_size
    count = config.n_routed_experts
    tensors = _floats({"gate.weight": (count, hidden)})
    if layer < min(config.num_hash_layers, config.num_hidden_layers):
        tensors["gate.tid2eid"] = Expected((config.vocab_size, config.num_experts_per_tok), ("I64", "I32"))
    else:
        tensors["gate.bias"] = Expected((count,))
    for name, shape in zip(EXPERT_MATRICES, matrix_shapes(hidden, inter), strict=True):
        tensors |= _fp8(f"shared_experts.{name}", *shape)
        if f"{config.name_of(layer)}.ffn.experts.0.{name}.weight" in unscaled:
            parts = {"weight": Expected(shape)}
        else:
            codes, scales = MXFP4.plane_shapes(*shape)
            parts = {"weight": Expected(codes, ("I8", "U8")), "scale": Expected(scales, ("F8_E8M0",))}
        for expert in range(count):
            tensors |= _under(f"experts.{expert}.{name}", parts)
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
