"""The pieces that the main model and the draft blocks share."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cpu_experts.activation import Activation
from gpu_attention.dense.hyper_connection import STREAMS, Streams
from gpu_attention.experts.router import Router
from ktlite.family.batch import Batch, Gate
from ktlite.models.deepseek.attention import WindowAttention
from ktlite.models.deepseek.parts import Parts


class Residual(NamedTuple):
    """A tile's state between two sublayers."""

    streams: Streams
    update: Tensor | None = None  # the last sublayer's output, which the next hyper-connection writes into the streams


class Vocabulary:
    def __init__(self, parts: Parts, dtype: torch.dtype) -> None:
        self._kernels = parts.kernels
        self.dtype = dtype
        self._embedding = parts.weights.embedding("embed")
        self._head = parts.weights.matrix("head")

    def embed(self, ids: Tensor) -> Tensor:
        return self._kernels.look_up(ids, self._embedding).to(self.dtype)

    def streams(self, ids: Tensor) -> Streams:
        return Streams(self.embed(ids)[:, None].repeat(1, STREAMS, 1))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._kernels.linear(hidden, self._head, torch.float32)


class Layer:
    def __init__(self, parts: Parts, layer: int, attention: WindowAttention, image_bias: Tensor | None = None) -> None:
        config = parts.config
        weights = parts.weights
        name = parts.config.name_of(layer)
        self._layer = layer
        self._kernels = parts.kernels
        self._activation = Activation(config.swiglu_limit)
        self.to_attention = parts.hyper_connection(f"{name}.hc_attn", f"{name}.attn_norm")
        self.attention = attention
        self.to_experts = parts.hyper_connection(f"{name}.hc_ffn", f"{name}.ffn_norm")
        self._gate = weights.matrix(f"{name}.ffn.gate")
        if config.routes_by_table(layer):
            table = weights.indexes(f"{name}.ffn.gate.tid2eid", config.n_routed_experts)
            self._router = Router("sqrt_softplus", config.routed_scaling_factor, by_token=table)
        else:
            bias = weights.floats(f"{name}.ffn.gate.bias")
            self._router = Router("sqrt_softplus", config.routed_scaling_factor, bias=bias, image_bias=image_bias)
        self._shared_gate_up = weights.matrix(f"{name}.ffn.shared_experts.w1", f"{name}.ffn.shared_experts.w3")
        self._shared_down = weights.matrix(f"{name}.ffn.shared_experts.w2")

    def __call__(
        self, residuals: list[Residual], batch: Batch, tap: Callable[[int, Tensor], None] | None = None
    ) -> None:
        """Replaces each tile's residual in place, so that a long chunk never holds two copies of its streams.

        `tap` is shown each tile's number and its streams as the previous layer left them.
        """
        kernels = self._kernels
        inputs = []
        for index, tile in enumerate(batch.tiles):
            streams, x = kernels.hyper_connect(*residuals[index], self.to_attention)
            if tap:
                tap(index, streams.values)
            streams, x = kernels.hyper_connect(streams, self.attention(x, tile), self.to_experts)
            residuals[index] = Residual(streams)
            inputs.append(x)
        x = batch.join(inputs)
        del inputs

        for index, update in enumerate(batch.split(self.experts(x, batch))):
            residuals[index] = Residual(residuals[index].streams, update)

    def experts(self, x: Tensor, batch: Batch) -> Tensor:
        """The routed experts start first, so that the pools work while the device computes the shared one."""
        kernels = self._kernels
        batch.start_experts(self._layer, x, Gate(self._gate, self._router), kernels)
        out = kernels.linear(
            kernels.gated_linear(x, self._shared_gate_up, self._activation), self._shared_down, torch.float32
        )
        batch.experts.finish(out)
        return out
