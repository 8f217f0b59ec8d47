"""Engram's update: a looked-up value joins each stream, as far as the stream resembles its looked-up key."""

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.card import await_inputs, starts_early
from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.dense.hyper_connection import STREAMS, Streams
from gpu_attention.dense.norm import rms
from gpu_attention.kernels import ROUNDING, Arguments, Check, kernel
from gpu_attention.sizes import next_power_of_2
from gpu_attention.tokens import FEW_TOKENS

_LEAST_MATCH = 1e-6
_STREAMS, _LEAST = tl.constexpr(STREAMS), tl.constexpr(_LEAST_MATCH)


def add_engram_twin(streams: Streams, update: Tensor | None, looked_up: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The streams' values [T, 4, D], once the last sublayer's `update` has been written to them, and then the Engram.

    `looked_up` [T, 5 D] is a key for each stream and then the value. `weight` is float32 [4, D].
    """
    values = streams.values
    if update is not None and streams.gates is not None:
        write, mix = streams.gates.tensor_split([STREAMS], 1)
        mixed = mix.unflatten(1, (STREAMS, STREAMS)).mT @ values.float()
        values = (write[:, :, None] * update.float()[:, None] + mixed).to(values.dtype)
    keys, value = looked_up.float().unflatten(1, (STREAMS + 1, -1)).split([STREAMS, 1], 1)
    match = (rms(values, eps) * weight * rms(keys, eps)).sum(2, keepdim=True) * values.shape[2] ** -0.5
    gate = (match.sign() * match.abs().clamp_min(_LEAST_MATCH).sqrt()).sigmoid()
    return (values.float() + gate * value).to(values.dtype)


def _examples(
    random: RandomInputs, streams: Streams, update: Tensor | None, looked_up: Tensor, weight: Tensor, eps: float
) -> Iterator[Arguments]:
    """A model's own Engram may be small beside its streams, which would hide a wrong gate."""
    count = min(len(looked_up), FEW_TOKENS)
    gates = None if streams.gates is None else random.like(streams.gates, count) / 2
    own_update = None if update is None else random.like(update, count)
    own_streams = Streams(random.like(streams.values, count), gates)
    yield own_streams, own_update, random.like(looked_up, count), random.like(weight), eps


@kernel(add_engram_twin, Check(examples=_examples, tolerance=ROUNDING))
def add_engram(streams: Streams, update: Tensor | None, looked_up: Tensor, weight: Tensor, eps: float) -> Tensor:
    old = streams.values
    count, _, width = old.shape
    gates = None if update is None else streams.gates
    new = old.new_empty(old.shape)
    block = next_power_of_2(width)
    _engram_kernel[(count * STREAMS,)](
        old, old.stride(0), old.stride(1), gates, 0 if gates is None else gates.stride(0), update,
        0 if update is None else update.stride(0), looked_up, looked_up.stride(0), weight, eps, new, width, block,
        num_warps=min(max(block // 512, 1), 16), launch_pdl=starts_early(),
    )  # fmt: skip
    return new


@triton.jit
def _engram_kernel(
    old: tl.tensor, token_stride: int, stream_stride: int, gates: tl.tensor, gates_stride: int, update: tl.tensor,
    update_stride: int, looked_up: tl.tensor, looked_up_stride: int, weight: tl.tensor, eps: float, new: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One stream of one token."""
    await_inputs()
    token = tl.program_id(0).to(tl.int64) // _STREAMS
    stream = tl.program_id(0) % _STREAMS
    channels = tl.arange(0, BLOCK)
    inside = channels < WIDTH
    sources = old + token * token_stride + channels
    if gates is None:
        x = tl.load(sources + stream * stream_stride, inside, 0).to(tl.float32)
    else:
        own_gates = gates + token * gates_stride + stream
        x = tl.load(own_gates) * tl.load(update + token * update_stride + channels, inside, 0).to(tl.float32)
        for source in tl.static_range(_STREAMS):
            mixed = tl.load(sources + source * stream_stride, inside, 0).to(tl.float32)
            x += tl.load(own_gates + (1 + source) * _STREAMS) * mixed
        x = x.to(new.dtype.element_ty).to(tl.float32)

    own = looked_up + token * looked_up_stride + channels
    key = tl.load(own + stream * WIDTH, inside, 0).to(tl.float32)
    match = tl.sum(x * key * tl.load(weight + stream * WIDTH + channels, inside, 0)) * WIDTH**-0.5
    match *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.rsqrt(tl.sum(key * key) / WIDTH + eps)
    root = tl.sqrt(tl.maximum(tl.abs(match), _LEAST))
    gate = tl.sigmoid(tl.where(match < 0, -root, tl.where(match > 0, root, match)))
    value = tl.load(own + _STREAMS * WIDTH, inside, 0).to(tl.float32)
    tl.store(new + (token * _STREAMS + stream) * WIDTH + channels, x + gate * value, inside)
