"""Device code that loads packed weights and turns them into operands of `tl.dot`.

Moving an FP8 or FP4 code's sign, exponent and mantissa to their places in a bfloat16 gives its value times a tiny power
of two, subnormals included. One multiplication undoes that and applies the block's scale. So that this factor cannot
overflow, such operands come out HEADROOM times too small, and the caller multiplies its sums by HEADROOM.

Triton unpacks an operand in the registers that the tensor cores read only if it depends on nothing but loads and
constants. Any index or loop variable in that chain sends it through shared memory a second time.
"""

import triton
import triton.language as tl

from gpu_attention.card import is_hopper

HEADROOM = tl.constexpr(2.0**64)
E4M3_MOVED = tl.constexpr(2.0**120)  # an E4M3 whose fields were moved in that way is this many times too small
GROUP = tl.constexpr(32)  # channels that a thread unpacks at a time
BYTE_FLOAT = tl.constexpr(2.0**15)

# The tensor cores deal a row's columns to four lanes: two at a time on Hopper, and eight elsewhere. Here a lane fills
# its columns from one group, so an expert's operands are shuffled within each run of 128, and so are its inputs.
OPERAND_RUN = tl.constexpr(128)

_SCALE_PAIR = tl.constexpr("""{
.reg .b32 pair, zeros;
mov.b32 zeros, 0x80008000;
fma.rn.bf16x2 pair, $2, $3, zeros;
mov.b32 {$0, $1}, pair;
}""")


@triton.jit
def expand_scales(exponents: tl.tensor) -> tl.tensor:
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def load_columns(pointers: tl.tensor, columns: tl.tensor, END: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Zeros from column END on, at no cost when the steps end there."""
    return tl.load(pointers) if END % STEP == 0 else tl.load(pointers, columns < END, 0.0)


@triton.jit
def load_flat(pointers: tl.tensor, mask: tl.tensor, RUN: tl.constexpr = 1) -> tl.tensor:
    """Spreads threads over the last axis, where Triton's own choice for scattered items varies with its version."""
    flat = pointers.reshape(pointers.numel)
    mask = mask.broadcast_to(pointers.shape).reshape(pointers.numel)
    if RUN > 1:
        flat = tl.max_contiguous(tl.multiple_of(flat, 4 * RUN), RUN)
        mask = tl.max_constancy(mask, RUN)
    return tl.load(flat, mask, 0).reshape(pointers.shape)


@triton.jit
def load_words(pointers: tl.tensor, live: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Two or four aligned words at each of pointers [rows, n], in one thread: uint32 [rows, n, COUNT]."""
    words = pointers.to(tl.pointer_type(tl.uint32))[:, :, None] + tl.arange(0, COUNT)[None, None, :]
    return load_flat(words, live[:, :, None], COUNT)


@triton.jit
def load_step(
    rows: tl.tensor, start: tl.tensor, end: tl.tensor, STEP: tl.constexpr, ITEM: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tensor:
    """A plane's part of an operand, as items of type ITEM that each stand for so many CHANNELS."""
    items = start // CHANNELS + tl.arange(0, (STEP + CHANNELS - 1) // CHANNELS)[None, :]
    pointers = rows.to(tl.pointer_type(ITEM)) + items
    return tl.load(pointers) if end is None else tl.load(pointers, items < end // CHANNELS, 0)


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, choice: tl.tensor) -> tl.tensor:
    """A word of the bytes that the low nibbles of `choice` name. Bytes 0 to 3 are those of `low`."""
    arguments = [low, high, choice]
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", arguments, tl.uint32, is_pure=True, pack=1)


@triton.jit
def in_register(CONSTANT: tl.constexpr, varying: tl.tensor) -> tl.tensor:
    """The constant's low three bytes, below a byte that differs between threads.

    prmt can name only one constant, and ptxas moves a second into a register again before each use.
    """
    return CONSTANT + (varying << 24)


@triton.jit
def byte_as_float(word: tl.tensor, byte: tl.tensor) -> tl.tensor:
    """BYTE_FLOAT plus that unsigned byte. Converting integers is slow, and as this float's second byte it adds."""
    return pick_bytes(0x47000000, word, 0x3040 + 16 * byte).to(tl.float32, bitcast=True)


@triton.jit
def factor_bits(exponents: tl.tensor, BIAS: tl.constexpr) -> tl.tensor:
    """The bfloat16 that scales a code whose exponent has this bias. A scale beyond its range becomes infinite."""
    return tl.minimum(exponents.to(tl.int32) + (127 - BIAS - 64), 255) << 7


@triton.jit
def scale_pair(pair: tl.tensor, factors: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A word of two bfloat16 to a new last axis."""
    if DTYPE.is_bf16():
        low, high = tl.inline_asm_elementwise(
            _SCALE_PAIR, "=h,=h,r,r", [pair, factors * 0x10001], (tl.bfloat16, tl.bfloat16), is_pure=True, pack=1
        )
    else:
        factor = (factors << 16).to(tl.float32, bitcast=True)
        low = (pair << 16).to(tl.float32, bitcast=True) * factor
        high = (pair & 0xFFFF0000).to(tl.float32, bitcast=True) * factor
    return tl.join(low, high)


@triton.jit
def top_e4m3(word: tl.tensor) -> tl.tensor:
    """The value of an int32's highest byte."""
    return ((word >> 4).to(tl.uint32, bitcast=True) & 0x87F00000).to(tl.float32, bitcast=True) * E4M3_MOVED


@triton.jit
def place_fp8(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Pairs of E4M3 codes, as uint16, to words of two bfloat16 that are E4M3_MOVED times too small."""
    word = pairs.to(tl.uint32)
    # Each code goes to a half of its own, below eight copies of its sign.
    if DTYPE.is_bf16():
        word = tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x9180;", "=r,r", [word], tl.uint32, is_pure=True, pack=1)
    else:
        word = (word | (word << 8)) & 0x00FF00FF
        word |= (word & 0x00800080) * 0x1FE
    return (word << 4) & 0x87F087F0


@triton.jit
def fp8_operand(pairs: tl.tensor, exponents: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Pairs of E4M3 codes, uint16 [rows, n / 2], and their scales [rows, blocks] to [rows, n]."""
    ROWS: tl.constexpr = pairs.shape[0]
    BLOCKS: tl.constexpr = exponents.shape[1]
    placed = place_fp8(pairs.reshape(ROWS, BLOCKS, pairs.shape[1] // BLOCKS), DTYPE)
    operand = scale_pair(placed, factor_bits(exponents, 7)[:, :, None], DTYPE)
    return operand.reshape(ROWS, 2 * pairs.shape[1])


@triton.constexpr_function
def _lanes_take_pairs(tokens: int) -> bool:
    """In a product with up to so many tokens. For eight, Hopper uses the instructions that other cards have."""
    return tokens > 8 and is_hopper()


@triton.jit
def operand_channel(column: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """The channel that stands in a column of an expert's operand."""
    half = column & 1
    word = (column >> 1) & 3
    lane = (column >> 3) & 3
    code = (column >> 5) & 3
    if _lanes_take_pairs(TOKENS):
        word, lane = lane, word
    return column // OPERAND_RUN * OPERAND_RUN + lane * 32 + word * 8 + half * 4 + code


@triton.jit
def in_operand_order(values: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    # From [row, run, lane, word, half, code] to [row, run, code, lane, word, half].
    runs = values.reshape(values.shape[0], values.shape[1] // OPERAND_RUN, 4, 4, 2, 4).permute(0, 1, 5, 2, 3, 4)
    if _lanes_take_pairs(TOKENS):
        runs = runs.permute(0, 1, 2, 4, 3, 5)
    return runs.reshape(values.shape)
