"""Rotary positions."""

import torch
from torch import Tensor


def turn(a: Tensor, b: Tensor, positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs (a, b), each [T, ..., frequencies], turned by position × frequency."""
    angles = positions.float().view(-1, *[1] * (a.dim() - 1)) * frequencies
    cos, sin = angles.cos(), angles.sin()
    return a * cos - b * sin, a * sin + b * cos


def rotate_tail(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """Turn the last channels of x [T, ..., d] as adjacent pairs, one pair for each frequency."""
    still, tail = x.float().tensor_split([-2 * len(frequencies)], -1)
    return torch.cat(
        [still, torch.stack(turn(tail[..., 0::2], tail[..., 1::2], positions, frequencies), -1).flatten(-2)], -1
    )
