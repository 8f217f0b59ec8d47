"""Gated DeltaNet's decode step, on the state that `gpu_attention.linear_attention` describes.

A thread takes one head of one run. It only reads S, and adds the pending tokens' share to what it has read.
Rings come as the bits of their floats: uint16 for BF16, or uint32.
"""

import math
from typing import NamedTuple

import numpy as np

from cpu_experts.compiling.intrinsics import address_of
from cpu_experts.compiling.native import entry, inner
from cpu_experts.crew import Crew, claim, together
from cpu_experts.dense.attention import Places
from cpu_experts.dense.tiles import add_weighted_sum, dot

_QUERY, _KEY, _VALUE = 0, 1, 2


class Layer(NamedTuple):
    convolution: np.ndarray
    decay_rates: np.ndarray
    decay_bias: np.ndarray
    norm: np.ndarray
    eps: float
    key_heads: int
    key_dim: int  # like the values' width, a multiple of the tiles' step
    group: int
    matrices: np.ndarray
    folded: np.ndarray
    inputs: np.ndarray
    pending: np.ndarray
    log_decays: np.ndarray
    unit_eps: float
    most_pending: int  # no run is longer
    step_tokens: int  # so many before a run may yet be taken back


class _Scratch(NamedTuple):
    """Each has a first axis for the threads."""

    vectors: np.ndarray  # a token's query, key and value
    reads: np.ndarray  # S q and S k
    keys: np.ndarray  # of the pending tokens
    updates: np.ndarray
    decays: np.ndarray  # since each pending token
    factors: np.ndarray


def step(crew: Crew, projected: np.ndarray, layer: Layer, places: Places) -> np.ndarray:
    width = len(layer.norm)
    most = layer.most_pending
    shapes = (3, max(layer.key_dim, width)), (2, width), (most, layer.key_dim), (most, width), (most,), (width, most)
    scratch = _Scratch(*(np.empty((crew.size, *shape), np.float32) for shape in shapes))
    out = np.empty((len(projected), len(layer.decay_rates) * width), np.float32)
    crew.run(_step, crew.signals, crew.plain(projected, np.float32), layer, tuple(places), scratch, out)
    return out


@inner
def _to_bits(value: float, ring: np.ndarray) -> np.int64:
    """Rounded to the ring's type, ties to even."""
    bits = np.int64(np.float32(value).view(np.uint32))
    return bits if ring.itemsize == 4 else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@inner
def _from_bits(bits: np.int64, ring: np.ndarray) -> np.float32:
    return np.uint32(bits if ring.itemsize == 4 else bits << 16).view(np.float32)


@inner
def _rounded(value: float, ring: np.ndarray) -> np.float32:
    return _from_bits(_to_bits(value, ring), ring)


@inner
def _rows(array: np.ndarray) -> tuple[int, int]:
    return address_of(array[0], 0), array.strides[0]


@inner
def _stored_rows(array: np.ndarray) -> tuple[int, int, int, int]:
    return address_of(array[0], 0), array.strides[0], 4, 0


@inner
def _convolve(layer: Layer, fresh: np.ndarray, lane: int, position: int, first: int, out: np.ndarray) -> None:
    """The channels from `first` on. Threads that share a key head write the same inputs to the ring."""
    ring = layer.inputs[lane]
    own = ring[position % len(ring)]
    for i in range(len(out)):
        own[first + i] = _to_bits(fresh[first + i], ring)
        out[i] = 0
    taps = len(layer.convolution)
    for age in range(min(taps, position + 1)):
        row = ring[(position - age) % len(ring)]
        factors = layer.convolution[taps - 1 - age]
        for i in range(len(out)):
            out[i] += factors[first + i] * _from_bits(np.int64(row[first + i]), ring)
    for i in range(len(out)):
        out[i] /= 1 + math.exp(-out[i])


@inner
def _to_unit_length(vector: np.ndarray, layer: Layer) -> None:
    squares = layer.unit_eps
    for i in range(len(vector)):
        squares += vector[i] * vector[i]
    inverse = 1 / math.sqrt(squares)
    for i in range(len(vector)):
        vector[i] = _rounded(vector[i] * inverse, layer.pending)


@inner
def _read_pending(layer: Layer, place: tuple, first: int, last: int, scratch: _Scratch, thread: int) -> float:
    """Fill in the keys, updates and decays of these positions. Returns the decay over all of them."""
    lane, head, key_column, update_column = place
    ring = layer.pending[lane]
    total = 0.0
    for number in range(last - first - 1, -1, -1):
        slot = (first + number) % len(ring)
        for i in range(layer.key_dim):
            scratch.keys[thread, number, i] = _from_bits(np.int64(ring[slot, key_column + i]), ring)
        for i in range(len(layer.norm)):
            scratch.updates[thread, number, i] = _from_bits(np.int64(ring[slot, update_column + i]), ring)
        scratch.decays[thread, number] = math.exp(total)
        total += layer.log_decays[lane, slot, head]
    return math.exp(total)


@inner
def _fold(
    layer: Layer, place: tuple, matrix: np.ndarray, first: int, last: int, scratch: _Scratch, thread: int
) -> None:
    decay = np.float32(_read_pending(layer, place, first, last, scratch, thread))
    factors = scratch.factors[thread]
    for row in range(len(matrix)):
        for i in range(layer.key_dim):
            matrix[row, i] = decay * matrix[row, i] if first else 0
        for number in range(last - first):
            factors[row, number] = scratch.decays[thread, number] * scratch.updates[thread, number, row]
    keys = _stored_rows(scratch.keys[thread])
    add_weighted_sum(keys, _rows(factors), _rows(matrix), last - first, layer.key_dim, len(matrix))


@inner
def _read_state(matrix: np.ndarray, decay: float, has_matrix: bool, count: int, scratch: _Scratch, thread: int) -> None:
    """S q and S k, where S is `matrix` after `decay`, with `count` pending tokens."""
    width, key_dim = matrix.shape
    vectors = _rows(scratch.vectors[thread])
    reads = scratch.reads[thread]
    factors = scratch.factors[thread]
    if has_matrix:
        dot(_stored_rows(matrix), vectors, _rows(reads), width, key_dim, 2)
    if count:
        dot(_stored_rows(scratch.keys[thread]), vectors, _rows(factors), count, key_dim, 2)
    for vector in _QUERY, _KEY:
        for i in range(width):
            reads[vector, i] = decay * reads[vector, i] if has_matrix else 0
        for number in range(count):
            factors[vector, number] *= scratch.decays[thread, number]
    if count:
        add_weighted_sum(_stored_rows(scratch.updates[thread]), _rows(factors), _rows(reads), count, width, 2)


@inner
def _run_head(
    projected: np.ndarray, layer: Layer, lane: int, head: int, start: int, scratch: _Scratch, thread: int,
    out: np.ndarray,
) -> None:  # fmt: skip
    """`projected` and `out` are the run's rows."""
    heads = len(layer.decay_rates)
    width = len(layer.norm)
    keys = layer.key_heads * layer.key_dim
    gates = 2 * keys + heads * width
    key_column = head // layer.group % layer.key_heads * layer.key_dim
    place = lane, head, key_column, keys + head * width
    matrix = layer.matrices[lane, head * width : (head + 1) * width]
    folded = np.int64(layer.folded[lane, 0, head]) if start else 0
    if start + len(projected) - folded > layer.most_pending:
        settled = max(start - layer.step_tokens, start + len(projected) - layer.most_pending)
        _fold(layer, place, matrix, folded, settled, scratch, thread)
        folded = settled
    layer.folded[lane, 0, head] = folded
    matrix_decay = _read_pending(layer, place, folded, start, scratch, thread)

    query = scratch.vectors[thread, _QUERY, : layer.key_dim]
    key = scratch.vectors[thread, _KEY, : layer.key_dim]
    value = scratch.vectors[thread, _VALUE, :width]
    reads = scratch.reads[thread]
    for position in range(start, start + len(projected)):
        row = projected[position - start]
        count = position - folded
        _convolve(layer, row, lane, position, key_column, query)
        _convolve(layer, row, lane, position, keys + key_column, key)
        _convolve(layer, row, lane, position, 2 * keys + head * width, value)
        _to_unit_length(query, layer)
        _to_unit_length(key, layer)
        strength = 1 / (1 + math.exp(-row[gates + heads * width + head]))
        a = np.float64(row[gates + heads * width + heads + head] + layer.decay_bias[head])
        log_decay = -layer.decay_rates[head] * (max(a, 0.0) + math.log1p(math.exp(-abs(a))))
        decay = math.exp(log_decay)
        matrix_decay *= decay
        for number in range(count):
            scratch.decays[thread, number] *= decay
        _read_state(matrix, matrix_decay, folded > 0, count, scratch, thread)

        slot = position % layer.pending.shape[1]
        kept = layer.pending[lane, slot]
        layer.log_decays[lane, slot, head] = log_decay
        scratch.decays[thread, count] = 1
        match = 0.0
        for i in range(layer.key_dim):
            kept[key_column + i] = _to_bits(key[i], kept)
            scratch.keys[thread, count, i] = key[i]
            match += query[i] * key[i]
        squares = 0.0
        for i in range(width):
            update = _rounded(strength * (_rounded(value[i], kept) - reads[_KEY, i]), kept)
            kept[keys + head * width + i] = _to_bits(update, kept)
            scratch.updates[thread, count, i] = update
            reads[_QUERY, i] += match * update
            squares += reads[_QUERY, i] * reads[_QUERY, i]
        inverse = 1 / math.sqrt(squares / width + layer.eps * layer.key_dim)  # with the queries' scale
        for i in range(width):
            gate = row[gates + head * width + i]
            normed = reads[_QUERY, i] * inverse * layer.norm[i]
            out[position - start, head * width + i] = normed * gate / (1 + math.exp(-gate))


@inner
def _work(
    thread: int, signals: np.ndarray, projected: np.ndarray, layer: Layer, places: tuple, scratch: _Scratch,
    out: np.ndarray,
) -> None:  # fmt: skip
    positions, starts, ends, lanes, _ = places
    heads = len(layer.decay_rates)
    while True:
        token, head = divmod(claim(signals), heads)
        if token >= len(projected):
            return
        start = np.int64(starts[token])
        if positions[token] == start:
            last = token + ends[token] - start
            _run_head(projected[token:last], layer, lanes[token], head, start, scratch, thread, out[token:last])


_share = together(_work)


@entry
def _step(
    signals: np.ndarray, projected: np.ndarray, layer: Layer, places: tuple, scratch: _Scratch, out: np.ndarray
) -> None:
    _share(signals, (signals, projected, layer, places, scratch, out))
