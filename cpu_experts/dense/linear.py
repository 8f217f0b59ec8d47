"""Products of a few tokens with dense weights, which are read once, as they are stored."""

import numpy as np
from llvmlite import ir

from cpu_experts.compiling.intrinsics import address_of, emitted
from cpu_experts.compiling.native import entry, inner
from cpu_experts.compiling.simd import I16, I32, I64, Emitter, Value
from cpu_experts.crew import Crew, claim, together
from cpu_experts.dense.tiles import STEP, dot
from cpu_experts.formats.minifloat import E4M3, E8M0

_CLAIM_BYTES = 128 << 10  # of weights: a long run for the prefetcher, which still fits the L2 cache
_PREFETCH_BYTES = 1024
_DECODED_ROWS = 16  # of FP8 or float16 weights, as float32 at a time
_NO_SCALES = np.zeros((0, 0), np.uint8)


def multiply(
    crew: Crew, x: np.ndarray, weights: np.ndarray, scales: np.ndarray | None = None, groups: int = 1
) -> np.ndarray:
    """x [T, groups × in] and weights [out, in] to [T, out]. Each group of inputs meets its own share of the rows.

    Weights may also be float16, or FP8 bytes with E8M0 `scales` that cut them into equal blocks.
    """
    rows, width = weights.shape
    if x.shape[1] != groups * width or rows % groups or width % STEP or (weights.itemsize == 1) == (scales is None):
        raise ValueError(f"cannot multiply {x.shape} with {weights.dtype} {weights.shape} in {groups} group(s)")
    y = np.empty((len(x), rows), np.float32)
    needs_decoding = scales is not None or weights.dtype == np.float16
    decoded = np.empty((crew.size, _DECODED_ROWS, width if needs_decoding else 0), np.float32)
    stored = weights.view(np.uint8), _NO_SCALES if scales is None else scales
    crew.run(_multiply, crew.signals, crew.plain(x, np.float32), *stored, groups, decoded, y)
    return y


@inner
def _decode_fp8(codes: np.ndarray, exponents: np.ndarray, out: np.ndarray) -> None:
    block = len(codes) // len(exponents)
    for index in range(len(exponents)):
        scale = E8M0[exponents[index]]
        source = codes[index * block :]
        target = out[index * block :]
        for i in range(block):
            target[i] = E4M3[source[i]] * scale


@emitted
def _decode_float16(e: Emitter, source: Value, target: Value, count: Value) -> None:
    with e.repeat(e.udiv(count, I64(STEP))) as step:
        address = e.at(source, step, 2 * STEP)
        e.prefetch(e.at(address, _PREFETCH_BYTES))
        bits = e.zext(e.read(address, ir.VectorType(I16, STEP)), ir.VectorType(I32, STEP))
        e.write(e.at(target, step, 4 * STEP), e.widen_float16(bits))


@inner
def _work(
    thread: int, signals: np.ndarray, x: np.ndarray, weights: np.ndarray, scales: np.ndarray, groups: int,
    decoded: np.ndarray, y: np.ndarray,
) -> None:  # fmt: skip
    rows, pitch = weights.shape
    width = x.shape[1] // groups
    own = decoded[thread]
    needs_decoding = own.size > 0
    group_rows = rows // groups
    span = len(own) if needs_decoding else max(_CLAIM_BYTES // pitch // 4, 1) * 4  # rows in a claim
    spans = -(-group_rows // span)
    while True:
        unit = claim(signals)
        if unit >= groups * spans:
            return
        group = unit // spans
        first = group * group_rows + unit % spans * span
        count = min(span, (group + 1) * group_rows - first)
        stored = address_of(weights, first * pitch), pitch, pitch // width, _PREFETCH_BYTES
        if len(scales):
            for row in range(count):
                _decode_fp8(weights[first + row], scales[(first + row) * len(scales) // rows], own[row])
        elif needs_decoding:
            _decode_float16((stored[0], address_of(own, 0), count * width))
        if needs_decoding:
            stored = address_of(own, 0), 4 * width, 4, 0
        inputs = address_of(x, group * width), 4 * x.shape[1]
        outputs = address_of(y, first), 4 * rows
        dot(stored, inputs, outputs, count, width, len(x))


_share = together(_work)


@entry
def _multiply(
    signals: np.ndarray, x: np.ndarray, weights: np.ndarray, scales: np.ndarray, groups: int, decoded: np.ndarray,
    y: np.ndarray,
) -> None:  # fmt: skip
    _share(signals, (signals, x, weights, scales, groups, decoded, y))
