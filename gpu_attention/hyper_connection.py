"""Hyper-connections: a token's state is four streams, which each sublayer reads from and writes to by learned gates."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_attention.norm import rms

STREAMS = 4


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


def hyper_connect_twin(streams: Streams, update: Tensor | None, weights: HyperConnection) -> tuple[Streams, Tensor]:
    """End one sublayer by writing its `update` [T, D] (float32 or the streams' type), and give the next its input."""
    values = streams.values
    if update is not None and streams.gates is not None:
        write, mix = streams.gates[:, :STREAMS], streams.gates[:, STREAMS:].unflatten(1, (STREAMS, STREAMS))
        values = (write[:, :, None] * update.float()[:, None] + mix.mT @ values.float()).to(values.dtype)

    logits = rms(values.flatten(1), weights.norm_eps) @ weights.projection.T
    sizes = [STREAMS, STREAMS, STREAMS * STREAMS]
    read, write, mix = (
        part * scale + base
        for part, scale, base in zip(logits.split(sizes, 1), weights.scale, weights.base.split(sizes), strict=True)
    )
    x = ((read.sigmoid() + weights.gate_eps)[:, :, None] * values.float()).sum(1)
    mix = _sinkhorn(mix.unflatten(1, (STREAMS, STREAMS)), weights.sinkhorn_rounds, weights.gate_eps)
    gates = torch.cat([2 * write.sigmoid(), mix.flatten(1)], 1)
    return Streams(values, gates), (rms(x, weights.norm_eps) * weights.norm).to(values.dtype)


def _sinkhorn(logits: Tensor, rounds: int, eps: float) -> Tensor:
    """Trained weights do not converge here, so the order and the number of rounds are part of the model."""
    mix = logits.softmax(2) + eps
    mix = mix / (mix.sum(1, keepdim=True) + eps)
    for _ in range(rounds - 1):
        mix = mix / (mix.sum(2, keepdim=True) + eps)
        mix = mix / (mix.sum(1, keepdim=True) + eps)
    return mix
