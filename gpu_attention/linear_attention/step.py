"""The delta rule and the gated norm for a few tokens, in one kernel. S is read once, and seldom written.

A run and the tokens that are pending before it make one chunk. The updates of those are known, so they count as tokens
of strength 0 whose u is given. Drafts thus cost hardly any time.
"""

import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.card import await_inputs, block_for, starts_early
from gpu_attention.dense.norm import normed
from gpu_attention.linear_attention.convolution import convolve
from gpu_attention.linear_attention.memory import PENDING_TOKENS, DeltaMemory, DeltaWeights
from gpu_attention.linear_attention.pieces import inverted, load_early, log_decay, with_pending, within_chunk
from gpu_attention.tokens import STEP_TOKENS, Tokens

_OPTIONS = {"num_warps": 8, "num_stages": 1}


def run_step(projected: Tensor, weights: DeltaWeights, memory: DeltaMemory, tokens: Tokens) -> Tensor:
    out = projected.new_empty(len(projected), weights.heads * weights.value_dim)
    mixed = convolve(projected, weights, memory, tokens)
    _step_kernel[(len(projected), weights.heads)](
        projected, projected.stride(0), mixed, out, weights.decay_rates, weights.decay_bias, weights.norm, weights.eps,
        *memory.with_strides("matrices", "folded", "pending", "log_decays"), tokens.positions, tokens.starts,
        tokens.ends, tokens.lanes, **weights.sizes(), GROUP=weights.group, KEY_BLOCK=block_for(weights.key_dim),
        VALUE_BLOCK=block_for(weights.value_dim), PENDING_ROWS=memory.pending.shape[1], CHUNK=PENDING_TOKENS,
        LEVELS=PENDING_TOKENS.bit_length() - 1, STEP=STEP_TOKENS, **_OPTIONS, launch_pdl=starts_early(),
    )  # fmt: skip
    return out


@triton.jit(
    do_not_specialize=["folded_stride", "decays_stride"],
    do_not_specialize_on_alignment=["folded", "log_decays", "positions", "starts", "ends", "lanes"],
)
def _step_kernel(
    projected: tl.tensor, row_stride: int, mixed: tl.tensor, out: tl.tensor, rates: tl.tensor, bias: tl.tensor,
    norm: tl.tensor, eps: float, matrices: tl.tensor, matrices_stride: int, folded: tl.tensor, folded_stride: int,
    pending: tl.tensor, pending_stride: int, log_decays: tl.tensor, decays_stride: int, positions: tl.tensor,
    starts: tl.tensor, ends: tl.tensor, lanes: tl.tensor, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, GROUP: tl.constexpr, KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr, PENDING_ROWS: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One head of one run, by the program of the run's first token. Heads that share a key head store the same keys.

    It always follows the convolution, which touches none of this state. So it reads and folds that meanwhile.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    dtype: tl.constexpr = pending.dtype.element_ty
    token = tl.program_id(0)
    head = tl.program_id(1)
    start = load_early(starts + token, True)
    end = load_early(ends + token, True)
    lane = load_early(lanes + token, True).to(tl.int64)
    if load_early(positions + token, True) != start:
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
    key_row = pending + lane * pending_stride + key_columns
    update_row = pending + lane * pending_stride + KEYS + value_columns
    decay_row = log_decays + lane * decays_stride + head
    steps = tl.arange(0, CHUNK)
    chunk = end - CHUNK + steps
    is_old = (chunk >= 0) & (chunk < start)
    slots = chunk % PENDING_ROWS
    kept_keys = key_row[None, :] + slots[:, None] * (KEYS + VALUES)
    kept_updates = update_row[None, :] + slots[:, None] * (KEYS + VALUES)

    done = load_early(folded, start > 0)
    old_keys = load_early(kept_keys, is_old[:, None] & key_inside[None, :])
    old_updates = load_early(kept_updates, is_old[:, None] & value_inside[None, :])
    old_decays = load_early(decay_row + slots * HEADS, is_old)
    rate = tl.load(rates + head)
    own_bias = tl.load(bias + head)
    norm_weights = tl.load(norm + value_channels, value_inside, 0.0)
    matrix = load_early(stored, inside & (start > 0)).to(dtype)
    if end - done > CHUNK:
        settled = tl.maximum(start - STEP, end - CHUNK)
        moved_on = with_pending(
            load_early(stored, inside & (done > 0)), done, settled, key_row, key_inside, update_row, value_inside,
            decay_row, KEYS + VALUES, HEADS, PENDING_ROWS,
        )  # fmt: skip
        tl.store(stored, moved_on, inside)
        done = settled
        # Taking the product's result instead would force its layout on the steps that do not fold.
        tl.debug_barrier()
        matrix = load_early(stored, inside).to(dtype)

    await_inputs()
    is_new = chunk >= start
    new_key = is_new[:, None] & key_inside[None, :]
    new_value = is_new[:, None] & value_inside[None, :]
    rows = token + chunk - start
    others = projected + rows * row_stride + CHANNELS
    b = tl.load(others + VALUES + head, is_new, 0.0)
    a = tl.load(others + VALUES + HEADS + head, is_new, 0.0)
    sources = mixed + rows[:, None] * CHANNELS
    queries = tl.load(sources + key_columns[None, :], new_key, 0.0)
    keys = tl.load(sources + KEYS + key_columns[None, :], new_key, 0.0)
    values = tl.load(sources + 2 * KEYS + value_columns[None, :], new_value, 0.0)
    gates = tl.load(others[:, None] + value_columns[None, :], new_value, 0.0)

    new_decays = log_decay(a, rate, own_bias)
    is_pending = is_old & (chunk >= done)
    keys = tl.where(is_pending[:, None], old_keys, keys)
    since_start = tl.cumsum(tl.where(is_new, new_decays, tl.where(is_pending, old_decays, 0.0)), 0)
    strengths = tl.where(is_new, tl.sigmoid(b.to(tl.float32)), 0.0)
    scores, system = within_chunk(queries, keys, since_start, strengths)
    if end - start > 1:
        inverse = inverted(system, dtype, LEVELS)
    else:  # A has a single row
        inverse = tl.where(steps[:, None] == steps[None, :], 1.0, -system)

    # From here all is transposed, so that S is a product's left operand.
    decays = tl.exp(since_start)[None, :]
    predicted = tl.where(done > 0, tl.dot(matrix, tl.trans(keys), input_precision="ieee") * decays, 0.0)
    outputs = tl.where(done > 0, tl.dot(matrix, tl.trans(queries), input_precision="ieee") * decays, 0.0)
    given = tl.trans(tl.where(is_pending[:, None], old_updates, values)).to(tl.float32)
    errors = tl.where(is_new[None, :], strengths[None, :] * (given - predicted), given)
    updates = tl.dot(errors.to(dtype), tl.trans(inverse.to(dtype)), input_precision="ieee").to(dtype)
    outputs = tl.dot(updates, tl.trans(scores.to(dtype)), outputs, input_precision="ieee")

    gates = gates.to(tl.float32)
    outputs = normed(tl.trans(outputs) * KEY_DIM**-0.5, eps, VALUE_DIM) * norm_weights[None, :]
    tl.store(out + rows[:, None] * VALUES + value_columns[None, :], outputs * gates * tl.sigmoid(gates), new_value)
    tl.store(kept_keys, keys, new_key)
    tl.store(kept_updates, tl.trans(updates), new_value)
    tl.store(decay_row + slots * HEADS, new_decays, is_new)
    tl.debug_barrier()  # every warp has read the count by now
    tl.store(folded, done)
