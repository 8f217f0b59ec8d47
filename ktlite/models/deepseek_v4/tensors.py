"""Every tensor of a DeepSeek-V4 checkpoint in the official layout."""

from collections.abc import Container

from ktlite.models.deepseek.tensors import (
    Tensors,
    dspark_tensors,
    floats,
    fp8,
    indexer_tensors,
    layer_tensors,
    under,
    vocabulary_tensors,
)
from ktlite.models.deepseek_v4.config import SPARSE_RATIO, Config, DraftKind, compressor_channels

MARKOV_TABLES = ("markov_w1", "markov_w2")


def expected_tensors(config: Config, unscaled: Container[str] = ()) -> Tensors:
    """`unscaled` names the tensors without a `.scale`."""
    tensors = vocabulary_tensors(config) | _collapse(config.hidden_size)
    for layer in range(config.num_hidden_layers):
        tensors |= layer_tensors(config, layer, unscaled, _compression(config, config.compress_ratios[layer]))
    return tensors


def draft_tensors(config: Config, kind: DraftKind, unscaled: Container[str] = ()) -> Tensors:
    hidden = config.hidden_size
    layers = config.draft_layers
    if kind == "mtp":
        first = fp8(config, "e_proj", hidden, hidden) | fp8(config, "h_proj", hidden, hidden)
        first |= floats({"enorm.weight": (hidden,), "hnorm.weight": (hidden,)})
        last = Tensors()
    else:
        first, last = dspark_tensors(config, MARKOV_TABLES)
    tensors = under(config.name_of(layers[0]), first) | under(config.name_of(layers[-1]), _collapse(hidden) | last)
    for layer in layers:
        tensors |= layer_tensors(config, layer, unscaled, {})
    return tensors


def _collapse(hidden: int) -> Tensors:
    return floats(
        {"norm.weight": (hidden,), "hc_head_fn": (4, 4 * hidden), "hc_head_base": (4,), "hc_head_scale": (1,)}
    )


def _compression(config: Config, ratio: int) -> Tensors:
    hidden = config.hidden_size
    tensors = under("compressor", _compressor(hidden, ratio, config.head_dim)) if ratio else {}
    if ratio == SPARSE_RATIO:
        tensors |= under("indexer.compressor", _compressor(hidden, ratio, config.index_head_dim))
        tensors |= indexer_tensors(config)
    return tensors


def _compressor(hidden: int, ratio: int, width: int) -> Tensors:
    channels = compressor_channels(ratio, width)
    projection = (channels, hidden)
    return floats(
        {"wkv.weight": projection, "wgate.weight": projection, "ape": (ratio, channels), "norm.weight": (width,)}
    )
