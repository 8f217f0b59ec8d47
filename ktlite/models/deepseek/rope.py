"""The two tables of RoPE frequencies."""

import math

import torch
from torch import Tensor

from ktlite.models.deepseek.config import CommonConfig


def rotary_frequencies(config: CommonConfig, ratio: int) -> Tensor:
    """Layers that compress have their own base and YaRN, which changes frequencies only, at every length."""
    channels = config.qk_rope_head_dim
    yarn = config.rope.yarn
    base = config.rope.compress_base if ratio else config.rope.window_base
    frequencies = 1 / base ** (torch.arange(0, channels, 2, dtype=torch.float32) / channels)
    if not ratio or yarn is None:
        return frequencies

    def correction_dim(rotations: float) -> float:
        """The pair of channels that makes this many rotations over the original context."""
        return channels / 2 * math.log(yarn.original_max_position_embeddings / (2 * math.pi * rotations), base)

    low = max(math.floor(correction_dim(yarn.beta_fast)), 0)
    high = min(math.ceil(correction_dim(yarn.beta_slow)), channels - 1)
    extrapolated = 1 - ((torch.arange(channels // 2) - low) / max(high - low, 1e-3)).clamp(0, 1)
    return frequencies / yarn.factor * (1 - extrapolated) + frequencies * extrapolated
