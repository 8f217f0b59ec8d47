"""Reading and writing the rows of `scaled_rows` inside a kernel. A row's pointer type tells whether it is packed.

Rows are read in parts of PART channels, padded with zeros. `fetch_…` starts the loads, and `unpack_…` uses them.
"""

import triton
import triton.language as tl

from gpu_attention.attention import scaled_rows
from gpu_attention.attention.operands import computed_once
from gpu_attention.attention.row_codec import PART, nearest_fp4, power_of_two, scaled_blocks

_WINDOW_BLOCK = tl.constexpr(scaled_rows.WINDOW_BLOCK)
_ENTRY_BLOCK = tl.constexpr(scaled_rows.ENTRY_BLOCK)


@triton.jit
def write_fp8_row(row: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr) -> None:
    """x is float32 [1, BLOCK]."""
    columns = tl.arange(0, x.shape[1])[None, :]
    if row.dtype.element_ty == tl.uint8:
        scaled, exponents = scaled_blocks(x, _WINDOW_BLOCK, 1e-4, 448.0)
        tl.store(row + columns, scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True), columns < WIDTH)
        blocks = tl.arange(0, x.shape[1] // _WINDOW_BLOCK)[None, :]
        tl.store(row + WIDTH + blocks, exponents.to(tl.uint8), blocks < WIDTH // _WINDOW_BLOCK)
    else:
        tl.store(row + columns, x, columns < WIDTH)


@triton.jit
def write_fp4_row(row: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr) -> None:
    """x is float32 [1, BLOCK]."""
    BLOCK: tl.constexpr = x.shape[1]
    if row.dtype.element_ty == tl.uint8:
        values = tl.reshape(x, (BLOCK // _ENTRY_BLOCK, _ENTRY_BLOCK))
        sixths = tl.math.div_rn(tl.max(tl.abs(values), 1), 6.0)
        scales = tl.minimum(tl.maximum(sixths, 2.0**-9), 448.0).to(tl.float8e4nv)
        scaled = tl.math.div_rn(values, scales.to(tl.float32)[:, None])
        codes = tl.reshape(nearest_fp4(tl.minimum(tl.maximum(scaled, -6.0), 6.0)), (BLOCK // 8, 8))
        channels = tl.arange(0, 8)[None, :]
        words = tl.sum(codes << (channels % 2 * 16 + channels // 2 * 4), 1)
        places = tl.arange(0, BLOCK // 8)
        tl.store(row.to(tl.pointer_type(tl.int32)) + places, words, places < WIDTH // 8)
        blocks = tl.arange(0, BLOCK // _ENTRY_BLOCK)
        tl.store(row + WIDTH // 2 + blocks, scales.to(tl.uint8, bitcast=True), blocks < WIDTH // _ENTRY_BLOCK)
    else:
        columns = tl.arange(0, BLOCK)[None, :]
        tl.store(row + columns, x, columns < WIDTH)


@triton.jit
def load_in_parts(rows: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """WIDTH elements from each of rows [n], as parts [n, SIZE]."""
    columns = tl.arange(0, SIZE)[None, :]
    parts: tl.tuple = ()
    for first in tl.static_range(0, WIDTH, SIZE):
        inside = wanted[:, None] if first + SIZE <= WIDTH else wanted[:, None] & (columns < WIDTH - first)
        parts += (tl.load(rows[:, None] + first + columns, inside, 0),)
    return parts


@triton.jit
def _load_scales(rows: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr, TYPE: tl.constexpr) -> tl.tuple:
    """Each part's scales, which fill one integer of this type."""
    rows = rows.to(tl.pointer_type(TYPE))[:, None]
    scales: tl.tuple = ()
    for first in tl.static_range(0, WIDTH, PART):
        scales += (tl.load(rows + first // PART, wanted[:, None], 0),)
    return scales


@triton.jit
def fetch_fp8_rows(rows: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tuple, tl.tuple]:
    scales: tl.tuple = ()
    if rows.dtype.element_ty == tl.uint8:
        scales = _load_scales(rows + WIDTH, wanted, WIDTH, tl.uint16)
    return load_in_parts(rows, wanted, WIDTH, PART), scales


@triton.jit
def unpack_fp8_rows(parts: tl.tuple, scales: tl.tuple, WIDTH: tl.constexpr, TYPE: tl.constexpr) -> tl.tuple:
    is_first_block = tl.arange(0, PART)[None, :] < _WINDOW_BLOCK
    vectors: tl.tuple = ()
    for part in tl.static_range(len(parts)):
        if len(scales) > 0:
            factors = power_of_two(scales[part] & 255).to(TYPE)
            if (part + 1) * PART <= WIDTH:  # or else the other byte is padding
                factors = tl.where(is_first_block, factors, power_of_two(scales[part] >> 8).to(TYPE))
            values = parts[part].to(tl.float8e4nv, bitcast=True).to(TYPE) * factors
        else:
            values = parts[part].to(TYPE)
        vectors += (computed_once(values),)
    return vectors


@triton.jit
def fetch_fp4_rows(rows: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tuple, tl.tuple]:
    scales: tl.tuple = ()
    if rows.dtype.element_ty == tl.uint8:
        scales = _load_scales(rows + WIDTH // 2, wanted, WIDTH, tl.int32)
        parts = load_in_parts(tl.multiple_of(rows.to(tl.pointer_type(tl.int32)), 16), wanted, WIDTH // 8, PART // 8)
    else:
        parts = load_in_parts(rows, wanted, WIDTH, PART)
    return parts, scales


@triton.jit
def unpack_fp4_rows(parts: tl.tuple, scales: tl.tuple, WIDTH: tl.constexpr, TYPE: tl.constexpr) -> tl.tuple:
    vectors: tl.tuple = ()
    for part in tl.static_range(len(parts)):
        if len(scales) > 0:
            own = scales[part] if (part + 1) * PART <= WIDTH else scales[part] & 0xFFFF  # the rest is padding
            values = _scaled_fp4(parts[part], own)
        else:
            values = parts[part]
        vectors += (computed_once(values.to(TYPE)),)
    return vectors


@triton.jit
def _scaled_fp4(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Codes [n, PART / 8] under a word of four scales [n, 1] to float16 [n, PART], in which all products are exact."""
    shifts = tl.arange(0, PART // 8)[None, :] // (_ENTRY_BLOCK // 8) * 8
    # FP8 holds a scale's sign, exponent and mantissa one place to the left of float16, which then means 2^-8 of it.
    factors = ((scales >> shifts & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True) * 256.0
    for _ in tl.static_range(3):
        factors = tl.interleave(factors, factors)
    words = tl.interleave(words << 8, words)
    words = tl.interleave(words << 4, words)
    # In a float16's sign, lowest exponent bits and highest mantissa bit, a code means its value × 2^-14.
    pairs = (words & -0x7FFF8000) | (words >> 3 & 0x0E000E00)
    values = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
    return values * 16384.0 * factors
