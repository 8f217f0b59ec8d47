"""V4's forward pass."""

from collections.abc import Generator

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from gpu_attention.hyper_connection import STREAMS, HyperConnection, Streams
from gpu_attention.kernels import Kernels
from gpu_attention.router import Router
from ktlite.checkpoint.weights import WeightReader
from ktlite.layers.batch import Batch
from ktlite.layers.state import State
from ktlite.models.deepseek_v4.attention import Attention
from ktlite.models.deepseek_v4.config import Config

# For each tile: its streams, and the last sublayer's output, which the next hyper-connection writes into them.
Carried = list[tuple[Streams, Tensor | None]]


class Network:
    def __init__(
        self, config: Config, weights: WeightReader, kernels: Kernels, state: State, dtype: torch.dtype
    ) -> None:
        self._kernels, self._dtype = kernels, dtype
        self._embedding = weights.tensor("embed.weight")
        self._layers = [Layer(config, layer, weights, kernels, state) for layer in range(config.num_hidden_layers)]
        self._to_head = _hyper_connection(config, weights, "hc_head", "norm")
        self._head = weights.matrix("head")

    def forward(self, batch: Batch) -> Generator[None, None, Tensor]:
        carried: Carried = [(self._embed(tile.ids), None) for tile in batch.tiles]
        for layer in self._layers:
            layer(carried, batch)
            yield
        return batch.join([self._kernels.hyper_connect(*each, self._to_head)[1] for each in carried])

    def logits(self, hidden: Tensor) -> Tensor:
        return self._kernels.linear(hidden, self._head, torch.float32)

    def _embed(self, ids: Tensor) -> Streams:
        return Streams(embedding(ids, self._embedding).to(self._dtype)[:, None].repeat(1, STREAMS, 1))


class Layer:
    def __init__(self, config: Config, layer: int, weights: WeightReader, kernels: Kernels, state: State) -> None:
        self._layer, self._kernels, self._limit = layer, kernels, config.swiglu_limit
        name = f"layers.{layer}"
        self._to_attention = _hyper_connection(config, weights, f"{name}.hc_attn", f"{name}.attn_norm")
        self._attention = Attention(config, layer, weights, kernels, state)
        self._to_experts = _hyper_connection(config, weights, f"{name}.hc_ffn", f"{name}.ffn_norm")
        self._gate = weights.matrix(f"{name}.ffn.gate")
        if layer < config.num_hash_layers:
            table = weights.indexes(f"{name}.ffn.gate.tid2eid", config.n_routed_experts)
            self._router = Router("sqrt_softplus", config.routed_scaling_factor, by_token=table)
        else:
            bias = weights.floats(f"{name}.ffn.gate.bias")
            self._router = Router("sqrt_softplus", config.routed_scaling_factor, bias=bias)
        self._shared_up = weights.matrix(f"{name}.ffn.shared_experts.w1", f"{name}.ffn.shared_experts.w3")
        self._shared_down = weights.matrix(f"{name}.ffn.shared_experts.w2")

    def __call__(self, carried: Carried, batch: Batch) -> None:
        """Works in place, so that a long chunk never holds two copies of its streams."""
        kernels, inputs = self._kernels, []
        for index, tile in enumerate(batch.tiles):
            streams, x = kernels.hyper_connect(*carried[index], self._to_attention)
            streams, x = kernels.hyper_connect(streams, self._attention(x, tile), self._to_experts)
            carried[index] = streams, None
            inputs.append(x)
        x = batch.join(inputs)
        del inputs

        batch.experts.start(self._layer, x, kernels.linear(x, self._gate, torch.float32), self._router, batch)
        out = kernels.linear(kernels.gated_linear(x, self._shared_up, self._limit), self._shared_down, torch.float32)
        batch.experts.finish(out)
        carried[:] = [(streams, update) for (streams, _), update in zip(carried, batch.split(out), strict=True)]


def _hyper_connection(config: Config, weights: WeightReader, name: str, norm: str) -> HyperConnection:
    """The head's has only the gates that read. Zeros stand in for the others, whose results it never uses."""
    projection, base, scale = (weights.floats(f"{name}_{part}") for part in ("fn", "base", "scale"))
    return HyperConnection(
        projection=pad(projection, (0, 0, 0, 24 - len(projection))),
        base=pad(base, (0, 24 - len(base))),
        scale=pad(scale, (0, 3 - len(scale))),
        norm=weights.floats(f"{norm}.weight"),
        norm_eps=config.rms_norm_eps,
        gate_eps=config.hc_eps,
        sinkhorn_rounds=config.hc_sinkhorn_iters,
    )
