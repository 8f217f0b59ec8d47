"""Online softmax: a weighted sum that takes its keys a tile at a time, perhaps split between programs.

Scores are in base 2. Each split leaves its own weighted mean and its log-sum-exp, and `join_splits` weighs those in a
fixed order.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention.rotary import rotated, tail_frequencies
from gpu_attention.card import await_inputs
from gpu_attention.sizes import cdiv, next_power_of_2

LOG2_E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a split without keys makes no NaN
MOST_SPLITS = 32
_FEW_SPLITS = 8
_JOINED_VALUES = 4096  # by each program


def split_scratch(like: Tensor, heads: int, splits: int) -> tuple[Tensor, Tensor]:
    """For `like` [T, ..., d]: the splits' means [T, H, splits, d], and their log-sum-exps [T, H, splits]."""
    shape = (len(like), heads, splits)
    return like.new_empty((*shape, like.shape[-1])), like.new_empty(shape, dtype=torch.float32)


def join_splits(means: Tensor, log_sums: Tensor, sinks: Tensor, frequencies: Tensor, positions: Tensor) -> Tensor:
    """[T, H, d]. A head's sink is one more score, and the RoPE of `positions` is undone."""
    count, heads, splits, width = means.shape
    out = means.new_empty((count, heads, width))
    split_block = _FEW_SPLITS if splits <= _FEW_SPLITS else MOST_SPLITS
    block = min(_JOINED_VALUES // split_block, next_power_of_2(width))
    _join_kernel[(heads, count, cdiv(width, block))](
        means, log_sums, sinks, frequencies, positions, out, splits, heads, width, 2 * len(frequencies), block,
        split_block, num_warps=2,
    )  # fmt: skip
    return out


@triton.jit
def softmax_step(
    scores: tl.tensor, max_score: tl.tensor, exp_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For scores [rows, keys]: their exponentials, the factor for all earlier ones, and the new maximum and sum."""
    new_max = tl.maximum(max_score, tl.max(scores, 1))
    exps = tl.exp2(scores - new_max[:, None])
    rescale = tl.exp2(max_score - new_max)
    return exps, rescale[:, None], new_max, exp_sum * rescale + tl.sum(exps, 1)


@triton.jit
def close_split(max_score: tl.tensor, exp_sum: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The factor that makes a weighted sum a mean, and the log-sum-exp."""
    exp_sum = tl.where(exp_sum == 0, 1.0, exp_sum)
    return 1 / exp_sum[:, None], max_score + tl.log2(exp_sum)


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["positions"])
def _join_kernel(
    means: tl.tensor, log_sums: tl.tensor, sinks: tl.tensor, frequencies: tl.tensor, positions: tl.tensor,
    out: tl.tensor, splits: int, HEADS: tl.constexpr, WIDTH: tl.constexpr, ROTARY: tl.constexpr, BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    head = tl.program_id(0)
    token = tl.program_id(1)
    first = tl.program_id(2) * BLOCK
    row = token * HEADS + head
    places = tl.arange(0, SPLITS)[:, None]
    columns = first + tl.arange(0, BLOCK)[None, :]
    position = tl.load(positions + token)
    pair_frequencies = tail_frequencies(frequencies, BLOCK, WIDTH - first, ROTARY)
    sink = tl.load(sinks + head) * LOG2_E
    parts = tl.load(means + (row * splits + places) * WIDTH + columns, (places < splits) & (columns < WIDTH), 0.0)
    logs = tl.load(log_sums + row * splits + places, places < splits, NO_SCORE)
    max_score = tl.max(logs, 0, keep_dims=True)
    exp_sums = tl.exp2(logs - max_score)
    exp_sum = tl.sum(exp_sums, 0, keep_dims=True) + tl.exp2(sink - max_score)
    mean = tl.sum(exp_sums * parts.to(tl.float32), 0, keep_dims=True) / exp_sum
    mean = rotated(mean, -position, pair_frequencies)
    tl.store(out + row * WIDTH + columns, mean, columns < WIDTH)
