"""The kernels that multiply many tokens by FP8 weights on the FP8 tensor cores."""

import triton
import triton.language as tl

from gpu_attention.dense.activation import activate
from gpu_attention.formats.fp8_inputs import FP8_STEP, add_fp8_product, finish_half, load_codes, round_token
from gpu_attention.formats.unpacking import expand_scales


@triton.jit
def round_tokens(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, x_stride: tl.tensor, IN: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    rounded, scale = round_token(x + token * x_stride, IN)
    columns = tl.arange(0, rounded.numel)
    tl.store(codes + token * IN + columns, rounded, columns < IN)
    tl.store(scales + token, scale)


@triton.jit
def _add_step(
    sums: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    first_row: tl.tensor,
    inputs: tl.tensor,
    start: tl.tensor,
    IN: tl.constexpr,
    BLOCK: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    rows = tl.arange(0, HALF)
    weights = load_codes(values + first_row.to(tl.int64) * IN + start, rows, IN)
    scaled_rows = first_row if BLOCK[0] % HALF == 0 else first_row + rows[:, None]
    factors = tl.load(scales + start // BLOCK[1] + scaled_rows // BLOCK[0] * (IN // BLOCK[1]))
    if factors.dtype == tl.uint8:
        factors = expand_scales(factors)
    return add_fp8_product(sums, weights, factors, inputs)


@triton.jit(do_not_specialize=["count"])
def fp8_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    y: tl.tensor,
    ACTIVATION: tl.constexpr,
    count: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """The weights and `x` are whole tiles. What comes of the tokens from `count` on is never stored.

    A tile's rows go in two halves, gate and up if it is gated. The registers hold only one half's partial sums.
    """
    HALF: tl.constexpr = ROWS // 2
    first_token = tl.program_id(0).to(tl.int64) * TOKENS
    output = tl.program_id(1) * (ROWS if ACTIVATION is None else HALF)
    lower_row = output + (HALF if ACTIVATION is None else OUT)
    upper = tl.zeros((HALF, TOKENS), tl.float32)
    lower = tl.zeros((HALF, TOKENS), tl.float32)
    for start in range(0, IN, FP8_STEP):
        inputs = load_codes(x + first_token * IN + start, tl.arange(0, TOKENS), IN)
        upper = _add_step(upper, values, scales, output, inputs, start, IN, BLOCK, HALF)
        finish_half()
        lower = _add_step(lower, values, scales, lower_row, inputs, start, IN, BLOCK, HALF)
    tokens = first_token + tl.arange(0, TOKENS)
    factors = tl.load(x_scales + tokens)[None, :]
    live = (tokens < count)[:, None]
    y += tokens[:, None] * OUT + output + tl.arange(0, HALF)[None, :]
    if ACTIVATION is None:
        tl.store(y, (upper * factors).T, live)
        tl.store(y + HALF, (lower * factors).T, live)
    else:
        tl.store(y, activate(upper * factors, lower * factors, ACTIVATION).T, live)
