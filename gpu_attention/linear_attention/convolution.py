"""The causal convolution and its SiLU, which make the queries, keys and values. The first two get unit length."""

import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention.rings import recalled_rows, remember
from gpu_attention.card import await_inputs, block_for, starts_early
from gpu_attention.linear_attention.memory import UNIT_EPS, DeltaMemory, DeltaWeights
from gpu_attention.sizes import cdiv
from gpu_attention.tokens import FEW_TOKENS, Tokens

_ROWS = 16  # tokens of a prompt for each program


def convolve(projected: Tensor, weights: DeltaWeights, memory: DeltaMemory, tokens: Tokens) -> Tensor:
    """Also remembers the inputs: those of a long run afterwards, since they overwrite what its start needs."""
    count = len(projected)
    is_few = count <= FEW_TOKENS
    rows = 1 if is_few else _ROWS
    mixed = projected.new_empty(count, weights.channels)
    _convolution_kernel[(2 * weights.key_heads + weights.heads, cdiv(count, rows))](
        projected, projected.stride(0), mixed, count, weights.convolution, UNIT_EPS, *memory.with_strides("inputs"),
        tokens.positions, tokens.starts, tokens.lanes, **weights.sizes(), TAPS=len(weights.convolution),
        INPUT_ROWS=memory.inputs.shape[1], ROWS=rows, BLOCK=block_for(max(weights.key_dim, weights.value_dim)),
        REMEMBERS=is_few, num_warps=1 if is_few else 4, launch_pdl=starts_early(),
    )  # fmt: skip
    if not is_few:
        remember(memory.inputs, projected[:, : weights.channels], tokens)
    return mixed


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["positions", "starts", "lanes"])
def _convolution_kernel(
    projected: tl.tensor, row_stride: int, mixed: tl.tensor, count: int, convolution: tl.tensor, eps: float,
    inputs: tl.tensor, inputs_stride: int, positions: tl.tensor, starts: tl.tensor, lanes: tl.tensor,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr,
    INPUT_ROWS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, REMEMBERS: tl.constexpr,
) -> None:  # fmt: skip
    """One head of queries, keys or values, for some tokens of one run."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    await_inputs()
    head = tl.program_id(0)
    is_value = head >= 2 * KEY_HEADS
    channels = tl.arange(0, BLOCK)[None, :]
    columns = tl.minimum(head, 2 * KEY_HEADS) * KEY_DIM + tl.maximum(head - 2 * KEY_HEADS, 0) * VALUE_DIM + channels
    inside = channels < (KEY_DIM if KEY_DIM == VALUE_DIM else tl.where(is_value, VALUE_DIM, KEY_DIM))
    leader = tl.program_id(1) * ROWS
    start = tl.load(starts + leader)
    first_position = tl.load(positions + leader)
    ring = inputs + tl.load(lanes + leader).to(tl.int64) * inputs_stride
    fresh_run = projected + (leader - (first_position - start)).to(tl.int64) * row_stride
    rows = leader + tl.arange(0, ROWS)[:, None]
    position = first_position + tl.arange(0, ROWS)[:, None]
    present = rows < count

    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for tap in tl.static_range(TAPS):
        wanted = position - (TAPS - 1 - tap)
        sources = recalled_rows(wanted, start, fresh_run, row_stride, ring, CHANNELS, INPUT_ROWS)
        values = tl.load(sources + columns, inside & (present & (wanted >= 0)), 0.0)
        total += values.to(tl.float32) * tl.load(convolution + tap * CHANNELS + columns, inside, 0.0)
    if REMEMBERS:  # the last tap's are the tokens' own
        tl.store(ring + position % INPUT_ROWS * CHANNELS + columns, values, present & inside)
    x = total * tl.sigmoid(total)
    x = tl.where(is_value, x, x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + eps))
    tl.store(mixed + rows.to(tl.int64) * CHANNELS + columns, x, present & inside)
