"""Experts for each token by itself, in two launches and without tensor cores.

A program owns ROWS rows of the weights, and each of its threads takes one of GROUPS groups of 32 channels at a time.
"""

import triton
import triton.language as tl

from gpu_attention.dense.activation import activate
from gpu_attention.dense.linear_kernels import split_neighbours
from gpu_attention.experts.slot_layout import find_slice, matrix_bytes
from gpu_attention.formats.products import dots, find_rows, multiply_token, scale_groups
from gpu_attention.formats.unpacking import GROUP


@triton.jit(do_not_specialize_on_alignment=["places", "weights"])
def token_gate_up(
    x: tl.tensor,
    places: tl.tensor,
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
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * (ROWS // 2)
    token = tl.program_id(2)
    pair = token * tl.num_programs(1) + tl.program_id(1)
    x += token * D
    slot = tl.load(places + pair)
    weight = tl.load(weights + pair)
    if slot < 0:
        return
    start, width, first = find_slice(column, WIDTHS, STARTS, GROUP)
    matrix = memory + slot.to(tl.int64) * SLOT_BYTES + start
    gate_bytes = matrix_bytes(width, D, GATE)
    if GATE == UP:  # one tile, whose rows alternate
        index = tl.arange(0, ROWS)[:, None]
        planes = find_rows(matrix + index % 2 * gate_bytes, width, D, first, index // 2, GATE)
        gate, up = split_neighbours(multiply_token(planes, gate_grid, x, D, GROUPS, GATE))
    else:
        rows = tl.arange(0, ROWS // 2)[:, None]
        gate = multiply_token(find_rows(matrix, width, D, first, rows, GATE), gate_grid, x, D, GROUPS, GATE)
        up = multiply_token(find_rows(matrix + gate_bytes, width, D, first, rows, UP), up_grid, x, D, GROUPS, UP)
    values = activate(gate, up, ACTIVATION) * weight
    tl.store(activations + pair * WIDTH + column + tl.arange(0, ROWS // 2)[None, :], values)


@triton.jit(do_not_specialize_on_alignment=["places"])
def token_down(
    activations: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    memory: tl.tensor,
    SLOT_BYTES: tl.constexpr,
    D: tl.constexpr,
    WIDTHS: tl.constexpr,
    STARTS: tl.constexpr,
    DOWN: tl.constexpr,
    grid: tl.tensor,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """All the experts' activations form one long input, so that their sum needs no launch of its own."""
    token = tl.program_id(1)
    activations += token * K * WIDTH
    places += token * K
    out += token * D
    first = tl.program_id(0) * ROWS
    rows = tl.arange(0, ROWS)
    earlier = tl.load(out + first + rows)
    chosen: tl.tuple = ()
    for choice in tl.static_range(K):
        chosen += (tl.load(places + choice),)
    STEP: tl.constexpr = GROUP * GROUPS
    sums = tl.zeros((ROWS, GROUPS), tl.float32)
    for position in range(0, K * WIDTH, STEP):
        columns = position + GROUP * tl.arange(0, GROUPS)
        slots = tl.full((GROUPS,), -1, tl.int32)
        any_slot = False
        for choice in tl.static_range(K):
            slots = tl.where(columns // WIDTH == choice, chosen[choice], slots)
            any_slot |= (chosen[choice] >= 0) & (position // WIDTH <= choice) & (choice * WIDTH < position + STEP)
        if any_slot:
            start, width, column = find_slice(columns % WIDTH, WIDTHS, STARTS, GROUP)
            matrices = memory + slots.to(tl.int64) * SLOT_BYTES + start
            planes = find_rows(matrices[None, :], D, width[None, :], first, rows[:, None], DOWN)
            products = dots(planes, grid, column // GROUP, activations + columns, slots >= 0, DOWN)
            sums += scale_groups(products, planes, slots >= 0, DOWN)
    tl.store(out + first + rows, earlier + tl.sum(sums, 1))
