"""Experts on the FP8 tensor cores. Blocks, ROOM, FEWEST and PAIRS are as in `pair_kernels.py`.

All lengths are multiples of FP8_STEP, so nothing is padded. A tile's rows go in two halves, gate and up if there are
both, since the registers hold only one half's partial sums.
"""

import triton
import triton.language as tl

from gpu_attention.dense.activation import activate
from gpu_attention.experts.pair_kernels import INDICES, read_block
from gpu_attention.experts.slot_layout import find_slice, matrix_bytes
from gpu_attention.formats.fp8_inputs import FP8_STEP, add_fp8_product, finish_half, load_codes, round_token
from gpu_attention.formats.fp8_operands import fp8_row_factors, fp8_step, in_fp8_order, row_exponents
from gpu_attention.formats.products import find_rows


@triton.jit(do_not_specialize_on_alignment=INDICES)
def round_pairs(
    x: tl.tensor,
    pairs: tl.tensor,
    blocks: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
    ROOM: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """Each pair's token, or without `pairs` its own row of `x`, as the input of a matrix in this format."""
    member = tl.program_id(0)
    block = tl.program_id(1).to(tl.int64)
    _, first, count = read_block(blocks, block)
    if member < count:
        row = block * ROOM + member
        source = row if pairs is None else tl.load(pairs + first + member).to(tl.int64) // K
        rounded, scale = round_token(x + source * D, D)
        columns = tl.arange(0, rounded.numel)
        tl.store(codes + row * D + columns, in_fp8_order(rounded, FORMAT), columns < D)
        tl.store(scales + row, scale)


@triton.jit(do_not_specialize_on_alignment=INDICES)
def find_exponents(
    blocks: tl.tensor,
    exponents: tl.tensor,
    memory: tl.tensor,
    SLOT_BYTES: tl.constexpr,
    D: tl.constexpr,
    WIDTHS: tl.constexpr,
    GATE_STARTS: tl.constexpr,
    DOWN_STARTS: tl.constexpr,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Those of the rows' scales in MXFP4. `exponents` has gate's, up's and down's for each block."""
    row = tl.program_id(0) * ROWS
    block = tl.program_id(1).to(tl.int64)
    expert = memory + read_block(blocks, block)[0].to(tl.int64) * SLOT_BYTES
    rows = tl.arange(0, ROWS)[:, None]
    if row < 2 * WIDTH:
        start, width, place = find_slice(row % WIDTH, WIDTHS, GATE_STARTS, FP8_STEP)
        matrix = expert + start + row // WIDTH * matrix_bytes(width, D, FORMAT)
        found = row_exponents((find_rows(matrix, width, D, place, rows, FORMAT),), (D,))
    else:
        slices: tl.tuple = ()
        for index in tl.static_range(len(WIDTHS)):
            slices += (find_rows(expert + DOWN_STARTS[index], D, WIDTHS[index], row - 2 * WIDTH, rows, FORMAT),)
        found = row_exponents(slices, WIDTHS)
    tl.store(exponents + block * (2 * WIDTH + D) + row + rows, found[:, None])


@triton.jit
def _load_exponents(exponents: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Only MXFP4 has them."""
    return 0 if exponents is None else tl.load(exponents + rows).to(tl.int32)


@triton.jit
def _add_step(
    sums: tl.tensor, planes: tl.tuple, start: tl.tensor, exponents: tl.tensor, inputs: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    weights, scales = fp8_step(planes, start, exponents, FORMAT)
    return add_fp8_product(sums, weights, scales, inputs)


@triton.jit(do_not_specialize_on_alignment=INDICES)
def fp8_gate_up(
    inputs: tl.tensor,
    scales: tl.tensor,
    exponents: tl.tensor,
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
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROOM: tl.constexpr,
    FEWEST: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    HALF: tl.constexpr = ROWS // 2
    column = tl.program_id(0) * HALF
    block = tl.program_id(1).to(tl.int64)
    slot, first, count = read_block(blocks, block)
    if count < FEWEST or count > PAIRS:
        return
    members = tl.arange(0, PAIRS)
    live = members < count
    inputs += block * ROOM * D
    start, width, place = find_slice(column, WIDTHS, STARTS, FP8_STEP)
    matrix = memory + slot.to(tl.int64) * SLOT_BYTES + start
    rows = tl.arange(0, HALF)[:, None]
    gate_planes = find_rows(matrix, width, D, place, rows, FORMAT)
    up_planes = find_rows(matrix + matrix_bytes(width, D, FORMAT), width, D, place, rows, FORMAT)
    gate_exponents = _load_exponents(exponents, block * (2 * WIDTH + D) + column + rows)
    up_exponents = _load_exponents(exponents, block * (2 * WIDTH + D) + WIDTH + column + rows)
    gate = tl.zeros((HALF, PAIRS), tl.float32)
    up = tl.zeros((HALF, PAIRS), tl.float32)
    for channel in range(0, D, FP8_STEP):
        # What comes of the spare rows is never stored.
        codes = load_codes(inputs + channel, members, D)
        gate = _add_step(gate, gate_planes, channel, gate_exponents, codes, FORMAT)
        finish_half()
        up = _add_step(up, up_planes, channel, up_exponents, codes, FORMAT)
    input_scales = tl.load(scales + block * ROOM + members, live, 0.0)[None, :]
    gate = gate * fp8_row_factors(gate_planes, gate_exponents, FORMAT) * input_scales
    up = up * fp8_row_factors(up_planes, up_exponents, FORMAT) * input_scales
    pair_weights = tl.load(weights + tl.load(pairs + first + members, live, 0))[None, :]
    activations += (block * ROOM + members[:, None]) * WIDTH + column + tl.arange(0, HALF)[None, :]
    tl.store(activations, (activate(gate, up, ACTIVATION) * pair_weights).T, live[:, None])


@triton.jit(do_not_specialize_on_alignment=INDICES)
def fp8_down(
    inputs: tl.tensor,
    scales: tl.tensor,
    exponents: tl.tensor,
    pairs: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    memory: tl.tensor,
    SLOT_BYTES: tl.constexpr,
    D: tl.constexpr,
    WIDTHS: tl.constexpr,
    STARTS: tl.constexpr,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROOM: tl.constexpr,
    FEWEST: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    HALF: tl.constexpr = ROWS // 2
    output = tl.program_id(0) * ROWS
    block = tl.program_id(1).to(tl.int64)
    slot, first, count = read_block(blocks, block)
    if count < FEWEST or count > PAIRS:
        return
    members = tl.arange(0, PAIRS)
    live = members < count
    inputs += block * ROOM * WIDTH
    expert = memory + slot.to(tl.int64) * SLOT_BYTES
    rows = tl.arange(0, HALF)[:, None]
    first_exponent = block * (2 * WIDTH + D) + 2 * WIDTH + output
    upper_exponents = _load_exponents(exponents, first_exponent + rows)
    lower_exponents = _load_exponents(exponents, first_exponent + HALF + rows)
    upper = tl.zeros((HALF, PAIRS), tl.float32)
    lower = tl.zeros((HALF, PAIRS), tl.float32)
    for column in range(0, WIDTH, FP8_STEP):
        codes = load_codes(inputs + column, members, WIDTH)
        start, width, place = find_slice(column, WIDTHS, STARTS, FP8_STEP)
        planes = find_rows(expert + start, D, width, output, rows, FORMAT)
        upper = _add_step(upper, planes, place, upper_exponents, codes, FORMAT)
        finish_half()
        planes = find_rows(expert + start, D, width, output + HALF, rows, FORMAT)
        lower = _add_step(lower, planes, place, lower_exponents, codes, FORMAT)
    input_scales = tl.load(scales + block * ROOM + members, live, 0.0)[None, :]
    # Every slice has the same row scales.
    planes = find_rows(expert + STARTS[0], D, WIDTHS[0], output, rows, FORMAT)
    upper = upper * fp8_row_factors(planes, upper_exponents, FORMAT) * input_scales
    planes = find_rows(expert + STARTS[0], D, WIDTHS[0], output + HALF, rows, FORMAT)
    lower = lower * fp8_row_factors(planes, lower_exponents, FORMAT) * input_scales
    out += tl.load(pairs + first + members, live, 0).to(tl.int64)[:, None] * D + output + tl.arange(0, HALF)[None, :]
    tl.store(out, upper.T, live[:, None])
    tl.store(out + HALF, lower.T, live[:, None])
