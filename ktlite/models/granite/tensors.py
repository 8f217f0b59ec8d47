"""The tensors of a Granite MoE checkpoint."""

from cpu_experts.layout import matrix_shapes
from ktlite.checkpoint.checkpoint import Expected
from ktlite.models.granite.config import Config


def expert_stacks(layer: int) -> list[str]:
    """The release has two stacks in a layer: the gate above the up of each expert, and the down."""
    return [f"model.layers.{layer}.block_sparse_moe.{part}_linear.weight" for part in ("input", "output")]


def expert_matrices(layer: int, expert: int) -> list[str]:
    """The gate, up and down of a checkpoint that keeps them apart, so that each can have its own type."""
    return [f"model.layers.{layer}.block_sparse_moe.experts.{expert}.{part}.weight" for part in ("gate", "up", "down")]


def dense_tensors(config: Config) -> dict[str, Expected]:
    """Beside the embedding and the head."""
    hidden = config.hidden_size
    keys = config.num_key_value_heads * config.head_dim
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "block_sparse_moe.router.layer": (config.num_local_experts, hidden),
    }
    shapes: dict[str, tuple[int, ...]] = {"model.norm": (hidden,)}
    for index in range(config.num_hidden_layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": Expected(shape) for name, shape in shapes.items()}


def expert_tensors(config: Config, stacked: bool) -> dict[str, Expected]:
    hidden = config.hidden_size
    inter = config.intermediate_size
    count = config.num_local_experts
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in range(config.num_hidden_layers):
        if stacked:
            shapes.update(zip(expert_stacks(layer), [(count, 2 * inter, hidden), (count, hidden, inter)], strict=True))
        else:
            for expert in range(count):
                shapes.update(zip(expert_matrices(layer, expert), matrix_shapes(hidden, inter), strict=True))
    return {name: Expected(shape) for name, shape in shapes.items()}
