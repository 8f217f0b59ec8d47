"""Experts for a single token, in two launches and without tensor cores. A thread takes whole blocks of 32 channels."""

import triton
import triton.language as tl

from gpu_attention.dense.linear_kernels import swiglu_of_neighbours
from gpu_attention.experts.slot_layout import DOWN, GATE, find_matrix, find_slice
from gpu_attention.formats.unpacking import expand_scales, load_flat

# Eight codes against eight int8 values. prmt looks up twice the magnitude, and gives 0 where a code's sign bit is set;
# flipping the sign bits picks out the negative weights instead. The table takes in the sign bit of $4, which is 0,
# because a plain constant is moved into a register again before each look-up.
_DOT_OF_EIGHT = tl.constexpr("""{
.reg .b32 table, flipped, w, plus, minus;
shr.u32 table, $4, 31;
or.b32 table, table, 0x03020100;
xor.b32 flipped, $1, 0x88888888;
prmt.b32 w, table, 0x0C080604, $1;      dp4a.s32.s32 plus, w, $2, 0;
prmt.b32 w, table, 0x0C080604, flipped; dp4a.s32.s32 minus, w, $2, 0;
shr.u32 w, $1, 16;      prmt.b32 w, table, 0x0C080604, w; dp4a.s32.s32 plus, w, $3, plus;
shr.u32 w, flipped, 16; prmt.b32 w, table, 0x0C080604, w; dp4a.s32.s32 minus, w, $3, minus;
sub.s32 $0, plus, minus;
}""")


@triton.jit
def _rounded_dots(words: tl.tensor, inputs: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Twice the dot products, with each block of inputs rounded to int8."""
    # Four loads of eight values leave a whole block in the thread that holds its weights.
    at = inputs[:, None] + tl.arange(0, 8)[None, :]
    first, second = tl.load(at, live[:, None], 0.0), tl.load(at + 8, live[:, None], 0.0)
    third, fourth = tl.load(at + 16, live[:, None], 0.0), tl.load(at + 24, live[:, None], 0.0)
    values = tl.join(tl.join(first, third), tl.join(second, fourth)).to(tl.float32)
    values = values.reshape(inputs.numel, 2, 4, 4)  # [block, half, byte, word]
    # As integers a NaN is the largest size, so it reaches the result.
    sizes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    step = tl.max(tl.max(tl.max(sizes, 3), 2), 1).to(tl.float32, bitcast=True) * (1 / 127)
    # Adding 1.5 × 2^23 leaves the rounded integer in the low bits.
    rounded = tl.fma(values, 1 / tl.maximum(step, 1e-30)[:, None, None, None], 12582912.0).to(tl.int32, bitcast=True)
    even, odd = rounded.permute(0, 3, 1, 2).reshape(inputs.numel, 4, 2, 2, 2).split()
    low, high = _pack(*_pack(even, odd, 0x40).split(), 0x5410).split()
    operands = [words, low[None, :, :], high[None, :, :], step.to(tl.int32, bitcast=True)[None, :, None]]
    dots = tl.inline_asm_elementwise(_DOT_OF_EIGHT, "=r,r,r,r,r", operands, tl.int32, is_pure=True, pack=1)
    return tl.sum(dots, 2) * step[None, :]


@triton.jit
def _pack(low: tl.tensor, high: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, BYTES], tl.int32, True, 1)


@triton.jit
def _exact_dots(words: tl.tensor, inputs: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Twice the dot products."""
    sums = tl.zeros(words.shape, tl.float32)
    for nibble in range(8):
        codes = words >> 4 * nibble
        doubled = ((0xC8643210 >> 4 * (codes & 7)) & 15).to(tl.float32)
        values = tl.load(inputs[:, None] + 8 * tl.arange(0, 4)[None, :] + nibble, live[:, None], 0.0)
        sums += tl.where((codes & 8) != 0, -doubled, doubled) * values[None, :, :]
    return tl.sum(sums, 2)


@triton.jit
def _block_products(
    words: tl.tensor, scales: tl.tensor, rows: tl.tensor, inputs: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """[rows, blocks] products. The pointers are [blocks], and `rows` counts the blocks from there to each row."""
    pointers = (words[None, :] + 4 * rows)[:, :, None] + tl.arange(0, 4)[None, None, :]
    codes, exponents = load_flat(pointers, live[None, :, None], 4), load_flat(scales[None, :] + rows, live[None, :])
    if inputs.dtype.element_ty == tl.bfloat16:
        dots = _rounded_dots(codes, inputs, live)
    else:
        dots = _exact_dots(codes, inputs, live)
    return dots * expand_scales(exponents)


@triton.jit(do_not_specialize_on_alignment=["places", "weights"])
def token_gate_up(
    x: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    activations: tl.tensor,
    limit: tl.tensor,
    memory: tl.tensor,
    SLOT_BYTES: tl.constexpr,
    D: tl.constexpr,
    WIDTHS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    column, choice = tl.program_id(0) * (ROWS // 2), tl.program_id(1)
    slot, weight = tl.load(places + choice), tl.load(weights + choice)
    if slot < 0:
        return
    before, width, first = find_slice(column, WIDTHS, 32)
    words, scales = find_matrix(memory + slot.to(tl.int64) * SLOT_BYTES, before, width, D, GATE)
    index = tl.arange(0, ROWS)[:, None]
    rows = (index % 2 * width + index // 2) * (D // 32)
    sums = tl.zeros((ROWS, BLOCKS), tl.float32)
    for start in tl.static_range(0, D // 32, BLOCKS):
        blocks = start + tl.arange(0, BLOCKS)
        live = (blocks < D // 32) | (D // 32 % BLOCKS == 0)
        at = first * (D // 32) + blocks
        sums += _block_products(words + 4 * at, scales + at, rows, x + 32 * blocks, live)
    values = swiglu_of_neighbours(tl.sum(sums, 1)[None, :] * 0.5, limit) * weight
    tl.store(activations + choice * WIDTH + column + tl.arange(0, ROWS // 2)[None, :], values)


@triton.jit(do_not_specialize_on_alignment=["places"])
def token_down(
    activations: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    memory: tl.tensor,
    SLOT_BYTES: tl.constexpr,
    D: tl.constexpr,
    WIDTHS: tl.constexpr,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """All the experts' activations form one long input, so that their sum needs no launch of its own."""
    first, rows = tl.program_id(0) * ROWS, tl.arange(0, ROWS)
    earlier = tl.load(out + first + rows)
    chosen: tl.tuple = ()
    for choice in tl.static_range(K):
        chosen += (tl.load(places + choice),)
    sums = tl.zeros((ROWS, BLOCKS), tl.float32)
    for start in range(0, K * WIDTH, 32 * BLOCKS):
        columns = start + 32 * tl.arange(0, BLOCKS)
        slots, any_slot = tl.full((BLOCKS,), -1, tl.int32), False
        for choice in tl.static_range(K):
            slots = tl.where(columns // WIDTH == choice, chosen[choice], slots)
            any_slot |= (chosen[choice] >= 0) & (start // WIDTH <= choice) & (choice * WIDTH < start + 32 * BLOCKS)
        if any_slot:
            before, width, column = find_slice(columns % WIDTH, WIDTHS, 32)
            words, scales = find_matrix(memory + slots.to(tl.int64) * SLOT_BYTES, before, width, D, DOWN)
            at, row_blocks = (first * width + column) // 32, rows[:, None] * (width // 32)[None, :]
            sums += _block_products(words + 4 * at, scales + at, row_blocks, activations + columns, slots >= 0)
    tl.store(out + first + rows, earlier + tl.sum(sums, 1) * 0.5)
