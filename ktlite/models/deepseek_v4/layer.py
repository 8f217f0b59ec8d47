"""The pieces of V4 that the main model and the draft blocks share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from gpu_attention.dense.hyper_connection import STREAMS, HyperConnection, Streams
from gpu_attention.experts.router import Router
from gpu_attention.kernels import Kernels
from ktlite.family.batch import Batch
from ktlite.family.state import State
from ktlite.family.weights import WeightReader
from ktlite.models.deepseek_v4.attention import Attention
from ktlite.models.deepseek_v4.config import Config

# For each tile: its streams, and the last sublayer's output, which the next hyper-connection writes into them.
Carried = list[tuple[Streams, Tensor | None]]


@dataclass(frozen=True)
class Parts:
    """What every piece is built from."""

    config: Config
    weights: WeightReader
    kernels: Kernels
    state: State

    def hyper_connection(self, name: str, norm: str) -> HyperConnection:
        """A head's has only the gates that read. Zeros stand in for the others, whose results it never uses."""
        projection, base, scale = (self.weights.floats(f"{name}_{part}") for part in ("fn", "base", "scale"))
        return HyperConnection(
            projection=pad(projection, (0, 0, 0, 24 - len(projection))),
            base=pad(base, (0, 24 - len(base))),
            scale=pad(scale, (0, 3 - len(scale))),
            norm=self.weights.floats(f"{norm}.weight"),
            norm_eps=self.config.rms_norm_eps,
            gate_eps=self.config.hc_eps,
            sinkhorn_rounds=self.config.hc_sinkhorn_iters,
        )


class Vocabulary:
    def __init__(self, parts: Parts, dtype: torch.dtype) -> None:
        self._kernels, self.dtype = parts.kernels, dtype
        self._embedding, self._head = parts.weights.tensor("embed.weight"), parts.weights.matrix("head")

    def embed(self, ids: Tensor) -> Tensor:
        return embedding(ids, self._embedding).to(self.dtype)

    def streams(self, ids: Tensor) -> Streams:
        return Streams(self.embed(ids)[:, None].repeat(1, STREAMS, 1))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._kernels.linear(hidden, self._head, torch.float32)


class Layer:
    def __init__(self, parts: Parts, layer: int, attention: type[Attention] = Attention) -> None:
        config, weights, name = parts.config, parts.weights, parts.config.name_of(layer)
        self._layer, self._kernels, self._limit = layer, parts.kernels, config.swiglu_limit
        self.to_attention = parts.hyper_connection(f"{name}.hc_attn", f"{name}.attn_norm")
        self.attention = attention(config, layer, weights, parts.kernels, parts.state)
        self._to_experts = parts.hyper_connection(f"{name}.hc_ffn", f"{name}.ffn_norm")
        self._gate = weights.matrix(f"{name}.ffn.gate")
        if layer < min(config.num_hash_layers, config.num_hidden_layers):
            table = weights.indexes(f"{name}.ffn.gate.tid2eid", config.n_routed_experts)
            self._router = Router("sqrt_softplus", config.routed_scaling_factor, by_token=table)
        else:
            bias = weights.floats(f"{name}.ffn.gate.bias")
            self._router = Router("sqrt_softplus", config.routed_scaling_factor, bias=bias)
        self._shared_up = weights.matrix(f"{name}.ffn.shared_experts.w1", f"{name}.ffn.shared_experts.w3")
        self._shared_down = weights.matrix(f"{name}.ffn.shared_experts.w2")

    def __call__(self, carried: Carried, batch: Batch, tap: Callable[[int, Tensor], None] | None = None) -> None:
        """Works in place, so that a long chunk never holds two copies of its streams.

        `tap` is shown each tile's number and its streams as the previous layer left them.
        """
        kernels, inputs = self._kernels, []
        for index, tile in enumerate(batch.tiles):
            streams, x = kernels.hyper_connect(*carried[index], self.to_attention)
            if tap:
                tap(index, streams.values)
            streams, x = kernels.hyper_connect(streams, self.attention(x, tile), self._to_experts)
            carried[index] = streams, None
            inputs.append(x)
        x = batch.join(inputs)
        del inputs

        batch.experts.start(self._layer, x, kernels.linear(x, self._gate, torch.float32), self._router, batch)
        out = kernels.linear(kernels.gated_linear(x, self._shared_up, self._limit), self._shared_down, torch.float32)
        batch.experts.finish(out)
        carried[:] = [(streams, update) for (streams, _), update in zip(carried, batch.split(out), strict=True)]
