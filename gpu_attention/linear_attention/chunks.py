"""A prompt's run on the tensor cores, in chunks of tokens. Only the scan takes the chunks one after another."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.card import await_inputs, block_for, starts_early
from gpu_attention.dense.norm import normed
from gpu_attention.linear_attention.convolution import convolve
from gpu_attention.linear_attention.memory import DeltaMemory, DeltaWeights
from gpu_attention.linear_attention.pieces import inverted, log_decay, with_pending, within_chunk
from gpu_attention.sizes import cdiv
from gpu_attention.tokens import Tokens

CHUNK = 64


class _Tile(NamedTuple):
    tokens: int  # of a chunk
    values: int  # the rows of S that one program scans
    stages: int


_TILE = _Tile(CHUNK, 64, 2)
_FLOAT32_TILE = _Tile(16, 16, 1)
_ROWS = 16  # tokens for each program of the norm


def run_chunks(projected: Tensor, weights: DeltaWeights, memory: DeltaMemory, tokens: Tokens) -> Tensor:
    count = len(projected)
    heads = weights.heads
    key_block = block_for(weights.key_dim)
    value_block = block_for(weights.value_dim)
    tile = _FLOAT32_TILE if projected.dtype == torch.float32 else _TILE
    chunks = cdiv(count, tile.tokens)
    common = {**weights.sizes(), "launch_pdl": starts_early()}

    mixed = convolve(projected, weights, memory, tokens)
    squares = projected.new_empty(chunks, heads, 2, tile.tokens, tile.tokens)
    totals = projected.new_empty(chunks, heads, tile.tokens, dtype=torch.float32)
    common_to_chunks = {**common, "GROUP": weights.group, "KEY_BLOCK": key_block, "CHUNK": tile.tokens}
    _solve_kernel[(heads, chunks)](
        projected, projected.stride(0), mixed, count, weights.decay_rates, weights.decay_bias, squares, totals,
        LEVELS=tile.tokens.bit_length() - 1, num_stages=1, **common_to_chunks,
    )  # fmt: skip

    out = projected.new_empty(count, heads * weights.value_dim)
    scanned = min(tile.values, value_block)
    _scan_kernel[(cdiv(weights.value_dim, scanned), heads)](
        mixed, squares, totals, out, count, *memory.with_strides("matrices", "folded", "pending", "log_decays"),
        tokens.starts, tokens.lanes, VALUE_BLOCK=scanned, PENDING_ROWS=memory.pending.shape[1], num_stages=tile.stages,
        **common_to_chunks,
    )  # fmt: skip
    _finish_kernel[(heads, cdiv(count, _ROWS))](
        projected, projected.stride(0), out, count, weights.norm, weights.eps, *memory.with_strides("folded"),
        tokens.ends, tokens.lanes, ROWS=_ROWS, BLOCK=value_block, **common,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _solve_kernel(
    projected: tl.tensor, row_stride: int, mixed: tl.tensor, count: int, rates: tl.tensor, bias: tl.tensor,
    squares: tl.tensor, totals: tl.tensor, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr, GROUP: tl.constexpr, KEY_BLOCK: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr,
) -> None:  # fmt: skip
    """All that does not depend on S, for one head of one chunk: (1 + A)⁻¹ β, Q Kᵀ ⊙ D, and log γ."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    await_inputs()
    head = tl.program_id(0)
    chunk = tl.program_id(1).to(tl.int64)
    steps = tl.arange(0, CHUNK)
    rows = chunk * CHUNK + steps
    present = rows < count
    b = projected + rows * row_stride + CHANNELS + HEADS * VALUE_DIM + head
    strengths = tl.where(present, tl.sigmoid(tl.load(b, present, 0.0).to(tl.float32)), 0.0)
    log_decays = log_decay(tl.load(b + HEADS, present, 0.0), tl.load(rates + head), tl.load(bias + head))
    since_start = tl.cumsum(tl.where(present, log_decays, 0.0), 0)
    tl.store(totals + (chunk * HEADS + head) * CHUNK + steps, since_start)

    channels = tl.arange(0, KEY_BLOCK)[None, :]
    sources = mixed + rows[:, None] * CHANNELS + head // GROUP % KEY_HEADS * KEY_DIM + channels
    inside = present[:, None] & (channels < KEY_DIM)
    queries = tl.load(sources, inside, 0.0)
    keys = tl.load(sources + KEYS, inside, 0.0)
    scores, system = within_chunk(queries, keys, since_start, strengths)
    targets = squares + ((chunk * HEADS + head) * 2 * CHUNK + steps[:, None]) * CHUNK + steps[None, :]
    tl.store(targets + CHUNK * CHUNK, scores)
    tl.store(targets, inverted(system, keys.dtype, LEVELS) * strengths[None, :])


@triton.jit(
    do_not_specialize=["count", "folded_stride", "decays_stride"],
    do_not_specialize_on_alignment=["folded", "log_decays", "starts", "lanes"],
)
def _scan_kernel(
    mixed: tl.tensor, squares: tl.tensor, totals: tl.tensor, out: tl.tensor, count: int, matrices: tl.tensor,
    matrices_stride: int, folded: tl.tensor, folded_stride: int, pending: tl.tensor, pending_stride: int,
    log_decays: tl.tensor, decays_stride: int, starts: tl.tensor, lanes: tl.tensor, KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, GROUP: tl.constexpr, KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr, CHUNK: tl.constexpr, PENDING_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Some rows of one head's S. All is transposed, so that each product's left operand is already in registers."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = HEADS * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    await_inputs()
    head = tl.program_id(1)
    key_channels = tl.arange(0, KEY_BLOCK)
    value_channels = tl.program_id(0) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    key_inside = key_channels < KEY_DIM
    value_inside = value_channels < VALUE_DIM
    key_columns = head // GROUP % KEY_HEADS * KEY_DIM + key_channels
    value_columns = head * VALUE_DIM + value_channels

    start = tl.load(starts)
    lane = tl.load(lanes).to(tl.int64)
    done = tl.load(folded + lane * folded_stride + head, start > 0, 0)
    stored = matrices + lane * matrices_stride + value_columns[:, None] * KEY_DIM + key_channels[None, :]
    inside = value_inside[:, None] & key_inside[None, :]
    pending += lane * pending_stride
    matrix = with_pending(
        tl.load(stored, inside & (done > 0), 0.0), done, start, pending + key_columns, key_inside,
        pending + KEYS + value_columns, value_inside, log_decays + lane * decays_stride + head, KEYS + VALUES, HEADS,
        PENDING_ROWS,
    )  # fmt: skip

    dtype: tl.constexpr = mixed.dtype.element_ty
    steps = tl.arange(0, CHUNK)
    for chunk in range(tl.cdiv(count, CHUNK)):
        rows = (chunk * CHUNK + steps)[:, None]
        has_key = (rows < count) & key_inside[None, :]
        has_value = (rows < count) & value_inside[None, :]
        sources = mixed + rows.to(tl.int64) * CHANNELS
        queries = tl.load(sources + key_columns[None, :], has_key, 0.0)
        keys = tl.load(sources + KEYS + key_columns[None, :], has_key, 0.0)
        values = tl.load(sources + 2 * KEYS + value_columns[None, :], has_value, 0.0)
        square = squares + ((chunk * HEADS + head) * 2 * CHUNK + steps[:, None]).to(tl.int64) * CHUNK + steps[None, :]
        solved = tl.load(square)
        scores = tl.load(square + CHUNK * CHUNK)
        since_start = tl.load(totals + (chunk * HEADS + head) * CHUNK + steps)[None, :]
        whole = tl.load(totals + (chunk * HEADS + head) * CHUNK + CHUNK - 1)

        rounded = matrix.to(dtype)
        predicted = tl.dot(rounded, tl.trans(keys), input_precision="ieee") * tl.exp(since_start)
        errors = tl.trans(values).to(tl.float32) - predicted
        updates = tl.dot(errors.to(dtype), tl.trans(solved), input_precision="ieee")
        outputs = tl.dot(rounded, tl.trans(queries), input_precision="ieee") * tl.exp(since_start)
        outputs = tl.dot(updates.to(dtype), tl.trans(scores), outputs, input_precision="ieee")
        tl.store(out + rows.to(tl.int64) * VALUES + value_columns[None, :], tl.trans(outputs.to(dtype)), has_value)
        decayed = (updates * tl.exp(whole - since_start)).to(dtype)
        matrix = tl.dot(decayed, keys, matrix * tl.exp(whole), input_precision="ieee")
    tl.store(stored, matrix, inside)


@triton.jit(do_not_specialize=["count", "folded_stride"], do_not_specialize_on_alignment=["folded", "ends", "lanes"])
def _finish_kernel(
    projected: tl.tensor, row_stride: int, out: tl.tensor, count: int, norm: tl.tensor, eps: float, folded: tl.tensor,
    folded_stride: int, ends: tl.tensor, lanes: tl.tensor, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The gated norm, in place. It also counts the run as folded, which the scan's programs had to read first."""
    VALUES: tl.constexpr = HEADS * VALUE_DIM
    await_inputs()
    head = tl.program_id(0)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None].to(tl.int64)
    channels = tl.arange(0, BLOCK)[None, :]
    inside = (rows < count) & (channels < VALUE_DIM)
    columns = head * VALUE_DIM + channels
    gates = tl.load(projected + rows * row_stride + 2 * KEY_HEADS * KEY_DIM + VALUES + columns, inside, 0.0)
    gates = gates.to(tl.float32)
    outputs = tl.load(out + rows * VALUES + columns, inside, 0.0).to(tl.float32) * KEY_DIM**-0.5
    outputs = normed(outputs, eps, VALUE_DIM) * tl.load(norm + channels, channels < VALUE_DIM, 0.0)
    tl.store(out + rows * VALUES + columns, outputs * gates * tl.sigmoid(gates), inside)
    if tl.program_id(1) == 0:
        tl.store(folded + tl.load(lanes).to(tl.int64) * folded_stride + head, tl.load(ends))
