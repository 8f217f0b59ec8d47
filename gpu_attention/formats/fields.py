"""Device code from which a format's `unpack` is written: it reads a block's fields, and spreads codes over bytes.

A `plane` is a pair: pointers to the starts of rows, and which of the groups exist. The others read as zeros. Places are
counted from a row's start. Each value is a tensor [rows, groups], and several words are a tuple rather than another
axis, so that a whole group stays in one thread whatever layouts Triton chooses.
"""

import triton
import triton.language as tl

from gpu_attention.formats.unpacking import load_flat, load_words, pick_bytes

EACH_BYTE = tl.constexpr(0x01010101)
BITS_TO_BYTES = tl.constexpr(0x00204081)  # up to seven bits times this has bit i at the bottom of byte i


@triton.jit
def split_four(values: tl.tensor) -> tl.tuple:
    """[a, b, 4] to four of [a, b]."""
    even, odd = values.reshape(values.shape[0], values.shape[1], 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def read_word(plane: tl.tuple, index: tl.tensor) -> tl.tensor:
    return load_flat(plane[0].to(tl.pointer_type(tl.uint32)) + index, plane[1])


@triton.jit
def read_two_words(plane: tl.tuple, index: tl.tensor) -> tl.tuple:
    """Words 2 × index and the next."""
    return load_words(plane[0] + 8 * index, plane[1], 2).split()


@triton.jit
def read_four_words(plane: tl.tuple, index: tl.tensor) -> tl.tuple:
    """From word 4 × index on."""
    return split_four(load_words(plane[0] + 16 * index, plane[1], 4))


@triton.jit
def read_bits(plane: tl.tuple, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """They lie within one word. It is loaded whole, since Triton fetches nothing smaller ahead."""
    return read_word(plane, first // 32) >> first % 32 & (1 << COUNT) - 1


@triton.jit
def read_float16(plane: tl.tuple, index: tl.tensor) -> tl.tensor:
    return load_flat(plane[0].to(tl.pointer_type(tl.float16)) + index, plane[1]).to(tl.float32)


@triton.jit
def as_float16(bits: tl.tensor) -> tl.tensor:
    """What the low 16 bits mean, as float32."""
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def byte_of(word: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    return pick_bytes(word, 0, 0x4440 + BYTE)


@triton.jit
def read_run(plane: tl.tuple, run: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, TO: tl.constexpr = 0) -> tl.tuple:
    """Eight words: from each of a run of 32 bytes, COUNT bits from bit `first` on, moved to bit TO."""
    words = read_four_words(plane, 2 * run) + read_four_words(plane, 2 * run + 1)
    codes: tl.tuple = ()
    for word in tl.static_range(8):
        codes += ((words[word] >> first & EACH_BYTE * ((1 << COUNT) - 1)) << TO,)
    return codes


@triton.jit
def merge(low: tl.tuple, high: tl.tuple) -> tl.tuple:
    """Codes from their low and their high bits."""
    codes: tl.tuple = ()
    for word in tl.static_range(8):
        codes += (low[word] | high[word],)
    return codes


@triton.jit
def look_up_nibbles(word: tl.tensor, CODES: tl.constexpr) -> tl.tuple:
    """Two words with the byte of each nibble, in their order. CODES is a table of 16 bytes, as four words."""
    # prmt chooses among eight bytes. So both halves of the table are tried, and a nibble's top bit takes one result.
    within = word & 0x77777777
    halves = word >> 1 & 0x44444444 | 0x32103210
    codes: tl.tuple = ()
    for shift in tl.static_range(0, 32, 16):
        low = pick_bytes(CODES[0], CODES[1], within >> shift)
        high = pick_bytes(CODES[2], CODES[3], within >> shift)
        codes += (pick_bytes(low, high, halves >> shift),)
    return codes


def code_table(values: tuple[int, ...], offset: int) -> tl.constexpr:
    """Each value plus the offset in a byte, four to a word."""
    codes = bytes(value + offset for value in values)
    return tl.constexpr(tuple(int.from_bytes(codes[first : first + 4], "little") for first in range(0, len(codes), 4)))
