"""A softmax-weighted sum that takes its keys a tile at a time, perhaps split between programs.

Scores are in base 2. Each split leaves its own weighted mean and the logarithm of its mass, and `join_splits` weighs
those in a fixed order.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention.rotary import rotated, tail_frequencies
from gpu_attention.card import await_inputs

LOG2_E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a split without keys makes no NaN
MOST_SPLITS, _FEW_SPLITS = 32, 8
_JOINED_VALUES = 4096  # by each program


def split_scratch(like: Tensor, heads: int, splits: int) -> tuple[Tensor, Tensor]:
    """For `like` [T, ..., d]: the splits' means [T, H, splits, d], and their masses' logarithms [T, H, splits]."""
    shape = (len(like), heads, splits)
    return like.new_empty((*shape, like.shape[-1])), like.new_empty(shape, dtype=torch.float32)


def join_splits(
    means: Tensor,
    log_masses: Tensor,
    sinks: Tensor | None = None,
    frequencies: Tensor | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """[T, H, d]. Sinks add to each head's mass, and with frequencies the tail is turned back from `positions`."""
    count, heads, splits, width = means.shape
    out = means.new_empty((count, heads, width))
    split_block = _FEW_SPLITS if splits <= _FEW_SPLITS else MOST_SPLITS
    block = min(_JOINED_VALUES // split_block, triton.next_power_of_2(width))
    _join_kernel[(heads, count, triton.cdiv(width, block))](
        means, log_masses, sinks, frequencies, positions, out, splits, heads, width,
        0 if frequencies is None else 2 * len(frequencies), block, split_block, num_warps=2,
    )  # fmt: skip
    return out


@triton.jit
def softmax_step(
    scores: tl.tensor, peak: tl.tensor, mass: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For scores [rows, keys]: their shares, the factor for all earlier shares, and the new peak and mass [rows]."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    shares, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    return shares, fade[:, None], higher, mass * fade + tl.sum(shares, 1)


@triton.jit
def close_split(peak: tl.tensor, mass: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The factor that makes a weighted sum a mean, and the logarithm of the mass."""
    mass = tl.where(mass == 0, 1.0, mass)
    return 1 / mass[:, None], peak + tl.log2(mass)


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["positions"])
def _join_kernel(
    means: tl.tensor, log_masses: tl.tensor, sinks: tl.tensor, frequencies: tl.tensor, positions: tl.tensor,
    out: tl.tensor, splits: int, HEADS: tl.constexpr, WIDTH: tl.constexpr, ROTARY: tl.constexpr, BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    head, token, first = tl.program_id(0), tl.program_id(1), tl.program_id(2) * BLOCK
    row, places, columns = token * HEADS + head, tl.arange(0, SPLITS)[:, None], first + tl.arange(0, BLOCK)[None, :]
    if frequencies is not None:
        position, rates = tl.load(positions + token), tail_frequencies(frequencies, BLOCK, WIDTH - first, ROTARY)
    sink = NO_SCORE if sinks is None else tl.load(sinks + head) * LOG2_E
    parts = tl.load(means + (row * splits + places) * WIDTH + columns, (places < splits) & (columns < WIDTH), 0.0)
    logs = tl.load(log_masses + row * splits + places, places < splits, NO_SCORE)
    peak = tl.max(logs, 0, keep_dims=True)
    masses = tl.exp2(logs - peak)
    mass = tl.sum(masses, 0, keep_dims=True) + tl.exp2(sink - peak)
    mean = tl.sum(masses * parts.to(tl.float32), 0, keep_dims=True) / mass
    if frequencies is not None:
        mean = rotated(mean, -position, rates)
    tl.store(out + row * WIDTH + columns, mean, columns < WIDTH)
