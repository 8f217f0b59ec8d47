"""Device code that makes an expert's weights operands of the FP8 tensor cores, for the formats in `FP8_FORMATS`.

FP8 weights are taken as they are. MXFP4's get one scale for each row, the largest of its blocks that are not all zeros,
and the rest of a block's scale goes into its codes. That is exact for blocks down to 2^-14 of the row's scale. A weight
of a smaller block is off by at most 2^-15 of the row's largest, where rounding an input costs up to 2^-4.
"""

import triton
import triton.language as tl

from gpu_attention.formats.format import GpuFormat
from gpu_attention.formats.fp8 import FP8_BLOCK, FP8_ROW
from gpu_attention.formats.fp8_inputs import FP8_STEP
from gpu_attention.formats.mxfp4 import MXFP4
from gpu_attention.formats.products import row_factors
from gpu_attention.formats.unpacking import GROUP, expand_scales, load_step, pick_bytes

FP8_FORMATS = MXFP4, FP8_BLOCK, FP8_ROW

_GAIN = tl.constexpr(6)  # the largest FP4 value times 2^6 is still an E4M3
_EXACT_SPAN = tl.constexpr(14)  # and the smallest times 2^(6 - 14)
_FLOAT16_BIAS = tl.constexpr(15)

# The eight FP4 magnitudes times a float16 factor, which $2 holds twice, as E4M3 bytes in two words.
_MAGNITUDES = tl.constexpr("""{
.reg .b32 pair;
.reg .b16 low, high;
mov.b32 pair, 0x38000000; mul.rn.f16x2 pair, pair, $2; cvt.rn.satfinite.e4m3x2.f16x2 low, pair;
mov.b32 pair, 0x3E003C00; mul.rn.f16x2 pair, pair, $2; cvt.rn.satfinite.e4m3x2.f16x2 high, pair;
mov.b32 $0, {low, high};
mov.b32 pair, 0x42004000; mul.rn.f16x2 pair, pair, $2; cvt.rn.satfinite.e4m3x2.f16x2 low, pair;
mov.b32 pair, 0x46004400; mul.rn.f16x2 pair, pair, $2; cvt.rn.satfinite.e4m3x2.f16x2 high, pair;
mov.b32 $1, {low, high};
}""")


@triton.constexpr_function
def _is_fp4(weight_format: GpuFormat) -> bool:
    return weight_format.name == "MXFP4"


@triton.jit
def _largest_in_use(slices: tl.tuple, LENGTHS: tl.constexpr) -> tl.tensor:
    """Reads all codes, since a block of zeros may have any exponent."""
    ROWS: tl.constexpr = slices[0][0].shape[0]
    largest = tl.zeros((ROWS, FP8_STEP // GROUP), tl.int32)
    for index in tl.static_range(len(LENGTHS)):
        for start in range(0, LENGTHS[index], FP8_STEP):
            words = load_step(slices[index][0], start, None, FP8_STEP, tl.uint32, CHANNELS=8)
            in_use = tl.max((words & 0x77777777).reshape(ROWS, FP8_STEP // GROUP, 4), 2) > 0
            exponents = load_step(slices[index][1], start, None, FP8_STEP, tl.uint8, CHANNELS=GROUP)
            largest = tl.maximum(largest, tl.where(in_use, exponents.to(tl.int32), 0))
    return tl.max(largest, 1)


@triton.jit
def row_exponents(slices: tl.tuple, LENGTHS: tl.constexpr) -> tl.tensor:
    """Those of MXFP4's scale for each row. The rows may lie in slices, each with its planes and its length."""
    ROWS: tl.constexpr = slices[0][0].shape[0]
    largest = tl.zeros((ROWS,), tl.int32)
    smallest = tl.full((ROWS,), 255, tl.int32)
    for index in tl.static_range(len(LENGTHS)):
        blocks = tl.arange(0, triton.next_power_of_2(LENGTHS[index] // GROUP))[None, :]
        exists = blocks < LENGTHS[index] // GROUP
        exponents = tl.load(slices[index][1] + blocks, exists, 0).to(tl.int32)
        largest = tl.maximum(largest, tl.max(exponents, 1))
        smallest = tl.minimum(smallest, tl.min(tl.where(exists, exponents, 255), 1))
    if tl.max(largest - smallest) > _EXACT_SPAN:
        largest = _largest_in_use(slices, LENGTHS)
    return largest


@triton.jit
def _load_exponents(rows: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Twice over, since Triton fetches ahead only what gives each thread a whole word."""
    blocks = start // FP8_STEP * 4 + tl.arange(0, 8)[None, :] % 4
    exponents, _ = tl.load(rows + blocks).reshape(rows.shape[0], 2, 4).permute(0, 2, 1).split()
    return exponents.to(tl.int32)


@triton.jit
def _as_fp8(words: tl.tensor) -> tl.tensor:
    """Their bytes, on two new last axes."""
    even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
    odd = tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8))
    return tl.join(even, odd).to(tl.float8e4nv, bitcast=True)


@triton.jit
def _fp4_as_fp8(planes: tl.tuple, start: tl.tensor, largest: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = planes[0].shape[0]
    words = load_step(planes[0], start, None, FP8_STEP, tl.uint32, CHANNELS=8).reshape(ROWS, FP8_STEP // GROUP, 4)
    exponents = _load_exponents(planes[1], start)
    TOP: tl.constexpr = _FLOAT16_BIAS + _GAIN
    factors = tl.maximum(tl.minimum(exponents + (TOP - largest), TOP), 0)[:, :, None] * 0x04000400
    small, large = tl.inline_asm_elementwise(_MAGNITUDES, "=r,=r,r", [factors], (tl.uint32, tl.uint32), True, pack=1)
    # A code's low bits look up its magnitude. Its sign is already the top bit of a byte, of `words` or of `moved`.
    choices = words & 0x77777777
    moved = words << 4
    first = pick_bytes(small, large, choices) | pick_bytes(moved, words, 0x5140) & 0x80808080
    second = pick_bytes(small, large, choices >> 16) | pick_bytes(moved, words, 0x7362) & 0x80808080
    # From [row, block, word, half, pair, byte] to the order of `in_fp8_order`.
    return _as_fp8(tl.join(first, second)).permute(0, 2, 3, 1, 4, 5).reshape(ROWS, FP8_STEP)


@triton.jit
def fp8_step(planes: tl.tuple, start: tl.tensor, exponents: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """The weights and scales that `add_fp8_product` takes, from channel `start` on. `exponents` are the rows'."""
    if _is_fp4(FORMAT):
        weights = _fp4_as_fp8(planes, start, exponents)
        scales = 2.0**-_GAIN
    else:
        weights = load_step(planes[0], start, None, FP8_STEP, tl.float8e4nv, CHANNELS=1)
        if FORMAT.has_row_scales:
            scales = 1.0
        else:
            scales = load_step(planes[1], start, None, FP8_STEP, tl.float32, CHANNELS=FORMAT.block)
    return weights, scales


@triton.jit
def fp8_row_factors(planes: tl.tuple, exponents: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """What the sums of all steps are to be multiplied by."""
    return expand_scales(exponents) if _is_fp4(FORMAT) else row_factors(planes, FORMAT)


@triton.jit
def in_fp8_order(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """A token's, as the format's operands have their channels.

    The tensor cores deal a row's columns to four lanes, four at a time. Each lane fills its own from one FP4 block.
    """
    if _is_fp4(FORMAT):
        codes = codes.reshape(codes.numel // FP8_STEP, 4, 8, 4).permute(0, 2, 1, 3).reshape(codes.numel)
    return codes
