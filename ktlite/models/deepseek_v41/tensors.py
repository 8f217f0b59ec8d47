"""The tensors of a DeepSeek-V4.1 checkpoint in the official layout, apart from Engram's."""

from collections.abc import Container

from ktlite.models.deepseek.tensors import (
    Tensors,
    dspark_tensors,
    floats,
    indexer_tensors,
    layer_tensors,
    under,
    vocabulary_tensors,
)
from ktlite.models.deepseek_v41.config import TextConfig

MARKOV_TABLES = ("embed", "head")


def expected_tensors(config: TextConfig, unscaled: Container[str] = ()) -> Tensors:
    """`unscaled` names the tensors without a `.scale`."""
    tensors = vocabulary_tensors(config) | floats({"norm.weight": (config.hidden_size,)})
    for layer in range(config.num_hidden_layers):
        tensors |= layer_tensors(config, layer, unscaled, _compression(config, layer))
    return tensors


def draft_tensors(config: TextConfig, unscaled: Container[str] = ()) -> Tensors:
    layers = config.draft_layers
    first, last = dspark_tensors(config, MARKOV_TABLES)
    last |= floats({"norm.weight": (config.hidden_size,)})
    tensors = under(config.name_of(layers[0]), first) | under(config.name_of(layers[-1]), last)
    for layer in layers:
        tensors |= layer_tensors(config, layer, unscaled, {})
    return tensors


def _compression(config: TextConfig, layer: int) -> Tensors:
    width = config.head_dim
    tensors = indexer_tensors(config) if layer in config.index_source_layer_ids else {}
    if layer in config.kv_source_layer_ids:
        tensors |= floats(
            {f"compressor.{name}.weight": (width, config.hidden_size) for name in compressor_matrices(config, layer)}
            | {
                "compressor.norm.weight": (width,),
                "indexer.wk.weight": (config.index_head_dim, width),
                "indexer.k_norm.weight": (config.index_head_dim,),
            }
        )
    return tensors


def compressor_matrices(config: TextConfig, owner: int) -> tuple[str, ...]:
    """Only pairs of tokens are pooled, and need scores."""
    return ("wkv", "wgate") if config.compress_ratios[owner] == 2 else ("wkv",)
