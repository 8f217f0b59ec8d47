"""The online softmax of grouped-query attention: one tile of a KV head's rows, and joining the splits of a sequence."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention.softmax import LOG2_E, NO_SCORE, softmax_step
from gpu_attention.card import await_inputs, starts_early
from gpu_attention.sizes import cdiv, next_power_of_2

LEAST_SPLIT = tl.constexpr(128)  # keys. A short sequence uses fewer splits than there are
_JOINED_SPLITS = 64  # at a time
_JOINED_CHANNELS = 64  # by each program


def attend_where(queries: Tensor, keys: Tensor, values: Tensor, allowed: Tensor, scale: float) -> Tensor:
    """For the twins: queries [T, heads, d] over one KV head's rows [S, d], where `allowed` [T, S]."""
    attended = torch.nn.functional.scaled_dot_product_attention(
        queries.float().transpose(0, 1)[None], keys[None, None], values[None, None], allowed, scale=scale,
        enable_gqa=True,
    )  # fmt: skip
    return attended[0].transpose(0, 1)


def join_splits(means: Tensor, log_sums: Tensor, gates: Tensor | None, ends: Tensor | None) -> Tensor:
    """[T, H, d] of means [T, H, splits, d]. Where the runs' `ends` are given, only the `used_splits` were written."""
    count, heads, splits, width = means.shape
    out = means.new_empty((count, heads, width))
    block = min(_JOINED_CHANNELS, next_power_of_2(width))
    _join_kernel[(count, heads, cdiv(width, block))](
        means, log_sums, *gate_arguments(gates), ends, out, splits, heads, width, block, _JOINED_SPLITS,
        launch_pdl=starts_early(),
    )  # fmt: skip
    return out


def gate_arguments(gates: Tensor | None) -> tuple[Tensor | None, int, int]:
    """With the strides of its tokens and its heads."""
    return (None, 0, 0) if gates is None else (gates, gates.stride(0), gates.stride(1))


@triton.jit
def used_splits(end: tl.tensor, splits: int) -> tl.tensor:
    return tl.minimum(tl.cdiv(end, LEAST_SPLIT), splits)


@triton.jit
def as_operand(query: tl.tensor, pages: tl.tensor) -> tl.tensor:
    """In the type in which it meets the keys. FP8 widens to float16 in one instruction, and to bfloat16 in five."""
    if pages.dtype.element_ty == tl.uint8 and query.dtype != tl.float32:
        query = query.to(tl.float16)
    return query


@triton.jit
def cache_factors(scale: float, scales: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For the scores, which they bring to base 2, and for the weighted mean."""
    score_factor = scale * LOG2_E
    value_factor = 1.0
    if scales is not None:
        score_factor *= tl.load(scales)
        value_factor = tl.load(scales + 1)
    return score_factor, value_factor


@triton.jit
def load_rows(sources: tl.tensor, stored: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    rows = tl.load(sources, stored, 0)
    if rows.dtype == tl.uint8:
        rows = rows.to(tl.float8e4nv, bitcast=True)
    return rows.to(TYPE)


@triton.jit
def attend_tile(
    query: tl.tensor, score_factor: tl.tensor, key_sources: tl.tensor, stored: tl.tensor, allowed: tl.tensor,
    total: tl.tensor, max_score: tl.tensor, exp_sum: tl.tensor, TO_VALUES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Add the keys that are `stored` [keys, d] to the running softmax. `allowed` [rows, keys] is None if all are."""
    keys = load_rows(key_sources, stored, query.dtype)
    values = load_rows(key_sources + TO_VALUES, stored, query.dtype)
    scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * score_factor
    if allowed is not None:
        scores = tl.where(allowed, scores, -float("inf"))
    exps, rescale, max_score, exp_sum = softmax_step(scores, max_score, exp_sum)
    total = tl.dot(exps.to(values.dtype), values, total * rescale, input_precision="ieee")
    return total, max_score, exp_sum


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["ends"])
def _join_kernel(
    means: tl.tensor, log_sums: tl.tensor, gates: tl.tensor, gate_stride: int, gate_head_stride: int, ends: tl.tensor,
    out: tl.tensor, splits: int, HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Each split is one key of a softmax, with its log-sum-exp for a score and its mean for a value."""
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    row = token * HEADS + head
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    used = splits if ends is None else used_splits(tl.load(ends + token), splits)
    if gates is not None:
        gate = tl.load(gates + token * gate_stride + head * gate_head_stride + columns, columns < WIDTH, 0.0)

    max_score = tl.full((), NO_SCORE, tl.float32)
    exp_sums = tl.zeros((SPLITS, 1), tl.float32)
    totals = tl.zeros((SPLITS, BLOCK), tl.float32)
    for first in range(0, used, SPLITS):
        places = first + tl.arange(0, SPLITS)[:, None]
        inside = (places < used) & (columns[None, :] < WIDTH)
        parts = tl.load(means + (row * splits + places) * WIDTH + columns[None, :], inside, 0.0)
        logs = tl.load(log_sums + row * splits + places, places < used, -float("inf"))
        new_max = tl.maximum(max_score, tl.max(logs))
        rescale = tl.exp2(max_score - new_max)
        exps = tl.exp2(logs - new_max)
        exp_sums = exp_sums * rescale + exps
        totals = totals * rescale + exps * parts.to(tl.float32)
        max_score = new_max
    mean = tl.sum(totals, 0) / tl.sum(exp_sums)
    if gates is not None:
        mean *= tl.sigmoid(gate.to(tl.float32))
    tl.store(out + row * WIDTH + columns, mean, columns < WIDTH)
