"""The kernels of `linear` and `gated_linear`.

A program owns ROWS rows of the weights. OUT counts a group's outputs, and BLOCK is the shape that one scale covers.
Runs of ALIKE outputs in a tile share their scales.
ACTIVATION is None unless the product is gated; then a tile's rows alternate between gate and up.
"""

import triton
import triton.language as tl

from gpu_attention.card import await_product
from gpu_attention.dense.activation import activate
from gpu_attention.formats.unpacking import HEADROOM, expand_scales, fp8_operand, load_columns, load_flat


@triton.jit
def split_neighbours(sums: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[tokens, 2n] of alternating gate and up to two of [tokens, n]."""
    return sums.reshape(sums.shape[0], sums.shape[1] // 2, 2).split()


@triton.jit
def tile_rows(
    tile: tl.tensor, group: tl.tensor, PARTS: tl.constexpr, OUT: tl.constexpr, ROWS: tl.constexpr, EVERY: tl.constexpr
) -> tl.tensor:
    """The weights' rows for every so many of a tile's outputs. A tile that overhangs repeats the last output."""
    index = tl.arange(0, ROWS // EVERY)
    outputs = tile * (ROWS // PARTS) + index // PARTS * EVERY
    return (group + index % PARTS) * OUT + tl.minimum(outputs, OUT - 1)


@triton.jit
def _to_every_row(scales: tl.tensor, PARTS: tl.constexpr, EVERY: tl.constexpr) -> tl.tensor:
    RUNS: tl.constexpr = scales.shape[0] // PARTS
    BLOCKS: tl.constexpr = scales.shape[1]
    scales = scales.reshape(RUNS, 1, PARTS, BLOCKS).broadcast_to(RUNS, EVERY, PARTS, BLOCKS)
    return scales.reshape(RUNS * EVERY * PARTS, BLOCKS)


@triton.jit
def store_outputs(
    y: tl.tensor, live: tl.tensor, sums: tl.tensor, tile: tl.tensor, ACTIVATION: tl.constexpr, OUT: tl.constexpr
) -> None:
    if ACTIVATION is not None:
        gate, up = split_neighbours(sums)
        sums = activate(gate, up, ACTIVATION)
    outputs = tile * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    tl.store(y + outputs, sums, live & (outputs < OUT))


@triton.jit
def _dots_of_eight(
    weights: tl.tensor, x: tl.tensor, start: tl.tensor, IN: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """Weights [rows, n, 8] against n runs of eight inputs, evenly spaced over a step."""
    RUNS: tl.constexpr = weights.shape[1]
    index = tl.arange(0, 8 * RUNS)[None, :]
    columns = start + index // 8 * (STEP // RUNS) + index % 8
    inputs = load_columns(x + columns, columns, IN, STEP)
    return tl.sum(weights * inputs.to(tl.float32).reshape(1, RUNS, 8), 2)


@triton.jit
def vector_product(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    y: tl.tensor,
    ACTIVATION: tl.constexpr,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIKE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One token, without tensor cores. A thread reads CHUNK neighbouring weights: 16 with a scale, or else 8."""
    tile = tl.program_id(0)
    group = tl.program_id(1)
    PARTS: tl.constexpr = 1 if ACTIVATION is None else 2
    CHUNKS: tl.constexpr = STEP // CHUNK
    x += group * IN
    values += tile_rows(tile, group, PARTS, OUT, ROWS, 1).to(tl.int64)[:, None] * IN
    if scales is not None:
        scales += tile_rows(tile, group, PARTS, OUT, ROWS, ALIKE)[:, None] // BLOCK[0] * (IN // BLOCK[1])
    sums = tl.zeros((ROWS, CHUNKS), tl.float32)
    for start in tl.static_range(0, IN, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        weights = load_columns(values + columns, columns, IN, STEP).to(tl.float32)
        if scales is None:
            sums += _dots_of_eight(weights.reshape(ROWS, CHUNKS, 8), x, start, IN, STEP)
        else:
            # The inputs are wider, so only in two halves do they reach the thread that holds their weights.
            first, second = weights.reshape(ROWS, CHUNKS, 2, 8).permute(0, 1, 3, 2).split()
            dots = _dots_of_eight(first, x, start, IN, STEP) + _dots_of_eight(second, x + 8, start, IN, STEP)
            chunks = start + tl.arange(0, CHUNKS)[None, :] * CHUNK
            exponents = load_flat(scales + chunks // BLOCK[1], (chunks < IN) | (IN % STEP == 0))
            sums += dots * _to_every_row(expand_scales(exponents), PARTS, ALIKE)
    store_outputs(y + group * OUT, True, tl.sum(sums, 1)[None, :], tile, ACTIVATION, OUT)


@triton.jit
def zero_sums(ROWS: tl.constexpr, TOKENS: tl.constexpr, SPLITS: tl.constexpr) -> tl.tensor:
    """With SPLITS above 1 each warp takes a share of every step's columns, so that a few rows keep a program busy."""
    return tl.zeros((ROWS, TOKENS) if SPLITS == 1 else (SPLITS, ROWS, TOKENS), tl.float32)


@triton.jit
def load_inputs(x: tl.tensor, live: tl.tensor, start: tl.tensor, IN: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    columns = start + tl.arange(0, STEP)[None, :]
    return tl.load(x + columns, live & ((columns < IN) | (IN % STEP == 0)), 0.0)


@triton.jit
def add_product(sums: tl.tensor, weights: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """Of weights [rows, step] and inputs [tokens, step]."""
    PRECISION: tl.constexpr = "ieee" if inputs.dtype == tl.float32 else "tf32x3"  # as exact, on tensor cores
    if weights.dtype == tl.float32:
        inputs = inputs.to(tl.float32)
    # That rounds float16 weights beside bfloat16 inputs. A type that holds both would take several times as long.
    weights = weights.to(inputs.dtype)
    if len(sums.shape) == 2:
        inputs = inputs.T
    else:
        SPLITS: tl.constexpr = sums.shape[0]
        SHARE: tl.constexpr = weights.shape[1] // SPLITS
        weights = weights.reshape(weights.shape[0], SPLITS, SHARE).permute(1, 0, 2)
        inputs = inputs.reshape(inputs.shape[0], SPLITS, SHARE).permute(1, 2, 0)
    return tl.dot(weights, inputs, sums, input_precision=PRECISION)


@triton.jit
def store_tile(
    y: tl.tensor,
    live: tl.tensor,
    sums: tl.tensor,
    factor: tl.tensor,
    tile: tl.tensor,
    ACTIVATION: tl.constexpr,
    OUT: tl.constexpr,
) -> None:
    if len(sums.shape) == 3:
        sums = tl.sum(sums, 0)
    store_outputs(y, live, (sums * factor).T, tile, ACTIVATION, OUT)


@triton.jit(do_not_specialize=["count"])
def matrix_product(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    y: tl.tensor,
    ACTIVATION: tl.constexpr,
    count: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIKE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Weights are the left operand, which tensor cores take from registers, where they are unpacked."""
    tile = tl.program_id(1)
    group = tl.program_id(2)
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    PARTS: tl.constexpr = 1 if ACTIVATION is None else 2
    x += tokens * x_stride + group * IN
    values += tile_rows(tile, group, PARTS, OUT, ROWS, 1).to(tl.int64)[:, None] * IN
    if scales is not None:
        scales += tile_rows(tile, group, PARTS, OUT, ROWS, ALIKE)[:, None] // BLOCK[0] * (IN // BLOCK[1])
    sums = zero_sums(ROWS, TOKENS, SPLITS)
    for start in range(0, IN, STEP):
        inputs = load_inputs(x, tokens < count, start, IN, STEP)
        if scales is None:
            columns = start + tl.arange(0, STEP)[None, :]
            weights = load_columns(values + columns, columns, IN, STEP)
        else:
            pairs = start // 2 + tl.arange(0, STEP // 2)[None, :]
            codes = load_columns(values.to(tl.pointer_type(tl.uint16)) + pairs, pairs, IN // 2, STEP // 2)
            blocks = start // BLOCK[1] + tl.arange(0, (STEP + BLOCK[1] - 1) // BLOCK[1])[None, :]
            exponents = load_columns(scales + blocks, blocks * BLOCK[1], IN, STEP)
            weights = fp8_operand(codes, _to_every_row(exponents, PARTS, ALIKE), inputs.dtype)
        sums = add_product(sums, weights, inputs)
        if values.dtype.element_ty != tl.bfloat16:  # those reach the tensor cores through shared memory
            sums = await_product(sums)
    FACTOR: tl.constexpr = 1.0 if scales is None else HEADROOM
    store_tile(y + tokens * y_stride + group * OUT, tokens < count, sums, FACTOR, tile, ACTIVATION, OUT)
