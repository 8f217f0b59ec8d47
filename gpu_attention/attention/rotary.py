"""Rotary positions."""

import torch
import triton
import triton.language as tl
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


@triton.jit
def turned_pairs(a: tl.tensor, b: tl.tensor, angles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`turn` inside a kernel, to 1e-6 for angles of up to three million. The GPU's own sine is coarse or branches."""
    # 2π in three parts, of which the first two are so short that their products are exact.
    laps = tl.floor(angles * 0.15915494309189535 + 0.5)
    half = 0.5 * tl.fma(laps, 1.7817820413768e-05, tl.fma(laps, -0.033203125, tl.fma(laps, -6.25, angles)))
    square = half * half
    sine, cosine = 1.0, 1.0
    for n in tl.static_range(14, 0, -2):
        sine = 1 - square * sine * (1 / (n * (n + 1)))
        cosine = 1 - square * cosine * (1 / (n * (n - 1)))
    sine *= half
    sin, cos = 2 * sine * cosine, cosine * cosine - sine * sine
    return a * cos - b * sin, a * sin + b * cos


@triton.jit
def tail_frequencies(frequencies: tl.tensor, BLOCK: tl.constexpr, width: int, ROTARY: tl.constexpr) -> tl.tensor:
    """[1, BLOCK / 2]: a frequency for each pair of a vector's channels, which is zero before its last ROTARY."""
    pairs = tl.arange(0, BLOCK // 2)[None, :] - (width - ROTARY) // 2
    return tl.load(frequencies + pairs, (pairs >= 0) & (pairs < ROTARY // 2), 0.0)


@triton.jit
def rotated(x: tl.tensor, position: tl.tensor, rates: tl.tensor) -> tl.tensor:
    """`rotate_tail` inside a kernel, for float32 x [rows, BLOCK] and the rates from `tail_frequencies`."""
    a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    a, b = turned_pairs(a, b, position.to(tl.float32) * rates)
    return tl.interleave(a, b)
