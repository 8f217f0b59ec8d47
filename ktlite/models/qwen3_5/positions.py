"""RoPE's three axes: time, row and column. Text has the same position on all three, and a picture's tokens do not.

A picture takes only as many positions as its longer side has tokens. So from there on, the RoPE position lags behind
the token's index.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpu_attention.attention.kv_cache import RopeLags
from ktlite.family.batch import Batch, Origin, Tile
from ktlite.family.state import State
from ktlite.models.qwen3_5.vision import QwenTower

_AXES = 3


class Positions:
    """A lane's lag needs no snapshot. It follows from the spans, and every sequence prefills before it decodes."""

    def __init__(self, tower: QwenTower, pairs: int, state: State) -> None:
        self._tower = tower
        self._axis_of_pair = np.zeros(pairs, np.intp)
        for axis in range(1, _AXES):
            self._axis_of_pair[axis : _AXES * tower.mrope_section[axis] : _AXES] = axis
        self._lane_lags = [0] * len(state.page_table)
        self._lane_table = state.page_table.new_zeros(len(self._lane_lags), pairs)  # the same, for graphs to read

    def with_lags(self, batch: Batch) -> Batch:
        return replace(batch, tiles=[replace(tile, rope_lags=self._lags_of(tile)) for tile in batch.tiles])

    def after_prompts(self, lanes: Tensor) -> RopeLags:
        return RopeLags(self._lane_table, lanes)

    def _lags_of(self, tile: Tile) -> RopeLags | None:
        origin = tile.origin
        if origin is None:
            return self.after_prompts(tile.tokens.lanes)
        by_axis, final_lag = self._lags_in_prompt(origin, len(tile.ids))
        if self._lane_lags[origin.lane] != final_lag:
            self._lane_lags[origin.lane] = final_lag
            self._lane_table[origin.lane] = final_lag
        if not by_axis.any():
            return None
        device = tile.ids.device
        table = torch.from_numpy(by_axis.take(self._axis_of_pair, 1)).to(device)
        return RopeLags(table, torch.arange(len(table), dtype=torch.int32, device=device))

    def _lags_in_prompt(self, origin: Origin, count: int) -> tuple[np.ndarray, int]:
        """int32 [count, axes] for a tile's tokens, and the lag after the prompt's last picture."""
        lags = np.zeros((count, _AXES), np.int32)
        lag = 0
        for span in origin.spans:
            cells = self._tower.cells(span.picture)
            rows, in_span = origin.overlap(span, count)
            numbers = np.arange(in_span.start, in_span.stop)
            places = np.stack([np.zeros_like(numbers), *np.divmod(numbers, cells.columns)], 1)
            lags[rows] = lag + numbers[:, None] - places
            lag += span.length - max(cells)
            lags[rows.stop :] = lag
        return lags, lag
