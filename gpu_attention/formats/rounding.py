"""Device code that rounds one token's inputs to int8, for dot products in integers."""

import triton
import triton.language as tl

from gpu_attention.formats.unpacking import pick_bytes


@triton.jit
def round_to_int8(inputs: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Groups of 32 values, from pointers [n]: four bytes a word in order, as [n, 4, 2], and each group's step."""
    # Four loads of eight values leave a whole group in the thread that holds its weights.
    at = inputs[:, None] + tl.arange(0, 8)[None, :]
    first = tl.load(at, live[:, None], 0.0)
    second = tl.load(at + 8, live[:, None], 0.0)
    third = tl.load(at + 16, live[:, None], 0.0)
    fourth = tl.load(at + 24, live[:, None], 0.0)
    values = tl.join(tl.join(first, third), tl.join(second, fourth)).to(tl.float32)
    values = values.reshape(inputs.numel, 2, 4, 4)  # [group, word, byte, load]
    # As integers a NaN is the largest size, so it reaches the result.
    sizes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    steps = tl.max(tl.max(tl.max(sizes, 3), 2), 1).to(tl.float32, bitcast=True) * (1 / 127)
    # Adding 1.5 × 2^23 leaves the rounded integer in the low bits.
    rounded = tl.fma(values, 1 / tl.maximum(steps, 1e-30)[:, None, None, None], 12582912.0).to(tl.int32, bitcast=True)
    even, odd = rounded.permute(0, 3, 1, 2).reshape(inputs.numel, 4, 2, 2, 2).split()
    low, high = pick_bytes(even, odd, 0x40).split()
    return pick_bytes(low, high, 0x5410), steps
