"""The exact short prefill: which of a prompt's tokens the late layers can skip.

The last owner makes its entries from its input. So all that it and the layers after it keep of their own work is their
windows. The last layer must finish one token, which reads the rows of a window's worth of tokens. The layer before must
finish those, and so on, each a window more.
"""

from dataclasses import replace

from gpu_attention.tokens import FEW_TOKENS, Tokens
from ktlite.family.batch import Tile
from ktlite.models.deepseek_v41.config import TextConfig


def replay_tokens(config: TextConfig) -> int:
    """How many tokens' window rows the last owner needs."""
    return _reach(config, _first_late_layer(config) - 1)


def needed_tokens(config: TextConfig, layer: int, tile: Tile) -> tuple[int, int]:
    """For how many of the tile's last tokens a layer must make window rows, and how many of those it must finish."""
    if layer < _first_late_layer(config):
        return len(tile.ids), len(tile.ids)
    return _count_within(tile, _reach(config, layer - 1)), _count_within(tile, _reach(config, layer))


def tapped_tokens(config: TextConfig, tile: Tile) -> int:
    """How many of its last tokens the draft head's windows need. A few tokens may be of several sequences."""
    return min(_count_within(tile, config.sliding_window), max(config.sliding_window, FEW_TOKENS))


def _count_within(tile: Tile, reach: int) -> int:
    """How many of its last tokens are among so many before the next position that is needed."""
    if tile.until_needed is None:
        return len(tile.ids)
    return min(max(reach - tile.until_needed, 0), len(tile.ids))


def last_of(tile: Tile, count: int) -> Tile:
    total = len(tile.ids)
    if count == total:
        return tile
    first = total - count
    origin = tile.origin._replace(start=tile.origin.start + first) if tile.origin else None
    return replace(tile, ids=tile.ids[first:], tokens=run_of(tile.tokens, first, total), origin=origin)


def run_of(tokens: Tokens, first: int, stop: int) -> Tokens:
    """Some consecutive tokens of a single run, as a run of their own."""
    span = slice(first, stop)
    dropped = len(tokens) - stop
    starts = tokens.starts[span] + first
    ends = tokens.ends[span] - dropped
    return Tokens(tokens.positions[span], starts, ends, tokens.lanes[span], tokens.page_table, tokens.longest - dropped)


def _first_late_layer(config: TextConfig) -> int:
    return max(config.kv_source_layer_ids, default=0)


def _reach(config: TextConfig, layer: int) -> int:
    """How many tokens' outputs of this layer the model's last output depends on, through the later layers' windows."""
    return 1 + (config.sliding_window - 1) * (config.num_hidden_layers - 1 - layer)
