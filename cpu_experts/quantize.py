"""Float matrices to MXFP4, for checkpoints whose experts are not stored that way."""

import numpy as np

from cpu_experts.compiling.native import entry, inner
from cpu_experts.layout import BLOCK

_INFINITY = 0x7F800000  # as float32 bits; every NaN is above it
_PIECE = 2048  # weights handled in each pass, so that the passes share the L1 cache
_ROUNDER = np.float32(2**23)  # adding it rounds a small float to a whole number, ties to even


def quantize_mxfp4(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """float32, or BF16 bits as uint16, [..., n] to two roundings: uint8 codes [2, ..., n / 2], scales [2, ..., n / 32].

    The first is the nearest: each block tries the smallest scale that clips nothing and the one below it, and keeps the
    lower squared error. The second errs the other way, so that their mean has half the error. Releases the GIL.
    """
    if weights.dtype not in (np.float32, np.uint16) or weights.ndim < 1 or weights.shape[-1] % BLOCK:
        raise ValueError(f"MXFP4 needs float32 or BF16 rows in blocks of {BLOCK}, not {weights.dtype} {weights.shape}")
    *rows, columns = weights.shape
    codes, scales = (np.empty((2, *rows, columns // each), np.uint8) for each in (2, BLOCK))
    source = np.ascontiguousarray(weights).reshape(-1).view(np.uint8)
    source.flags.writeable = False  # one compiled version then serves writable and mapped weights
    scratch = np.empty((3, _PIECE), np.uint32)
    if not _quantize(source, weights.itemsize, codes.reshape(2, -1), scales.reshape(2, -1), scratch):
        raise ValueError("the weights hold NaN or infinity")
    return codes, scales


@entry
def _quantize(source: np.ndarray, itemsize: int, codes: np.ndarray, scales: np.ndarray, scratch: np.ndarray) -> bool:
    for start in range(0, len(source) // itemsize, _PIECE):
        piece = source[start * itemsize :][: _PIECE * itemsize]
        count = len(piece) // itemsize
        bits, scaled, spare = scratch[0, :count], scratch[1, :count].view(np.float32), scratch[2, :count]
        _widen(piece, bits)
        for rounding in range(2):
            exponents = scales[rounding][start // BLOCK :][: count // BLOCK]
            if not _scale_without_clipping(bits, exponents, scaled):
                return False
            _halve_where_better(scaled, spare.view(np.int32), exponents)
            _encode(bits, scaled, spare, codes[rounding][start // 2 :])
            if rounding == 0:
                _add_error(bits, scaled, exponents)
    return True


@inner
def _widen(piece: np.ndarray, bits: np.ndarray) -> None:
    if len(piece) == 2 * len(bits):
        halves = piece.view(np.uint16)
        for i in range(len(bits)):
            bits[i] = halves[i] << 16
    else:
        words = piece.view(np.uint32)
        for i in range(len(bits)):
            bits[i] = words[i]


@inner
def _scale_without_clipping(bits: np.ndarray, exponents: np.ndarray, scaled: np.ndarray) -> bool:
    """Bring each block's magnitudes into [0, 6]. False if one is not finite."""
    values = bits.view(np.float32)
    for block in range(len(exponents)):
        top = np.uint32(0)
        for i in range(BLOCK):
            top = max(top, np.uint32(bits[BLOCK * block + i] & 0x7FFFFFFF))
        if top >= _INFINITY:
            return False
        # 6 is 1.5 × 2², and the addend carries when the mantissa is above 1.5. Both candidates stay normal floats.
        exponents[block] = max(((np.int64(top) + 0x3FFFFF) >> 23) - 2, 2)
        inverse = np.uint32((254 - np.int64(exponents[block])) << 23).view(np.float32)
        for i in range(BLOCK):
            scaled[BLOCK * block + i] = abs(values[BLOCK * block + i]) * inverse
    return True


@inner
def _nearest(magnitude: np.float32) -> np.float32:
    """The nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, whose spacing doubles at 2 and at 4."""
    rounder = _ROUNDER * max(np.float32(0.5), min(np.float32(2), _half_power_below(magnitude)))
    return min(magnitude + rounder - rounder, np.float32(6))


@inner
def _half_power_below(magnitude: np.float32) -> np.float32:
    return np.float32(0.5) * np.uint32(np.float32(magnitude).view(np.uint32) & _INFINITY).view(np.float32)


@inner
def _halve_where_better(scaled: np.ndarray, gains: np.ndarray, exponents: np.ndarray) -> None:
    for i in range(len(scaled)):
        coarse = scaled[i] - _nearest(scaled[i])
        fine = scaled[i] - np.float32(0.5) * _nearest(scaled[i] + scaled[i])
        # In fixed point the sum may be taken in any order, so it runs on vectors and every CPU chooses alike.
        gains[i] = np.int32((coarse * coarse - fine * fine) * np.float32(2**22))
    for block in range(len(exponents)):
        gain = 0
        for i in range(BLOCK):
            gain += gains[BLOCK * block + i]
        halve = np.int64(gain > 0)
        exponents[block] -= halve
        for i in range(BLOCK):
            scaled[BLOCK * block + i] *= np.float32(1 + halve)


@inner
def _encode(bits: np.ndarray, scaled: np.ndarray, nibbles: np.ndarray, codes: np.ndarray) -> None:
    for i in range(len(bits)):
        value = _nearest(scaled[i])
        code = min(value + value, value + np.float32(2), np.float32(0.5) * value + np.float32(4))
        nibbles[i] = np.int32(code) | bits[i] >> 31 << 3
    for i in range(len(bits) // 2):
        codes[i] = nibbles[2 * i] | nibbles[2 * i + 1] << 4


@inner
def _add_error(bits: np.ndarray, scaled: np.ndarray, exponents: np.ndarray) -> None:
    """Each weight gains what its rounding lost. No sign changes, since nothing is rounded to over twice its size."""
    for block in range(len(exponents)):
        scale = np.uint32(np.int64(exponents[block]) << 23).view(np.float32)
        for i in range(BLOCK):
            magnitude = scaled[BLOCK * block + i]
            mirrored = np.float32((magnitude + magnitude - _nearest(magnitude)) * scale)
            bits[BLOCK * block + i] = mirrored.view(np.uint32) | bits[BLOCK * block + i] >> 31 << 31
