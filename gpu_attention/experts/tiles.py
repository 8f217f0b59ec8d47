"""How the work on experts is cut into programs."""

import logging
from functools import cache
from typing import NamedTuple

from gpu_attention.card import HOPPER, capability
from gpu_attention.formats.format import GpuFormat

logger = logging.getLogger(__name__)

BLOCK_PAIRS = 128
BLOCKS_AT_ONCE = 128  # bounds the scratch memory of `grouped_experts`


class PairTile(NamedTuple):
    pairs: int
    rows: int
    step: int
    warps: int
    stages: int


class TokenTile(NamedTuple):
    rows: int
    warps: int


MIX_TILE = PairTile(8, 64, 256, 4, 3)
# A block goes to the first tile that holds its pairs.
GROUPED_TILES = MIX_TILE, PairTile(32, 64, 256, 4, 3), PairTile(BLOCK_PAIRS, 128, 128, 4, 3)


def gate_up_tile(gate: GpuFormat, hidden: int) -> TokenTile:
    """For one token. The more registers a row takes, the fewer rows a thread has."""
    warps = 2 if hidden > 1024 else 1
    if gate.make_grid:
        return TokenTile(8, warps)
    if gate.bits > 5:
        return TokenTile(4, warps)
    if gate.has_row_scales:  # NVFP4, whose smallest experts would otherwise leave most of a card idle
        return TokenTile(8 if hidden > 2048 else 4, 1)
    return TokenTile(16, 1)


def down_tile(down: GpuFormat, hidden: int) -> TokenTile:
    if down.has_row_scales:  # each row takes one more load
        return TokenTile(4, 2 if hidden > 2048 else 4)
    return TokenTile(16, 4) if down.bits < 3.25 else TokenTile(8, 2)


@cache
def fit_tile(tile: PairTile, formats: tuple[GpuFormat, ...], lengths: tuple[int, ...]) -> PairTile:
    """The tile to use in its place for rows of these formats and lengths."""
    if tile.rows <= 32:
        return tile
    is_largest = tile.pairs == BLOCK_PAIRS
    # Rows of scales that start between words cannot be fetched ahead, and then `operand` needs shared memory.
    row_bytes = (size for each in formats if each.operand for length in lengths for size in each.row_bytes(length))
    if any(size % 4 for size in row_bytes):
        if is_largest:
            logger.warning("Expert widths %s are not all multiples of 128, so the GPU uses smaller tiles", lengths)
        tile = PairTile(tile.pairs, rows=64, step=128, warps=4, stages=3)
    elif is_largest:
        if all(map(_spills_with_four_warps, formats)):
            tile = tile._replace(warps=8)
        # There unpacked weights stay in registers, and shared memory is over twice as large.
        if capability() == HOPPER and not any(each.groups_share_bytes for each in formats):
            return tile
    for each in formats:
        rows, stages = each.fit(tile.rows, tile.pairs, tile.step, tile.stages)
        tile = tile._replace(rows=rows, stages=stages)
    return tile


def _spills_with_four_warps(weight_format: GpuFormat) -> bool:
    """In the largest tile."""
    return weight_format.bits > 4.25 if weight_format.operand else capability() != HOPPER
