"""The kernels of a `QuantizedMatrix` [HEIGHT, IN], for any format. Their tiles are those of `linear_kernels.py`."""

import triton
import triton.language as tl

from gpu_attention.card import await_product
from gpu_attention.dense.linear_kernels import add_product, load_inputs, store_outputs, store_tile, tile_rows, zero_sums
from gpu_attention.formats.products import find_rows, multiply_token, operand, row_factors


@triton.jit
def quantized_vector_product(
    x: tl.tensor,
    memory: tl.tensor,
    grid: tl.tensor,
    y: tl.tensor,
    ACTIVATION: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    HEIGHT: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    group = tl.program_id(1)
    PARTS: tl.constexpr = 1 if ACTIVATION is None else 2
    if OUT * PARTS % ROWS == 0:  # then each row lies a constant from the first, which saves working out its addresses
        first = tile * (ROWS // PARTS) + group * OUT
        rows = tile_rows(0, 0, PARTS, OUT, ROWS, 1)
    else:
        first = tile * 0
        rows = tile_rows(tile, group, PARTS, OUT, ROWS, 1)
    planes = find_rows(memory, HEIGHT, IN, first.to(tl.int64), rows.to(tl.int64)[:, None], FORMAT)
    sums = multiply_token(planes, grid, x + group * IN, IN, GROUPS, FORMAT)
    store_outputs(y + group * OUT, True, sums, tile, ACTIVATION, OUT)


@triton.jit(do_not_specialize=["count"])
def quantized_matrix_product(
    x: tl.tensor,
    memory: tl.tensor,
    grid: tl.tensor,
    y: tl.tensor,
    ACTIVATION: tl.constexpr,
    count: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    HEIGHT: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    tile = tl.program_id(1)
    group = tl.program_id(2)
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    PARTS: tl.constexpr = 1 if ACTIVATION is None else 2
    END: tl.constexpr = None if IN % STEP == 0 else IN
    x += tokens * x_stride + group * IN
    planes = find_rows(memory, HEIGHT, IN, 0, tile_rows(tile, group, PARTS, OUT, ROWS, 1).to(tl.int64)[:, None], FORMAT)
    factors = FORMAT.headroom * row_factors(planes, FORMAT)
    sums = zero_sums(ROWS, TOKENS, SPLITS)
    for start in range(0, IN, STEP):
        inputs = load_inputs(x, tokens < count, start, IN, STEP)
        sums = await_product(add_product(sums, operand(planes, grid, start, END, STEP, inputs.dtype, FORMAT), inputs))
    store_tile(y + tokens * y_stride + group * OUT, tokens < count, sums, factors, tile, ACTIVATION, OUT)


@triton.jit(do_not_specialize=["count", "height"], do_not_specialize_on_alignment=["ids"])
def expand_rows(
    ids: tl.tensor,
    memory: tl.tensor,
    grid: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The shape is no constant, so that all matrices of a format share one compilation."""
    places = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    start = tl.program_id(1) * STEP
    rows = tl.load(ids + places, places < count, 0).to(tl.int64)
    planes = find_rows(memory, height.to(tl.int64), width, 0, rows, FORMAT)
    weights = (
        operand(planes, grid, start, width, STEP, tl.float32, FORMAT) * FORMAT.headroom * row_factors(planes, FORMAT)
    )
    columns = start + tl.arange(0, STEP)[None, :]
    tl.store(out + places * width + columns, weights, (places < count) & (columns < width))
