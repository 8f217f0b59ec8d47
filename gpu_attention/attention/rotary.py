"""Rotary position embeddings (RoPE). `rotate_tail` takes a vector's last channels, and those before are NoPE."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def rotate_pairs(a: Tensor, b: Tensor, positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs (a, b), each [T, ..., frequencies], rotated by position × frequency."""
    return rotate_by(a, b, positions.float().view(-1, *[1] * (a.dim() - 1)) * frequencies)


def rotate_by(a: Tensor, b: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = angles.cos(), angles.sin()
    return a * cos - b * sin, a * sin + b * cos


def rotate_tail(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """RoPE on the last channels of x [T, ..., d] as adjacent pairs, one pair for each frequency."""
    nope, tail = x.float().tensor_split([-2 * len(frequencies)], -1)
    even, odd = rotate_pairs(tail[..., 0::2], tail[..., 1::2], positions, frequencies)
    return torch.cat([nope, torch.stack([even, odd], -1).flatten(-2)], -1)


@triton.jit
def rotated_pairs(a: tl.tensor, b: tl.tensor, angles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`rotate_pairs` in a kernel, to 1e-6 for angles of up to three million. CUDA's sine is coarse or branches."""
    # 2π in three parts, of which the first two are so short that their products are exact.
    laps = tl.floor(angles * 0.15915494309189535 + 0.5)
    half = 0.5 * tl.fma(laps, 1.7817820413768e-05, tl.fma(laps, -0.033203125, tl.fma(laps, -6.25, angles)))
    square = half * half
    sine, cosine = 1.0, 1.0  # of half the angle, by their Taylor series
    for n in tl.static_range(14, 0, -2):
        sine = 1 - square * sine * (1 / (n * (n + 1)))
        cosine = 1 - square * cosine * (1 / (n * (n - 1)))
    sine *= half
    sin = 2 * sine * cosine
    cos = cosine * cosine - sine * sine
    return a * cos - b * sin, a * sin + b * cos


@triton.jit
def tail_frequencies(frequencies: tl.tensor, BLOCK: tl.constexpr, width: int, ROTARY: tl.constexpr) -> tl.tensor:
    """[1, BLOCK / 2]: a frequency for each pair of a vector's channels, which is zero before its last ROTARY."""
    pairs = tl.arange(0, BLOCK // 2)[None, :] - (width - ROTARY) // 2
    return tl.load(frequencies + pairs, (pairs >= 0) & (pairs < ROTARY // 2), 0.0)


@triton.jit
def rotated(x: tl.tensor, position: tl.tensor, pair_frequencies: tl.tensor) -> tl.tensor:
    """`rotate_tail` inside a kernel, for float32 x [rows, BLOCK] and the result of `tail_frequencies`."""
    a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    a, b = rotated_pairs(a, b, position.to(tl.float32) * pair_frequencies)
    return tl.interleave(a, b)
