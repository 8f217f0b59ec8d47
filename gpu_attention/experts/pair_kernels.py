"""Experts on tensor cores, for blocks of pairs that share a slot.

`blocks` holds rows of (slot, first pair, pairs). Each block has ROOM rows in `inputs` and in `activations`, whose
channels are padded with zeros and stand in operand order. A launch serves the blocks of FEWEST to PAIRS pairs.
"""

import triton
import triton.language as tl

from gpu_attention.card import await_product
from gpu_attention.dense.activation import activate
from gpu_attention.dense.linear_kernels import split_neighbours
from gpu_attention.experts.slot_layout import PADDING, find_slice, matrix_bytes
from gpu_attention.formats.products import find_rows, operand, row_factors
from gpu_attention.formats.unpacking import in_operand_order, load_columns, operand_channel

_INDICES = ("places", "pairs", "blocks", "marks", "weights")


@triton.jit
def _read_block(blocks: tl.tensor, block: tl.tensor) -> tuple[tl.tensor, ...]:
    return tl.load(blocks + 3 * block), tl.load(blocks + 3 * block + 1), tl.load(blocks + 3 * block + 2)


@triton.jit
def _copy_inputs(
    sources: tl.tensor, inputs: tl.tensor, rows: tl.tensor, live: tl.tensor, D: tl.constexpr, ROOM: tl.constexpr
) -> None:
    WIDTH: tl.constexpr = (D + PADDING - 1) // PADDING * PADDING
    STEP: tl.constexpr = min(triton.next_power_of_2(WIDTH), 4096 // rows.numel)
    for start in tl.static_range(0, WIDTH, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        values = in_operand_order(tl.load(sources + columns, live & (columns < D), 0.0), ROOM)
        tl.store(inputs + rows.to(tl.int64) * WIDTH + columns, values, live & (columns < WIDTH))


@triton.jit(do_not_specialize_on_alignment=_INDICES)
def gather_inputs(
    x: tl.tensor,
    pairs: tl.tensor,
    blocks: tl.tensor,
    inputs: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
    ROOM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    part = tl.program_id(0)
    block = tl.program_id(1)
    _, first, count = _read_block(blocks, block)
    if part * ROWS < count:
        members = part * ROWS + tl.arange(0, ROWS)[:, None]
        tokens = tl.load(pairs + first + members, members < count, 0).to(tl.int64) // K
        _copy_inputs(x + tokens * D, inputs, block * ROOM + members, members < count, D, ROOM)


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
    pair = tl.program_id(0)
    others = tl.arange(0, MOST)
    slot = tl.load(places + pair)
    slots = tl.load(places + others, others < count, 0)
    same = (slots == slot) & (others < count)
    rank = tl.sum((same & (others < pair)).to(tl.int32))
    position = tl.sum(((slots < slot) & (others < count)).to(tl.int32)) + rank
    member = rank % ROOM
    size = tl.minimum(tl.sum(same.to(tl.int32)) - rank, ROOM)
    tl.store(pairs + position, pair)
    tl.store(blocks + 3 * position, slot)
    tl.store(blocks + 3 * position + 1, position)
    tl.store(blocks + 3 * position + 2, tl.where((slot >= 0) & (member == 0), size, 0))
    if slot >= 0:
        row = tl.full((1, 1), (position - member) * ROOM + member, tl.int32)
        _copy_inputs(x + pair // K * D, inputs, row, True, D, ROOM)


@triton.jit
def _multiply_step(
    sums: tl.tensor,
    planes: tl.tuple,
    grid: tl.tensor,
    inputs: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    ROOM: tl.constexpr,
    STEP: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """One step along rows of weights, from channel `start`, which `inputs` point to."""
    weights = in_operand_order(operand(planes, grid, start, end, STEP, inputs.dtype.element_ty, FORMAT), ROOM)
    inputs += tl.arange(0, STEP)[None, :]
    # In a large tile, masking the spare rows costs more than reading them. What comes of them is never stored.
    values = tl.load(inputs, live, 0.0) if inputs.shape[0] <= 8 else tl.load(inputs)
    return await_product(tl.dot(weights, values.T, sums, input_precision="ieee"))


@triton.jit
def _multiply(
    planes: tl.tuple,
    grid: tl.tensor,
    inputs: tl.tensor,
    live: tl.tensor,
    D: tl.constexpr,
    ROOM: tl.constexpr,
    STEP: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Whole rows against a block's inputs: [pairs, rows]."""
    sums = tl.zeros((planes[0].shape[0], inputs.shape[0]), tl.float32)
    factors = FORMAT.headroom * row_factors(planes, FORMAT)
    END: tl.constexpr = None if D % STEP == 0 else D
    for start in range(0, D, STEP):
        sums = _multiply_step(sums, planes, grid, inputs + start, live, start, END, ROOM, STEP, FORMAT)
    return (sums * factors).T


@triton.jit(do_not_specialize_on_alignment=_INDICES)
def pairs_gate_up(
    inputs: tl.tensor,
    pairs: tl.tensor,
    blocks: tl.tensor,
    weights: tl.tensor,
    activations: tl.tensor,
    ACTIVATION: tl.constexpr,
    memory: tl.tensor,
    SLOT_BYTES: tl.constexpr,
    D: tl.constexpr,
    WIDTHS: tl.constexpr,
    STARTS: tl.constexpr,
    GATE: tl.constexpr,
    UP: tl.constexpr,
    gate_grid: tl.tensor,
    up_grid: tl.tensor,
    WIDTH: tl.constexpr,
    ROOM: tl.constexpr,
    FEWEST: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    column = tl.program_id(0) * (ROWS // 2)
    block = tl.program_id(1).to(tl.int64)
    slot, first, count = _read_block(blocks, block)
    if count < FEWEST or count > PAIRS:
        return
    members = tl.arange(0, PAIRS)[:, None]
    live = members < count
    inputs += (block * ROOM + members) * ((D + PADDING - 1) // PADDING * PADDING)
    start, width, place = find_slice(column, WIDTHS, STARTS, PADDING)
    matrix = memory + slot.to(tl.int64) * SLOT_BYTES + start
    gate_bytes = matrix_bytes(width, D, GATE)
    # Choosing the rows in operand order is all it takes to store the activations as the next product wants them.
    if GATE == UP:  # one tile, whose rows alternate
        index = tl.arange(0, ROWS)[:, None]
        rows = tl.minimum(operand_channel(place + index // 2, ROOM), width - 1)
        planes = find_rows(matrix + index % 2 * gate_bytes, width, D, 0, rows, GATE)
        gate, up = split_neighbours(_multiply(planes, gate_grid, inputs, live, D, ROOM, STEP, GATE))
    else:
        rows = tl.minimum(operand_channel(place + tl.arange(0, ROWS // 2)[:, None], ROOM), width - 1)
        gate = _multiply(find_rows(matrix, width, D, 0, rows, GATE), gate_grid, inputs, live, D, ROOM, STEP, GATE)
        up = _multiply(find_rows(matrix + gate_bytes, width, D, 0, rows, UP), up_grid, inputs, live, D, ROOM, STEP, UP)
    pair_weights = tl.load(weights + tl.load(pairs + first + members, live, 0))
    columns = tl.arange(0, ROWS // 2)[None, :]
    exists = operand_channel(place + columns, ROOM) < width
    values = tl.where(exists, activate(gate, up, ACTIVATION) * pair_weights, 0.0)
    tl.store(activations + (block * ROOM + members) * WIDTH + column + columns, values, live)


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
    STARTS: tl.constexpr,
    DOWN: tl.constexpr,
    grid: tl.tensor,
    WIDTH: tl.constexpr,
    ROOM: tl.constexpr,
    FEWEST: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    outputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    block = tl.program_id(1).to(tl.int64)
    slot, first, count = _read_block(blocks, block)
    if count < FEWEST or count > PAIRS:
        return
    members = tl.arange(0, PAIRS)[:, None]
    live = members < count
    rows = tl.minimum(outputs, D - 1)[:, None]
    activations += (block * ROOM + members) * WIDTH
    expert = memory + slot.to(tl.int64) * SLOT_BYTES
    # Every slice has the same row scales.
    factors = DOWN.headroom * row_factors(find_rows(expert + STARTS[0], D, WIDTHS[0], 0, rows, DOWN), DOWN)
    WHOLE: tl.constexpr = _all_multiples(WIDTHS, PADDING)
    sums = tl.zeros((ROWS, PAIRS), tl.float32)
    for column in range(0, WIDTH, STEP):
        start, width, place = find_slice(column, WIDTHS, STARTS, PADDING)
        planes = find_rows(expert + start, D, width, 0, rows, DOWN)
        sums = _multiply_step(
            sums, planes, grid, activations + column, live, place, None if WHOLE else width, ROOM, STEP, DOWN
        )
    out += tl.load(pairs + first + members, live, 0).to(tl.int64) * D
    tl.store(out + outputs[None, :], (sums * factors).T, live & (outputs[None, :] < D))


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
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * STEP + tl.arange(0, STEP)
    sums = load_columns(out + token * D + columns, columns, D, STEP)
    for choice in tl.static_range(K):
        pair = token * K + choice
        end = tl.where(tl.load(marks + pair) >= LEAST_MARK, D, 0)
        sums += tl.load(pair_outputs + pair * D + columns, columns < end, 0.0)
    tl.store(out + token * D + columns, sums, columns < D)
