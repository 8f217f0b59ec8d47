"""The tensors that V4 and V4.1 both have, under their official names."""

from collections.abc import Container

from cpu_experts.formats import MXFP4
from cpu_experts.layout import matrix_shapes
from ktlite.checkpoint.checkpoint import Expected
from ktlite.models.deepseek.config import CommonConfig

DRAFT_PREFIX = "mtp."
EXPERT_MATRICES = ("w1", "w3", "w2")  # gate, up, down
GATES = 24  # of a hyper-connection

Tensors = dict[str, Expected]


def vocabulary_tensors(config: CommonConfig) -> Tensors:
    table = (config.vocab_size, config.hidden_size)
    return floats({"embed.weight": table, "head.weight": table})


def layer_tensors(config: CommonConfig, layer: int, unscaled: Container[str], compression: Tensors) -> Tensors:
    """With the family's compressors and indexer, which are named within the layer's attention.

    `unscaled` names the tensors without a `.scale`. A layer's first expert decides the formats of the others.
    """
    hidden = config.hidden_size
    tensors = under("attn", _attention(config) | compression) | under("ffn", _experts(config, layer, unscaled))
    for part in ("attn", "ffn"):
        shapes = {"fn": (GATES, 4 * hidden), "base": (GATES,), "scale": (3,)}
        tensors |= floats({f"hc_{part}_{name}": shape for name, shape in shapes.items()})
        tensors |= floats({f"{part}_norm.weight": (hidden,)})
    return under(config.name_of(layer), tensors)


def indexer_tensors(config: CommonConfig) -> Tensors:
    """Those that make its queries and weigh its heads."""
    queries = fp8(config, "indexer.wq_b", config.index_n_heads * config.index_head_dim, config.q_lora_rank)
    return queries | floats({"indexer.weights_proj.weight": (config.index_n_heads, config.hidden_size)})


def dspark_tensors(config: CommonConfig, markov_tables: tuple[str, str]) -> tuple[Tensors, Tensors]:
    """What its first block and its last have beside their layers'."""
    hidden = config.hidden_size
    rank = config.dspark_markov_rank
    first = fp8(config, "main_proj", hidden, len(config.dspark_target_layer_ids) * hidden)
    first |= floats({"main_norm.weight": (hidden,)})
    last = floats({f"markov_head.{table}.weight": (config.vocab_size, rank) for table in markov_tables})
    return first, last | floats({"confidence_head.proj.weight": (1, hidden + rank)})


def fp8(config: CommonConfig, name: str, rows: int, columns: int) -> Tensors:
    return {
        f"{name}.weight": Expected((rows, columns), ("F8_E4M3",)),
        f"{name}.scale": Expected((rows // config.fp8_block, columns // config.fp8_block), ("F8_E8M0",)),
    }


def floats(shapes: dict[str, tuple[int, ...]]) -> Tensors:
    return {name: Expected(shape) for name, shape in shapes.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": expected for name, expected in tensors.items()}


def _attention(config: CommonConfig) -> Tensors:
    hidden = config.hidden_size
    rank = config.q_lora_rank
    width = config.head_dim
    heads = config.num_attention_heads
    groups = config.o_groups
    return (
        floats({"q_norm.weight": (rank,), "kv_norm.weight": (width,), "attn_sink": (heads,)})
        | fp8(config, "wq_a", rank, hidden)
        | fp8(config, "wq_b", heads * width, rank)
        | fp8(config, "wkv", width, hidden)
        | fp8(config, "wo_a", groups * config.o_lora_rank, heads * width // groups)
        | fp8(config, "wo_b", hidden, groups * config.o_lora_rank)
    )


def _experts(config: CommonConfig, layer: int, unscaled: Container[str]) -> Tensors:
    hidden = config.hidden_size
    count = config.experts_in(layer)
    tensors = floats({"gate.weight": (count, hidden)})
    if config.routes_by_table(layer):
        tensors["gate.tid2eid"] = Expected((config.vocab_size, config.num_experts_per_tok), ("I64", "I32"))
    else:
        tensors["gate.bias"] = Expected((count,))
    for name, shape in zip(EXPERT_MATRICES, matrix_shapes(hidden, config.moe_intermediate_size), strict=True):
        tensors |= fp8(config, f"shared_experts.{name}", *shape)
        if f"{config.name_of(layer)}.ffn.experts.0.{name}.weight" in unscaled:
            parts = {"weight": Expected(shape)}
        else:
            codes, scales = MXFP4.plane_shapes(*shape)
            parts = {"weight": Expected(codes, ("I8", "U8")), "scale": Expected(scales, ("F8_E8M0",))}
        for expert in range(count):
            tensors |= under(f"experts.{expert}.{name}", parts)
    return tensors
