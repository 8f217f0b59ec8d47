"""Hyper-connections: a token's state is four streams, which each sublayer reads from and writes to by learned gates."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention.operands import computed_once
from gpu_attention.card import await_inputs, starts_early
from gpu_attention.checks.inputs import PREFILL_TOKENS, RandomInputs
from gpu_attention.dense.norm import normed, rms
from gpu_attention.dense.sinkhorn import sinkhorn, sinkhorn_twin
from gpu_attention.kernels import ROUNDING, Arguments, Check, kernel
from gpu_attention.sizes import cdiv, next_power_of_2
from gpu_attention.tokens import FEW_TOKENS

STREAMS = 4
# A slice of the channels leaves a row of partial sums for each token: the 24 logits, then the sum of squares.
_SUMS = tl.constexpr(32)
_SQUARES = tl.constexpr(24)


class _Tile(NamedTuple):
    tokens: int
    channels: int  # at a time
    slices: int  # at most
    gate_tokens: int  # for each program that runs Sinkhorn
    write_warps: int
    read_warps: int
    stages: int


_DECODE_TILE = _Tile(FEW_TOKENS, 32, 128, 1, 4, 4, 1)
_PREFILL_TILE = _Tile(32, 32, 16, 32, 4, 8, 2)
_LAGGED_READ_WARPS = 8


@dataclass(frozen=True)
class HyperConnection:
    """All float32. The 24 gates are 4 to read, 4 to write, and 4 × 4 to mix."""

    projection: Tensor  # [24, 4 D]
    base: Tensor  # [24]
    scale: Tensor  # [3]
    norm: Tensor  # [D]
    norm_eps: float
    gate_eps: float
    sinkhorn_rounds: int


class Streams(NamedTuple):
    values: Tensor  # [T, 4, D]
    gates: Tensor | None = None  # float32 [T, 20]: how the next update is written (4) and mixed (source × destination)
    # float32 [T, 4], where a sublayer's input is read by the gates of the sublayer before it, as in V4.1
    reads: Tensor | None = None


def hyper_connect_twin(streams: Streams, update: Tensor | None, weights: HyperConnection) -> tuple[Streams, Tensor]:
    """End one sublayer by writing its `update` [T, D] (float32 or the streams' type), and give the next its input."""
    values = streams.values
    if update is not None and streams.gates is not None:
        write = streams.gates[:, :STREAMS]
        mix = streams.gates[:, STREAMS:].unflatten(1, (STREAMS, STREAMS))
        values = (write[:, :, None] * update.float()[:, None] + mix.mT @ values.float()).to(values.dtype)

    logits = rms(values.flatten(1), weights.norm_eps) @ weights.projection.T
    sizes = [STREAMS, STREAMS, STREAMS * STREAMS]
    read, write, mix = (
        part * scale + base
        for part, scale, base in zip(logits.split(sizes, 1), weights.scale, weights.base.split(sizes), strict=True)
    )
    reads = read.sigmoid() + weights.gate_eps
    x = ((reads if streams.reads is None else streams.reads)[:, :, None] * values.float()).sum(1)
    mix = sinkhorn_twin(mix.unflatten(1, (STREAMS, STREAMS)), weights.sinkhorn_rounds, weights.gate_eps)
    gates = torch.cat([2 * write.sigmoid(), mix.flatten(1)], 1)
    following = Streams(values, gates, None if streams.reads is None else reads)
    return following, (rms(x, weights.norm_eps) * weights.norm).to(values.dtype)


def _examples(
    random: RandomInputs, streams: Streams, update: Tensor | None, weights: HyperConnection
) -> Iterator[Arguments]:
    """A model's streams begin as four copies, which any mixing leaves alike, and its gates may hardly vary."""
    count = len(streams.values) if len(streams.values) <= FEW_TOKENS else PREFILL_TOKENS
    gates = None if streams.gates is None else random.like(streams.gates, count)
    reads = None if streams.reads is None else random.like(streams.reads, count)
    own_update = None if update is None else random.like(update, count)
    projection = random.like(weights.projection) * weights.projection.shape[1] ** -0.5
    scale = 1 + random.like(weights.scale) / 4
    own_weights = replace(weights, projection=projection, base=random.like(weights.base), scale=scale)
    yield Streams(random.like(streams.values, count), gates, reads), own_update, own_weights


@kernel(hyper_connect_twin, Check(examples=_examples, tolerance=ROUNDING))
def hyper_connect(streams: Streams, update: Tensor | None, weights: HyperConnection) -> tuple[Streams, Tensor]:
    old = streams.values
    count, _, width = streams.values.shape
    tile = _DECODE_TILE if count <= FEW_TOKENS else _PREFILL_TILE
    steps = cdiv(width, tile.channels * tile.slices)
    slices = cdiv(width, tile.channels * steps)
    if streams.gates is None:
        update = None
    values = old if update is None else old.new_empty(old.shape)
    sums = old.new_empty((count, slices, _SUMS.value), dtype=torch.float32)
    _write_kernel[(slices, cdiv(count, tile.tokens))](
        old, old.stride(0), old.stride(1), None if update is None else streams.gates, update,
        0 if update is None else update.stride(0), values, weights.projection, sums, count, width, slices, steps,
        tile.tokens, tile.channels, num_warps=tile.write_warps, num_stages=tile.stages, launch_pdl=starts_early(),
    )  # fmt: skip
    gates = sums.new_empty((count, 20))
    reads = None if streams.reads is None else sums.new_empty((count, STREAMS))
    read_warps = tile.read_warps if reads is None else _LAGGED_READ_WARPS
    x = old.new_empty((count, width))
    gate_programs = cdiv(count, tile.gate_tokens)
    _read_kernel[(gate_programs + count,)](
        values, values.stride(0), values.stride(1), sums, weights.base, weights.scale, weights.norm, weights.norm_eps,
        weights.gate_eps, streams.reads, reads, gates, x, count, weights.sinkhorn_rounds, width,
        next_power_of_2(width), slices, next_power_of_2(slices), tile.gate_tokens, num_warps=read_warps,
        launch_pdl=starts_early(),
    )  # fmt: skip
    return Streams(values, gates, reads), x


@triton.jit(do_not_specialize=["count"])
def _write_kernel(
    old: tl.tensor, token_stride: int, stream_stride: int, gates: tl.tensor, update: tl.tensor, update_stride: int,
    new: tl.tensor, projection: tl.tensor, sums: tl.tensor, count: int, WIDTH: tl.constexpr, SLICES: tl.constexpr,
    STEPS: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Write the update into a slice of the streams' channels, and project that slice."""
    await_inputs()
    tokens = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    present = tokens < count
    outputs = tl.arange(0, _SUMS)[None, :]
    if update is not None:
        gate = _token_gates(gates + tokens * 20, present)
    logits = tl.zeros((TOKENS, _SUMS), tl.float32)
    squares = tl.zeros((TOKENS, CHANNELS), tl.float32)
    for step in range(STEPS):
        channels = (tl.program_id(0) * STEPS + step) * CHANNELS + tl.arange(0, CHANNELS)
        columns = channels[None, :]
        inside = present & (channels[None, :] < WIDTH)
        sources = projection + outputs * (4 * WIDTH) + channels[:, None]
        matrices = _four_loads(sources, WIDTH, (outputs < _SQUARES) & (channels[:, None] < WIDTH))
        streams = _four_loads(old + tokens * token_stride + columns, stream_stride, inside)
        if update is not None:
            change = tl.load(update + tokens * update_stride + columns, inside, 0.0).to(tl.float32)
        for j in tl.static_range(4):
            if update is None:
                stream = streams[j]
            else:
                mixed = gate[j] * change
                for i in tl.static_range(4):
                    mixed += gate[4 + 4 * i + j] * streams[i].to(tl.float32)
                stream = mixed.to(new.dtype.element_ty)
                tl.store(new + (tokens * 4 + j) * WIDTH + columns, stream, inside)
            squares += stream.to(tl.float32) * stream.to(tl.float32)
            logits = _project(computed_once(stream), matrices[j], logits)
    logits = tl.where(outputs == _SQUARES, tl.sum(squares, 1, keep_dims=True), logits)
    tl.store(sums + (tokens * SLICES + tl.program_id(0)) * _SUMS + outputs, logits, present)


@triton.jit
def _token_gates(rows: tl.tensor, present: tl.tensor) -> tl.tuple:
    gates = _four_loads(rows, 1, present)
    for source in tl.static_range(4):
        gates += _four_loads(rows + 4 + 4 * source, 1, present)
    return gates


@triton.jit
def _four_loads(first: tl.tensor, stride: int, inside: tl.tensor) -> tl.tuple:
    return (
        tl.load(first, inside, 0.0),
        tl.load(first + stride, inside, 0.0),
        tl.load(first + 2 * stride, inside, 0.0),
        tl.load(first + 3 * stride, inside, 0.0),
    )


@triton.jit
def _project(stream: tl.tensor, matrix: tl.tensor, logits: tl.tensor) -> tl.tensor:
    if stream.dtype == tl.float32:
        logits = tl.dot(stream, matrix, logits, input_precision="ieee")
    else:
        # Two bfloat16 terms keep 16 bits of each weight.
        coarse = matrix.to(stream.dtype)
        fine = (matrix - coarse.to(tl.float32)).to(stream.dtype)
        logits = tl.dot(stream, computed_once(fine), tl.dot(stream, computed_once(coarse), logits))
    return logits


@triton.jit(do_not_specialize=["count"])
def _read_kernel(
    values: tl.tensor, token_stride: int, stream_stride: int, sums: tl.tensor, base: tl.tensor, scale: tl.tensor,
    norm: tl.tensor, norm_eps: float, gate_eps: float, given_reads: tl.tensor, next_reads: tl.tensor, gates: tl.tensor,
    x: tl.tensor, count: int, ROUNDS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SLICES: tl.constexpr,
    SLICE_BLOCK: tl.constexpr, GATE_TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs make the next gates, which is a long chain of small steps. The others each read a token."""
    await_inputs()
    program = tl.program_id(0).to(tl.int64)
    token = program - tl.cdiv(count, GATE_TOKENS)
    outputs = tl.arange(0, _SUMS)[None, :]
    if token < 0:
        tokens = program * GATE_TOKENS + tl.arange(0, GATE_TOKENS)
        present = tokens < count
        logits = _logits(sums, tl.minimum(tokens, count - 1), base, scale, norm_eps, WIDTH, SLICES, SLICE_BLOCK)
        writes = present[:, None] & (outputs >= 4) & (outputs < 8)
        tl.store(gates + tokens[:, None] * 20 + (outputs - 4), 2 * tl.sigmoid(logits), writes)
        if next_reads is not None:
            targets = next_reads + tokens[:, None] * 4 + outputs
            tl.store(targets, tl.sigmoid(logits) + gate_eps, present[:, None] & (outputs < 4))
        mix = sinkhorn(logits, 8, ROUNDS, gate_eps)
        for cell in tl.static_range(16):
            tl.store(gates + tokens * 20 + 4 + cell, mix[cell], present)
    else:
        columns = tl.arange(0, BLOCK)
        streams = _four_loads(values + token * token_stride + columns, stream_stride, columns < WIDTH)
        norm_weights = tl.load(norm + columns, columns < WIDTH)
        if given_reads is None:
            own = _logits(sums, token + tl.arange(0, 1), base, scale, norm_eps, WIDTH, SLICES, SLICE_BLOCK)
            reads = tl.sigmoid(own) + gate_eps
        total = tl.zeros((BLOCK,), tl.float32)
        for i in tl.static_range(4):
            if given_reads is None:
                read = tl.sum(tl.sum(tl.where(outputs == i, reads, 0.0), 1), 0)
            else:
                read = tl.load(given_reads + token * 4 + i)
            total += read * streams[i].to(tl.float32)
        tl.store(x + token * WIDTH + columns, normed(total, norm_eps, WIDTH) * norm_weights, columns < WIDTH)


@triton.jit
def _logits(
    sums: tl.tensor, tokens: tl.tensor, base: tl.tensor, scale: tl.tensor, eps: float, WIDTH: tl.constexpr,
    SLICES: tl.constexpr, SLICE_BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[tokens, _SUMS], of which the first 24 columns are the gates' logits."""
    outputs = tl.arange(0, _SUMS)[None, :]
    offsets = tl.load(base + outputs, outputs < _SQUARES, 0.0)
    scales = tl.load(scale + tl.minimum(outputs // 4, 2))
    sums += tokens[:, None] * (SLICES * _SUMS) + outputs
    if tokens.shape[0] == 1:
        slices = tl.arange(0, SLICE_BLOCK)[:, None]
        totals = tl.sum(tl.load(sums + slices * _SUMS, slices < SLICES, 0.0), 0, keep_dims=True)
    else:  # One slice at a time, so that it is the tokens that Triton spreads over the threads.
        totals = tl.load(sums)
        for later in tl.static_range(1, SLICES):
            totals += tl.load(sums + later * _SUMS)
    squares = tl.sum(tl.where(outputs == _SQUARES, totals, 0.0), 1, keep_dims=True)
    return totals * tl.rsqrt(squares / (4 * WIDTH) + eps) * scales + offsets
