"""The tensors of the Engram layers."""

from ktlite.checkpoint.checkpoint import Expected
from ktlite.models.deepseek.tensors import fp8
from ktlite.models.deepseek_v41.config import FP8_BLOCK, TextConfig


def rows_per_token(config: TextConfig) -> int:
    """In each table."""
    return (config.engram_max_ngram_size - 1) * config.engram_n_heads


def table_names(layer: int) -> tuple[str, str]:
    return f"layers.{layer}.engram.embed.weight", f"layers.{layer}.engram.embed.scale"


def engram_tensors(config: TextConfig) -> dict[str, Expected]:
    width = config.engram_head_dim
    inputs = rows_per_token(config) * width
    outputs = (config.hc_mult + 1) * config.hidden_size
    tensors: dict[str, Expected] = {}
    for layer, rows in zip(config.engram_layer_ids, config.engram_num_embeddings, strict=False):
        codes, scales = table_names(layer)
        name = f"layers.{layer}.engram"
        tensors |= {
            codes: Expected((rows, width), ("F8_E4M3",)),
            scales: Expected((rows, width // FP8_BLOCK), ("F8_E8M0",)),
            **fp8(config, f"{name}.wkv", outputs, inputs),
            f"{name}.q_weight": Expected((config.hc_mult, config.hidden_size)),
            f"{name}.k_weight": Expected((config.hc_mult, config.hidden_size)),
        }
    return tensors
