"""Reading and writing the rows of `cache_rows` inside a kernel. A row's pointer type tells its format."""

import triton
import triton.language as tl

from gpu_attention.attention import cache_rows
from gpu_attention.attention.operands import computed_once
from gpu_attention.formats import numbers as formats

PART = tl.constexpr(cache_rows.VECTOR_BLOCK)  # the channels of a vector that share a scale, and are read together
_KEY_BLOCK = tl.constexpr(formats.FP4_BLOCK)


@triton.jit
def page_rows(
    pages: tl.tensor, page_stride: int, row_stride: int, lane_table: tl.tensor, numbers: tl.tensor, wanted: tl.tensor,
    PAGE_ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers to a sequence's rows `numbers`. Those that are not `wanted` must not be followed."""
    page = tl.load(lane_table + numbers // PAGE_ROWS, wanted, 0).to(tl.int64)
    return pages + page * page_stride + numbers % PAGE_ROWS * row_stride


@triton.jit
def _tails(starts: tl.tensor, TAIL_BYTES: tl.constexpr) -> tl.tensor:
    return starts.to(tl.pointer_type(tl.float32 if TAIL_BYTES == 4 else tl.bfloat16))


@triton.jit
def write_vector(
    row: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, ROTARY: tl.constexpr, TAIL_BYTES: tl.constexpr
) -> None:
    """x is float32 [1, BLOCK]."""
    BLOCK: tl.constexpr = x.shape[1]
    NOPE: tl.constexpr = WIDTH - ROTARY
    columns = tl.arange(0, BLOCK)[None, :]
    if row.dtype.element_ty == tl.uint8:
        tl.store(_tails(row + NOPE, TAIL_BYTES) + (columns - NOPE), x, (columns >= NOPE) & (columns < WIDTH))
        scaled, exponents = scaled_blocks(x, PART, 1e-4, 448.0)
        tl.store(row + columns, scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True), columns < NOPE)
        blocks = tl.arange(0, BLOCK // PART)[None, :]
        tl.store(row + NOPE + ROTARY * TAIL_BYTES + blocks, exponents.to(tl.uint8), blocks < NOPE // PART)
    else:
        tl.store(row + columns, x, columns < WIDTH)


@triton.jit
def fetch_vectors(
    rows: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr, ROTARY: tl.constexpr, TAIL_BYTES: tl.constexpr
) -> tl.tuple:
    """Start to read rows, for `unpack_vectors`: their parts as stored, and those parts' scales if they are packed."""
    NOPE: tl.constexpr = WIDTH - ROTARY
    rows = rows[:, None]
    wanted = wanted[:, None]
    exponents: tl.tuple = ()
    if rows.dtype.element_ty == tl.uint8:
        tails = tl.multiple_of(_tails(rows + NOPE, TAIL_BYTES), (16, 16))
        parts = load_parts(rows, tails, wanted, WIDTH, ROTARY)
        for part in tl.static_range(len(parts) - 1):
            exponents += (tl.load(rows + NOPE + ROTARY * TAIL_BYTES + part, wanted, 0),)
    else:
        parts = load_parts(rows, rows + NOPE, wanted, WIDTH, ROTARY)
    return parts, exponents


@triton.jit
def unpack_vectors(parts: tl.tuple, exponents: tl.tuple, TYPE: tl.constexpr) -> tl.tuple:
    vectors: tl.tuple = ()
    for part in tl.static_range(len(parts)):
        if part < len(exponents):
            values = parts[part].to(tl.float8e4nv, bitcast=True).to(TYPE) * power_of_two(exponents[part]).to(TYPE)
        else:
            values = parts[part].to(tl.float32).to(TYPE)
        vectors += (computed_once(values),)
    return vectors


@triton.jit
def load_parts(
    rows: tl.tensor, tails: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr, ROTARY: tl.constexpr
) -> tl.tuple:
    """Vectors at rows [n, 1], as parts [n, PART] padded with zeros. The last part is the rotary tail."""
    columns = tl.arange(0, PART)[None, :]
    parts: tl.tuple = ()
    for first in tl.static_range(0, WIDTH - ROTARY, PART):
        parts += (tl.load(rows + first + columns, wanted & (columns < WIDTH - ROTARY - first), 0),)
    parts += (tl.load(tails + columns, wanted & (columns < ROTARY), 0),)
    return parts


@triton.jit
def write_key(row: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, HADAMARD: tl.constexpr = True) -> None:
    """x is float32 [1, BLOCK], and zero past WIDTH."""
    BLOCK: tl.constexpr = x.shape[1]
    if row.dtype.element_ty == tl.uint8:
        codes, exponents = _key_codes(x, HADAMARD)
        even, odd = tl.split(tl.reshape(codes, (BLOCK // 2, 2)))
        places = tl.arange(0, BLOCK // 2)
        tl.store(row + places, (even | (odd << 4)).to(tl.uint8), places < WIDTH // 2)
        tl.store(row + WIDTH // 2 + tl.arange(0, BLOCK // _KEY_BLOCK)[None, :], exponents.to(tl.uint8))
    else:
        columns = tl.arange(0, BLOCK)[None, :]
        tl.store(row + columns, x, columns < WIDTH)


@triton.jit
def read_keys(rows: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """[rows, BLOCK], padded with zeros. Packed keys come as bfloat16, in which they are exact."""
    rows = rows[:, None]
    wanted = wanted[:, None]
    if rows.dtype.element_ty == tl.uint8:
        rows = rows.to(tl.pointer_type(tl.int32))
        places = tl.arange(0, BLOCK // 8)[None, :]
        words = tl.load(rows + places, wanted if WIDTH == BLOCK else wanted & (places < WIDTH // 8), 0)
        exponents = tl.load(rows + WIDTH // 8, wanted, 0) >> (places // (_KEY_BLOCK // 8) * 8)
        words = tl.interleave(words << 16, words)
        words = tl.interleave(words << 8, words)
        words = tl.interleave(words << 4, words)
        keys = computed_once(_scaled_fp4(words, power_of_two(exponents & 255)).to(tl.bfloat16))
    else:
        columns = tl.arange(0, BLOCK)[None, :]
        keys = tl.load(rows + columns, wanted & (columns < WIDTH), 0.0)
    return keys


@triton.jit
def rounded_like_keys(x: tl.tensor, HADAMARD: tl.constexpr) -> tl.tensor:
    """What float32 x [rows, width] would be after being stored as packed keys."""
    codes, exponents = _key_codes(x, HADAMARD)
    return _scaled_fp4(codes << 28, power_of_two(exponents))


@triton.jit
def _key_codes(x: tl.tensor, HADAMARD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if HADAMARD:
        x = _hadamard(x)
    scaled, exponents = scaled_blocks(x, _KEY_BLOCK, 6 * 2.0**-126, 6.0)
    return nearest_fp4(scaled), exponents


@triton.jit
def nearest_fp4(x: tl.tensor) -> tl.tensor:
    """The codes, as int32, of float32 values within ±6."""
    size = tl.abs(x)
    steps = tl.where(size < 2, 2 * size, tl.where(size < 4, size, size * 0.5))
    # A sum with 2^23 is rounded to a whole number, ties to even, which is then in the lowest bits.
    codes = ((steps + 8388608.0).to(tl.int32, bitcast=True) + tl.where(size < 2, 0, tl.where(size < 4, 2, 4))) & 7
    return codes | tl.where(x < 0, 8, 0)


@triton.jit
def _scaled_fp4(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The FP4 values in the top nibbles of words [rows, width], in equal blocks under scales [rows, blocks]."""
    # In a float32's sign, lowest exponent bits and highest mantissa bit, a code means its value × 2^-126.
    values = ((words >> 6) & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126
    values = tl.reshape(values, (scales.shape[0], scales.shape[1], words.shape[1] // scales.shape[1]))
    return tl.reshape(values * scales[:, :, None], words.shape)


@triton.jit
def _hadamard(x: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    for stage in tl.static_range(16):
        if 2**stage < WIDTH:
            a, b = tl.split(tl.reshape(x, (ROWS, WIDTH // 2, 2)))
            x = tl.reshape(tl.permute(tl.join(a + b, a - b), (0, 2, 1)), (ROWS, WIDTH))
    return x * WIDTH**-0.5


@triton.jit
def scaled_blocks(
    x: tl.tensor, SIZE: tl.constexpr, LEAST: tl.constexpr, LARGEST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """x [rows, width] brought within LARGEST by a power of two for each block, and those powers' E8M0 codes."""
    blocks = tl.reshape(x, (x.shape[0], x.shape[1] // SIZE, SIZE))
    largest = tl.maximum(tl.max(tl.abs(blocks), 2), LEAST)
    # The difference of two floats' bits is the logarithm of their ratio, exact where that is a whole number.
    limit = tl.full((), LARGEST, tl.float32).to(tl.int32, bitcast=True)
    exponents = ((largest.to(tl.int32, bitcast=True) - limit + 0x7FFFFF) >> 23) + 127
    return tl.reshape(blocks * power_of_two(254 - exponents)[:, :, None], x.shape), exponents


@triton.jit
def power_of_two(exponents: tl.tensor) -> tl.tensor:
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
