"""Device code for the two ways to multiply a format's weights. `format.py` says what each gives.

`planes` come from `find_rows`, and `grid` from the format's `grid_on`.
"""

import triton
import triton.language as tl

from gpu_attention.formats.fields import EACH_BYTE, split_four
from gpu_attention.formats.rounding import round_to_int8
from gpu_attention.formats.unpacking import (
    BYTE_FLOAT,
    GROUP,
    OPERAND_RUN,
    byte_as_float,
    in_register,
    load_flat,
    pick_bytes,
)

ROW_SCALE_BYTES = tl.constexpr(4)

# With 0x43 above it, a code below 128 is the bfloat16 128 + code. $3 has the 0x43, and $4 picks two codes.
_SCALE_TWO_CODES = tl.constexpr("""{
.reg .b32 pair, ones;
mov.b32 ones, 0x3F803F80;
prmt.b32 pair, $2, $3, $4;
fma.rn.bf16x2 pair, pair, ones, $5;
fma.rn.bf16x2 pair, pair, $6, $7;
mov.b32 {$0, $1}, pair;
}""")


@triton.jit
def find_rows(
    matrix: tl.tensor, height: tl.tensor, length: tl.tensor, first: tl.tensor, rows: tl.tensor, FORMAT: tl.constexpr
) -> tl.tuple:
    """Where some rows, counted from row `first`, begin in each plane of a matrix [height, length]."""
    planes: tl.tuple = ()
    for plane in tl.static_range(len(FORMAT.planes)):
        row_bytes = length // FORMAT.block * FORMAT.planes[plane]
        planes += (matrix + first * row_bytes + rows * row_bytes,)
        matrix += height * row_bytes
    if FORMAT.has_row_scales:
        planes += (matrix + (first + rows) * ROW_SCALE_BYTES,)
    return planes


@triton.jit
def row_factors(planes: tl.tuple, FORMAT: tl.constexpr) -> tl.tensor:
    """What the rows' sums are to be multiplied by: [rows, 1], or just 1."""
    if FORMAT.has_row_scales:
        # A dense matrix with an odd number of rows may have them between words.
        halves = planes[len(planes) - 1].to(tl.pointer_type(tl.uint16))
        bits = tl.load(halves).to(tl.uint32) | tl.load(halves + 1).to(tl.uint32) << 16
        factors = _as_factors(bits.to(tl.float32, bitcast=True), FORMAT)
    else:
        factors = 1.0
    return factors


@triton.jit
def scale_groups(sums: tl.tensor, planes: tl.tuple, live: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Applies the row scales to what `dots` gave, for groups that belong to several experts."""
    if FORMAT.has_row_scales:
        scales = load_flat(planes[len(planes) - 1].to(tl.pointer_type(tl.float32)), live[None, :])
        sums *= _as_factors(tl.where(live[None, :], scales, 1.0), FORMAT)
    return sums


@triton.jit
def _as_factors(scales: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return 1 / scales if FORMAT.row_scales_divide else scales


@triton.jit
def _unpack(planes: tl.tuple, grid: tl.tensor, groups: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    masked: tl.tuple = ()
    for plane in tl.static_range(len(planes)):
        masked += ((planes[plane], live),)
    return FORMAT.unpack(masked, groups, grid)


@triton.jit
def _interleave(low: tl.tensor, high: tl.tensor) -> tl.tuple:
    return pick_bytes(low, high, 0x5140), pick_bytes(low, high, 0x7362)


@triton.jit
def _exact_weights(unpacked: tl.tuple, WORD: tl.constexpr, byte: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """One weight of each group, in float32."""
    codes, scales, minimums = unpacked
    SPAN: tl.constexpr = WORD * len(scales) // 8
    weights = (byte_as_float(codes[WORD], byte) - (BYTE_FLOAT + FORMAT.offset)) * scales[SPAN]
    if len(minimums) > 0:
        weights -= minimums[SPAN]
    return weights


@triton.jit
def _exact_dots(unpacked: tl.tuple, inputs: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    sums = tl.zeros(unpacked[0][0].shape, tl.float32)
    for byte in range(4):
        for word in tl.static_range(8):
            channel = word // 2 * 8 + word % 2 * 2 + byte // 2 + byte % 2 * 4 if FORMAT.interleaved else 4 * word + byte
            sums += _exact_weights(unpacked, word, byte, FORMAT) * tl.load(inputs + channel, live, 0.0)[None, :]
    return sums


@triton.jit
def _dot_of_four(codes: tl.tensor, inputs: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Unsigned bytes times signed ones, added to `total`."""
    operands = [codes, inputs, total]
    return tl.inline_asm_elementwise("dp4a.u32.s32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, pack=1)


@triton.jit
def _rounded_dots(unpacked: tl.tuple, inputs: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    codes, scales, minimums = unpacked
    rounded, steps = round_to_int8(inputs, live)
    low, high = rounded.split()
    if FORMAT.interleaved:
        low, high = _interleave(low, high)
    halves = split_four(low[None, :, :]), split_four(high[None, :, :])
    WORDS: tl.constexpr = 8 // len(scales)
    sums = tl.zeros(codes[0].shape, tl.float32)
    for span in tl.static_range(len(scales)):
        input_sums = tl.zeros(halves[0][0].shape, tl.int32)  # which all rows share
        for word in tl.static_range(span * WORDS, (span + 1) * WORDS):
            input_sums = _dot_of_four(EACH_BYTE, halves[word % 2][word // 2], input_sums)
        products = -FORMAT.offset * input_sums
        for word in tl.static_range(span * WORDS, (span + 1) * WORDS):
            products = _dot_of_four(codes[word], halves[word % 2][word // 2], products)
        sums = products * scales[span] if span == 0 else sums + products * scales[span]
        if len(minimums) > 0:
            sums -= input_sums * minimums[span]
    return sums * steps[None, :]


@triton.jit
def dots(
    planes: tl.tuple, grid: tl.tensor, groups: tl.tensor, inputs: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    if FORMAT.dots is not None:
        sums = FORMAT.dots(planes, groups, inputs, live)
    else:
        unpacked = _unpack(planes, grid, groups[None, :], live[None, :], FORMAT)
        if inputs.dtype.element_ty == tl.bfloat16:
            sums = _rounded_dots(unpacked, inputs, live, FORMAT)
        else:
            sums = _exact_dots(unpacked, inputs, live, FORMAT)
    return sums


@triton.jit
def multiply_token(
    planes: tl.tuple, grid: tl.tensor, x: tl.tensor, D: tl.constexpr, GROUPS: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Whole rows of D channels against one token: [1, rows]. Each thread takes one of GROUPS groups at a time."""
    factors = row_factors(planes, FORMAT)
    sums = tl.zeros((planes[0].shape[0], GROUPS), tl.float32)
    for start in tl.static_range(0, D // GROUP, GROUPS):
        groups = start + tl.arange(0, GROUPS)
        live = (groups < D // GROUP) | (D // GROUP % GROUPS == 0)
        sums += dots(planes, grid, groups, x + GROUP * groups, live, FORMAT)
    sums = tl.sum(sums, 1)[None, :]
    if FORMAT.has_row_scales:
        sums *= factors.T
    return sums


@triton.jit
def _twice_in_bfloat16(values: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,r", [values], tl.uint32, True, pack=1)


@triton.jit
def _two_weights(
    unpacked: tl.tuple, WORD: tl.constexpr, BYTE: tl.constexpr, DTYPE: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Those of this byte and the next, on a new last axis."""
    codes, scales, minimums = unpacked
    if DTYPE.is_bf16() and FORMAT.offset < 128:
        # This rounds the scale too, which adds far less than the format's own error and halves the work.
        SPAN: tl.constexpr = WORD * len(scales) // 8
        LESS_MIDDLE: tl.constexpr = 0x10001 * (0xC300 + FORMAT.offset + FORMAT.middle)  # −(128 + that code), twice
        scale = _twice_in_bfloat16(scales[SPAN])
        at_middle = 0  # from which weights are counted, since a rounded minimum would shift them all by more
        if len(minimums) > 0:
            at_middle = _twice_in_bfloat16(FORMAT.middle * scales[SPAN] - minimums[SPAN])
        operands = [codes[WORD], in_register(0x43, codes[0]), 0x4140 + 0x0101 * BYTE, LESS_MIDDLE, scale, at_middle]
        first, second = tl.inline_asm_elementwise(
            _SCALE_TWO_CODES, "=h,=h,r,r,r,r,r,r", operands, (tl.bfloat16, tl.bfloat16), is_pure=True, pack=1
        )
    else:
        first = _exact_weights(unpacked, WORD, BYTE, FORMAT).to(DTYPE)
        second = _exact_weights(unpacked, WORD, BYTE + 1, FORMAT).to(DTYPE)
    return tl.join(first, second)


@triton.jit
def _join_four(parts: tl.tuple) -> tl.tensor:
    """On two new last axes, which count the parts in their order."""
    return tl.join(tl.join(parts[0], parts[2]), tl.join(parts[1], parts[3]))


@triton.jit
def _whole_groups(unpacked: tl.tuple, DTYPE: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """[rows, groups, 32]. Channels j and j + 4 are scaled together, since `in_operand_order` makes them neighbours."""
    codes, scales, minimums = unpacked
    if not FORMAT.interleaved:
        interleaved: tl.tuple = ()
        for word in tl.static_range(0, 8, 2):
            interleaved += _interleave(codes[word], codes[word + 1])
        unpacked = interleaved, scales, minimums
    eights: tl.tuple = ()
    for word in tl.static_range(0, 8, 2):
        pairs: tl.tuple = ()
        for pair in tl.static_range(4):
            pairs += (_two_weights(unpacked, word + pair // 2, pair % 2 * 2, DTYPE, FORMAT),)
        eights += (_join_four(pairs),)
    ROWS: tl.constexpr = codes[0].shape[0]
    GROUPS: tl.constexpr = codes[0].shape[1]
    return _join_four(eights).reshape(ROWS, GROUPS, 8, 4).permute(0, 1, 3, 2).reshape(ROWS, GROUPS, GROUP)


@triton.jit
def _unpacked_operand(
    planes: tl.tuple,
    grid: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    STEP: tl.constexpr,
    DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """A thread unpacks whole groups, and threads are dealt the rows and groups as the tensor cores deal them.

    There a warp has 16 rows, of which each thread has two that lie 8 apart, and four threads share a run of channels.
    Where that matches a product's layout, the weights need not move; elsewhere they pass through shared memory.
    """
    ROWS: tl.constexpr = planes[0].shape[0]
    RUN: tl.constexpr = min(STEP, OPERAND_RUN)
    RUNS: tl.constexpr = STEP // RUN
    dealt: tl.tuple = ()
    for plane in tl.static_range(len(planes)):
        rows = planes[plane].reshape(1, ROWS // 16, 2, 8).permute(0, 2, 1, 3)
        dealt += (rows.broadcast_to(RUNS, 2, ROWS // 16, 8).reshape(RUNS * ROWS, 1),)
    runs = tl.arange(0, RUNS * ROWS)[:, None] // ROWS
    groups = start // STEP * (STEP // GROUP) + runs * (RUN // GROUP) + tl.arange(0, RUN // GROUP)[None, :]
    live = tl.full(groups.shape, True, tl.int1) if end is None else groups < end // GROUP
    weights = _whole_groups(_unpack(dealt, grid, groups, live, FORMAT), DTYPE, FORMAT)
    return weights.reshape(RUNS, 2, ROWS // 16, 8, RUN).permute(2, 1, 3, 0, 4).reshape(ROWS, STEP)


@triton.jit
def operand(
    planes: tl.tuple,
    grid: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    STEP: tl.constexpr,
    DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """For 16 rows or more. `start` is a multiple of STEP."""
    if FORMAT.operand is not None:
        weights = FORMAT.operand(planes, start, end, STEP, DTYPE)
    else:
        weights = _unpacked_operand(planes, grid, start, end, STEP, DTYPE, FORMAT)
    return weights
