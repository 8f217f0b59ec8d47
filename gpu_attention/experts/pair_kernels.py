"""Experts on tensor cores, for blocks of pairs that share a slot.

`blocks` holds rows of (slot, first pair, pairs). Each block has ROOM rows in `inputs` and in `activations`, whose
channels are padded with zeros and stand in `fp4_channel` order. A launch serves the blocks of FEWEST to PAIRS pairs.
"""

import triton
import triton.language as tl

from gpu_attention.dense.linear_kernels import swiglu_of_neighbours
from gpu_attention.experts.slot_layout import DOWN, GATE, PADDING, find_matrix, find_slice
from gpu_attention.formats.unpacking import HEADROOM, fp4_channel, fp4_operand, in_fp4_order, load_columns

_INDICES = ("places", "pairs", "blocks", "marks", "weights")


@triton.jit
def _copy_inputs(sources: tl.tensor, inputs: tl.tensor, rows: tl.tensor, live: tl.tensor, D: tl.constexpr) -> None:
    WIDTH: tl.constexpr = (D + PADDING - 1) // PADDING * PADDING
    STEP: tl.constexpr = min(triton.next_power_of_2(WIDTH), 4096 // rows.numel)
    for start in tl.static_range(0, WIDTH, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        values = in_fp4_order(tl.load(sources + columns, live & (columns < D), 0.0))
        tl.store(inputs + rows.to(tl.int64) * WIDTH + columns, values, live & (columns < WIDTH))


@triton.jit(do_not_specialize_on_alignment=_INDICES)
def gather_inputs(
    x: tl.tensor,
    pairs: tl.tensor,
    blocks: tl.tensor,
    inputs: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    part, block = tl.program_id(0), tl.program_id(1)
    first, count = tl.load(blocks + 3 * block + 1), tl.load(blocks + 3 * block + 2)
    if part * ROWS < count:
        members = part * ROWS + tl.arange(0, ROWS)[:, None]
        tokens = tl.load(pairs + first + members, members < count, 0).to(tl.int64) // K
        _copy_inputs(x + tokens * D, inputs, block * tl.num_programs(0) * ROWS + members, members < count, D)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=_INDICES)
def plan_mix(
    x: tl.tensor,
    places: tl.tensor,
    blocks: tl.tensor,
    pairs: tl.tensor,
    inputs: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
    ROOM: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    """Sorts the pairs by slot. A block has the number of its first pair in that order, and other blocks are empty.

    A slot's blocks then run side by side, so all but the first find its weights in the L2 cache.
    """
    pair, others = tl.program_id(0), tl.arange(0, MOST)
    slot, slots = tl.load(places + pair), tl.load(places + others, others < count, 0)
    same = (slots == slot) & (others < count)
    rank = tl.sum((same & (others < pair)).to(tl.int32))
    position, member = tl.sum(((slots < slot) & (others < count)).to(tl.int32)) + rank, rank % ROOM
    size = tl.minimum(tl.sum(same.to(tl.int32)) - rank, ROOM)
    tl.store(pairs + position, pair)
    tl.store(blocks + 3 * position, slot)
    tl.store(blocks + 3 * position + 1, position)
    tl.store(blocks + 3 * position + 2, tl.where((slot >= 0) & (member == 0), size, 0))
    if slot >= 0:
        row = tl.full((1, 1), (position - member) * ROOM + member, tl.int32)
        _copy_inputs(x + pair // K * D, inputs, row, True, D)


@triton.jit
def _multiply(
    sums: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    inputs: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    WHOLE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """One step along rows of weights that are `width` long, from channel `start`, which `inputs` point to."""
    at, block = start // 8 + tl.arange(0, STEP // 8)[None, :], start // 32 + tl.arange(0, STEP // 32)[None, :]
    codes = tl.load(words + at, (at < width // 8) | WHOLE, 0)
    exponents = tl.load(scales + block, (block < width // 32) | WHOLE, 0)
    values = tl.load(inputs + tl.arange(0, STEP)[None, :], live, 0.0)
    return tl.dot(fp4_operand(codes, exponents, values.dtype), values.T, sums, input_precision="ieee")


@triton.jit(do_not_specialize_on_alignment=_INDICES)
def pairs_gate_up(
    inputs: tl.tensor,
    pairs: tl.tensor,
    blocks: tl.tensor,
    weights: tl.tensor,
    activations: tl.tensor,
    limit: tl.tensor,
    memory: tl.tensor,
    SLOT_BYTES: tl.constexpr,
    D: tl.constexpr,
    WIDTHS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROOM: tl.constexpr,
    FEWEST: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    column, block = tl.program_id(0) * (ROWS // 2), tl.program_id(1).to(tl.int64)
    slot, first, count = tl.load(blocks + 3 * block), tl.load(blocks + 3 * block + 1), tl.load(blocks + 3 * block + 2)
    if count < FEWEST or count > PAIRS:
        return
    members = tl.arange(0, PAIRS)[:, None]
    before, width, rest = find_slice(column, WIDTHS, PADDING)
    words, scales = find_matrix(memory + slot.to(tl.int64) * SLOT_BYTES, before, width, D, GATE)
    # Choosing the rows in this order is all it takes to store the activations as the next product wants them.
    index = tl.arange(0, ROWS)[:, None]
    rows = index % 2 * width + tl.minimum(fp4_channel(rest + index // 2), width - 1)
    words, scales = words + rows * (D // 8), scales + rows * (D // 32)
    inputs += (block * ROOM + members) * ((D + PADDING - 1) // PADDING * PADDING)
    sums = tl.zeros((ROWS, PAIRS), tl.float32)
    for start in range(0, D, STEP):
        sums = _multiply(sums, words, scales, inputs + start, members < count, start, D, D % STEP == 0, STEP)
    pair_weights = tl.load(weights + tl.load(pairs + first + members, members < count, 0))
    columns = tl.arange(0, ROWS // 2)[None, :]
    values = swiglu_of_neighbours(sums.T * HEADROOM, limit) * pair_weights
    values = tl.where(fp4_channel(rest + columns) < width, values, 0.0)
    tl.store(activations + (block * ROOM + members) * WIDTH + column + columns, values, members < count)


@triton.constexpr_function
def _all_multiples(widths: tuple[int, ...], factor: int) -> bool:
    return all(width % factor == 0 for width in widths)


@triton.jit(do_not_specialize_on_alignment=_INDICES)
def pairs_down(
    activations: tl.tensor,
    pairs: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    memory: tl.tensor,
    SLOT_BYTES: tl.constexpr,
    D: tl.constexpr,
    WIDTHS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROOM: tl.constexpr,
    FEWEST: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    outputs, block = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1).to(tl.int64)
    slot, first, count = tl.load(blocks + 3 * block), tl.load(blocks + 3 * block + 1), tl.load(blocks + 3 * block + 2)
    if count < FEWEST or count > PAIRS:
        return
    members, rows = tl.arange(0, PAIRS)[:, None], tl.minimum(outputs, D - 1)[:, None]
    activations += (block * ROOM + members) * WIDTH
    WHOLE: tl.constexpr = _all_multiples(WIDTHS, PADDING)
    sums = tl.zeros((ROWS, PAIRS), tl.float32)
    for column in range(0, WIDTH, STEP):
        before, width, start = find_slice(column, WIDTHS, PADDING)
        words, scales = find_matrix(memory + slot.to(tl.int64) * SLOT_BYTES, before, width, D, DOWN)
        words, scales = words + rows * (width // 8), scales + rows * (width // 32)
        sums = _multiply(sums, words, scales, activations + column, members < count, start, width, WHOLE, STEP)
    out += tl.load(pairs + first + members, members < count, 0).to(tl.int64) * D
    tl.store(out + outputs[None, :], sums.T * HEADROOM, (members < count) & (outputs[None, :] < D))


@triton.jit(do_not_specialize_on_alignment=_INDICES)
def add_pairs(
    pair_outputs: tl.tensor,
    marks: tl.tensor,
    out: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
    LEAST_MARK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    sums = load_columns(out + token * D + columns, columns, D, STEP)
    for choice in tl.static_range(K):
        pair = token * K + choice
        end = tl.where(tl.load(marks + pair) >= LEAST_MARK, D, 0)
        sums += tl.load(pair_outputs + pair * D + columns, columns < end, 0.0)
    tl.store(out + token * D + columns, sums, columns < D)
