"""The kernels that multiply many tokens by FP8 weights on the FP8 tensor cores."""

import triton
import triton.language as tl

from gpu_attention.card import is_hopper
from gpu_attention.dense.activation import activate
from gpu_attention.dense.fp8_inputs import FP8_STEP
from gpu_attention.formats.unpacking import expand_scales


@triton.jit
def round_tokens(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, x_stride: tl.tensor, IN: tl.constexpr) -> None:
    """Each token's codes and scale, as `pack_fp8` makes them."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, triton.next_power_of_2(IN))
    values = tl.load(x + token * x_stride + columns, columns < IN, 0.0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(values)), 1e-4)
    exponent = (tl.div_rn(largest, 448.0).to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
    # Infinity gets an infinite scale, and a NaN stays one as a code. So both reach the product.
    rounded = (values * expand_scales(tl.maximum(254 - exponent, 0))).to(tl.float8e4nv)
    scale = expand_scales(exponent)
    tl.store(codes + token * IN + columns, rounded, columns < IN)
    tl.store(scales + token, scale)


@triton.jit
def _load_codes(first: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A step of some rows of a matrix, from the address at which it begins in the first row.

    A thread's rows lie multiples of 32 apart. Added last, those become constants, and take no registers.
    """
    near = first + ((rows % 32)[:, None] * WIDTH + tl.arange(0, FP8_STEP)[None, :])
    return tl.load(near + (rows // 32 * 32)[:, None] * WIDTH)


@triton.jit
def _finish_half() -> None:
    """Between the two products of a step. Hopper's assembler would start the second early, and spill registers for it.

    It moves nothing across this instruction, which only counts an event for profilers.
    """
    if is_hopper():
        tl.inline_asm_elementwise("pmevent 0;", "=r", [], tl.int32, is_pure=False, pack=1)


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
    weights = _load_codes(values + first_row.to(tl.int64) * IN + start, rows, IN)
    scaled_rows = first_row if BLOCK[0] % HALF == 0 else first_row + rows[:, None]
    factors = tl.load(scales + start // BLOCK[1] + scaled_rows // BLOCK[0] * (IN // BLOCK[1]))
    if factors.dtype == tl.uint8:
        factors = expand_scales(factors)
    return sums + tl.dot(weights, inputs.T) * factors  # using the product at once does what `await_product` does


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
        inputs = _load_codes(x + first_token * IN + start, tl.arange(0, TOKENS), IN)
        upper = _add_step(upper, values, scales, output, inputs, start, IN, BLOCK, HALF)
        _finish_half()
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
