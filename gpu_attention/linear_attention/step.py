"""A few tokens in one kernel, from the convolution to the gated norm. S is read once, and seldom written."""

import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.card import await_inputs, starts_early
from gpu_attention.dense.norm import normed
from gpu_attention.linear_attention.memory import (
    PENDING_TOKENS,
    DeltaMemory,
    DeltaWeights,
    block_for,
    convolved,
    log_decay,
    unit_length,
    with_pending,
)
from gpu_attention.tokens import STEP_TOKENS, Tokens

_WARP_VALUES = 2048  # of S, which stays in registers


def run_step(projected: Tensor, weights: DeltaWeights, memory: DeltaMemory, tokens: Tokens) -> Tensor:
    out = projected.new_empty(len(projected), weights.heads * weights.value_dim)
    key_block = block_for(weights.key_dim)
    value_block = block_for(weights.value_dim)
    _step_kernel[(len(projected), weights.heads)](
        projected, projected.stride(0), out, weights.convolution, weights.decay_rates, weights.decay_bias, weights.norm,
        weights.eps, *memory.with_strides("matrices", "folded", "inputs", "pending", "log_decays"), tokens.positions,
        tokens.starts, tokens.ends, tokens.lanes, **weights.sizes(), GROUP=weights.group, TAPS=len(weights.convolution),
        KEY_BLOCK=key_block, VALUE_BLOCK=value_block, INPUT_ROWS=memory.inputs.shape[1],
        PENDING_ROWS=memory.pending.shape[1], MOST_PENDING=PENDING_TOKENS, STEP=STEP_TOKENS,
        num_warps=max(key_block * value_block // _WARP_VALUES, 1), num_stages=1, launch_pdl=starts_early(),
    )  # fmt: skip
    return out


@triton.jit(
    do_not_specialize=["folded_stride", "decays_stride"],
    do_not_specialize_on_alignment=["folded", "log_decays", "positions", "starts", "ends", "lanes"],
)
def _step_kernel(
    projected: tl.tensor, row_stride: int, out: tl.tensor, convolution: tl.tensor, rates: tl.tensor, bias: tl.tensor,
    norm: tl.tensor, eps: float, matrices: tl.tensor, matrices_stride: int, folded: tl.tensor, folded_stride: int,
    inputs: tl.tensor, inputs_stride: int, pending: tl.tensor, pending_stride: int, log_decays: tl.tensor,
    decays_stride: int, positions: tl.tensor, starts: tl.tensor, ends: tl.tensor, lanes: tl.tensor,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, GROUP: tl.constexpr,
    TAPS: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, INPUT_ROWS: tl.constexpr,
    PENDING_ROWS: tl.constexpr, MOST_PENDING: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One head of one run, by the program of the run's first token. Heads that share a key head store the same keys."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    await_inputs()
    token = tl.program_id(0)
    head = tl.program_id(1)
    start = tl.load(starts + token)
    end = tl.load(ends + token)
    lane = tl.load(lanes + token).to(tl.int64)
    if tl.load(positions + token) != start:
        return

    key_channels = tl.arange(0, KEY_BLOCK)
    value_channels = tl.arange(0, VALUE_BLOCK)
    key_inside = key_channels < KEY_DIM
    value_inside = value_channels < VALUE_DIM
    key_columns = head // GROUP % KEY_HEADS * KEY_DIM + key_channels
    value_columns = head * VALUE_DIM + value_channels
    stored = matrices + lane * matrices_stride + value_columns[:, None] * KEY_DIM + key_channels[None, :]
    inside = value_inside[:, None] & key_inside[None, :]
    folded += lane * folded_stride + head
    inputs += lane * inputs_stride
    key_row = pending + lane * pending_stride + key_columns
    update_row = pending + lane * pending_stride + KEYS + value_columns
    decay_row = log_decays + lane * decays_stride + head

    matrix = tl.load(stored, inside & (start > 0), 0.0)
    done = tl.load(folded, start > 0, 0)
    matrix = tl.where(done > 0, matrix, 0.0)
    is_step = end - start <= STEP
    if is_step & (end - done > MOST_PENDING):
        matrix = with_pending(
            matrix, done, start - STEP, key_row, key_inside, update_row, value_inside, decay_row, KEYS + VALUES, HEADS,
            PENDING_ROWS,
        )  # fmt: skip
        tl.store(stored, matrix, inside)
        done = start - STEP
    matrix = with_pending(
        matrix, done, start, key_row, key_inside, update_row, value_inside, decay_row, KEYS + VALUES, HEADS,
        PENDING_ROWS,
    )  # fmt: skip

    dtype: tl.constexpr = pending.dtype.element_ty
    fresh_run = projected + token * row_stride
    for position in range(start, end):
        row = fresh_run + (position - start) * row_stride
        is_present = position < end
        query = convolved(
            position, key_columns, is_present, key_inside, start, fresh_run, row_stride, inputs, convolution, TAPS,
            CHANNELS, INPUT_ROWS,
        )  # fmt: skip
        key = convolved(
            position, KEYS + key_columns, is_present, key_inside, start, fresh_run, row_stride, inputs, convolution,
            TAPS, CHANNELS, INPUT_ROWS,
        )  # fmt: skip
        value = convolved(
            position, 2 * KEYS + value_columns, is_present, value_inside, start, fresh_run, row_stride, inputs,
            convolution, TAPS, CHANNELS, INPUT_ROWS,
        )  # fmt: skip
        gate = tl.load(row + CHANNELS + value_columns, value_inside, 0.0).to(tl.float32)
        strength = tl.sigmoid(tl.load(row + CHANNELS + VALUES + head).to(tl.float32))
        decay = log_decay(tl.load(row + CHANNELS + VALUES + HEADS + head), tl.load(rates + head), tl.load(bias + head))

        # Rounded as in the rings, so that a token counts alike in its own step and in later ones.
        query = unit_length(query).to(dtype).to(tl.float32)
        key = unit_length(key).to(dtype).to(tl.float32)
        matrix *= tl.exp(decay)
        update = strength * (value.to(dtype).to(tl.float32) - tl.sum(matrix * key[None, :], 1))
        update = update.to(dtype).to(tl.float32)
        matrix += update[:, None] * key[None, :]
        output = normed(tl.sum(matrix * query[None, :], 1) * KEY_DIM**-0.5, eps, VALUE_DIM)
        output *= tl.load(norm + value_channels, value_inside, 0.0) * gate * tl.sigmoid(gate)
        tl.store(out + (token + position - start) * VALUES + value_columns, output, value_inside)

        slot = position % PENDING_ROWS
        tl.store(key_row + slot * (KEYS + VALUES), key, key_inside & is_step)
        tl.store(update_row + slot * (KEYS + VALUES), update, value_inside & is_step)
        tl.store(decay_row + slot * HEADS, decay, is_step)
        kept = inputs + position % INPUT_ROWS * CHANNELS
        _copy(row, kept, key_columns, key_inside)
        _copy(row, kept, KEYS + key_columns, key_inside)
        _copy(row, kept, 2 * KEYS + value_columns, value_inside)

    if end - start > STEP:
        tl.store(stored, matrix, inside)
        done = end
    tl.debug_barrier()  # every warp has read the count by now
    tl.store(folded, done)


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> None:
    tl.store(target + columns, tl.load(source + columns, inside), inside)
