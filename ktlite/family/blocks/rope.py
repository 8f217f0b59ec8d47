"""RoPE's frequencies."""

import math

import torch
from torch import Tensor

from ktlite.family.blocks.rope_config import Rope


def rope_frequencies(rope: Rope) -> Tensor:
    """float32, one for each pair of channels. YaRN slows the slow ones down, at every length."""
    periods = rope.base ** (torch.arange(0, rope.channels, 2, dtype=torch.float32) / rope.channels)
    yarn = rope.yarn
    if yarn is None:
        return 1 / periods

    # The pairs that make so many rotations over the original context.
    low, high = (
        rope.channels / 2 * math.log(yarn.original_positions / (2 * math.pi * rotations), rope.base)
        for rotations in (yarn.beta_fast, yarn.beta_slow)
    )
    if yarn.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.channels - 1)
    kept = 1 - ((torch.arange(len(periods)) - low) / (high - low or 1e-3)).clamp(0, 1)
    return 1 / (yarn.factor * periods) * (1 - kept) + 1 / periods * kept
