"""Q8_0: 32 signed bytes that share a float16 scale. `format.py` says what each function must do."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.formats.rounding import round_to_int8
from gpu_attention.formats.unpacking import OPERAND_RUN, load_flat, load_step, load_words, pick_bytes

OPERAND_HEADROOM = 1.0

_DOT_OF_EIGHT = tl.constexpr("""{
.reg .b32 four;
dp4a.s32.s32 four, $1, $2, 0;
dp4a.s32.s32 $0, $3, $4, four;
}""")


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    scales = scales.view(torch.float16).float()
    return (codes.view(torch.int8).view(*scales.shape, -1) * scales[:, :, None]).flatten(1)


@triton.jit
def _scale_byte(words: tl.tensor, BYTE: tl.constexpr, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """One code of each word, times its scale. That is exact in float32, so a bfloat16 is rounded only once."""
    if DTYPE.is_bf16():
        # Converting integers is slow. As the second byte of the float 2^15, code + 128 simply adds to it.
        shifted = pick_bytes(0x47000000, words ^ 0x80808080, 0x3040 + 16 * BYTE).to(tl.float32, bitcast=True)
        weights = tl.fma(shifted, scales, -(2**15 + 128) * scales)
    else:
        weights = (words >> 8 * BYTE).to(tl.int8) * scales
    return weights.to(DTYPE)


@triton.jit
def operand(planes: tl.tuple, start: tl.tensor, end: tl.tensor, STEP: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = planes[0].shape[0]
    RUNS: tl.constexpr = STEP // OPERAND_RUN
    words = load_step(planes[0], start, end, STEP, tl.uint32, CHANNELS=4).reshape(ROWS, RUNS, 4, 8)
    scales = load_step(planes[1], start, end, STEP, tl.float16, CHANNELS=32).to(tl.float32).reshape(ROWS, RUNS, 4, 1)
    lower = tl.join(_scale_byte(words, 0, scales, DTYPE), _scale_byte(words, 1, scales, DTYPE))
    upper = tl.join(_scale_byte(words, 2, scales, DTYPE), _scale_byte(words, 3, scales, DTYPE))
    # From [row, run, lane, word, second, upper] to [row, run, upper, second, lane, word].
    return tl.join(lower, upper).permute(0, 1, 5, 4, 2, 3).reshape(ROWS, STEP)


@triton.jit
def _rounded_dots(first: tl.tensor, second: tl.tensor, inputs: tl.tensor, live: tl.tensor) -> tl.tensor:
    rounded, steps = round_to_int8(inputs, live)
    first_inputs, second_inputs = rounded.reshape(inputs.numel, 2, 4).permute(0, 2, 1).split()
    operands = [first, first_inputs[None, :, :], second, second_inputs[None, :, :]]
    sums = tl.inline_asm_elementwise(_DOT_OF_EIGHT, "=r,r,r,r,r", operands, tl.int32, is_pure=True, pack=1)
    return tl.sum(sums, 2) * steps[None, :]


@triton.jit
def _exact_dots(words: tl.tensor, inputs: tl.tensor, live: tl.tensor) -> tl.tensor:
    sums = tl.zeros(words.shape, tl.float32)
    for byte in range(4):
        values = tl.load(inputs[:, None] + 4 * tl.arange(0, 4)[None, :] + byte, live[:, None], 0.0)
        sums += (words >> 8 * byte).to(tl.int8) * values[None, :, :]
    return tl.sum(sums, 2)


@triton.jit
def dots(planes: tl.tuple, groups: tl.tensor, inputs: tl.tensor, live: tl.tensor) -> tl.tensor:
    codes = planes[0] + 32 * groups[None, :]
    first = load_words(codes, live)
    second = load_words(codes + 16, live)
    scales = load_flat(planes[1].to(tl.pointer_type(tl.float16)) + groups[None, :], live[None, :])
    if inputs.dtype.element_ty == tl.bfloat16:
        sums = _rounded_dots(first, second, inputs, live)
    else:
        sums = _exact_dots(first, inputs, live) + _exact_dots(second, inputs + 16, live)
    return sums * scales.to(tl.float32)
