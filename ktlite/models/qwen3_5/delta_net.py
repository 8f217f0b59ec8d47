"""Gated DeltaNet, the linear attention. In place of a KV cache each value head has one matrix, the running state."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_attention.linear_attention.chunks import CHUNK
from gpu_attention.linear_attention.memory import PENDING_TOKENS, DeltaMemory, DeltaWeights
from gpu_attention.tokens import FEW_TOKENS
from ktlite.checkpoint.checkpoint import Expected
from ktlite.family.batch import Tile
from ktlite.family.blocks.parts import Parts, Tensors, matrices
from ktlite.family.contract import Numerics
from ktlite.family.state import RING_SLACK, Field, Ring
from ktlite.models.qwen3_5.config import TextConfig


@dataclass(frozen=True)
class DeltaNetShape:
    config: TextConfig

    @property
    def keys(self) -> int:
        return self.config.linear_num_key_heads * self.config.linear_key_head_dim

    @property
    def values(self) -> int:
        return self.config.linear_num_value_heads * self.config.linear_value_head_dim

    @property
    def channels(self) -> int:
        """Of the convolution: all queries, all keys and all values."""
        return 2 * self.keys + self.values

    def tensors(self, name: str) -> Tensors:
        hidden = self.config.hidden_size
        heads = self.config.linear_num_value_heads
        return matrices(
            name,
            in_proj_qkv=(self.channels, hidden),
            in_proj_z=(self.values, hidden),
            in_proj_b=(heads, hidden),
            in_proj_a=(heads, hidden),
            out_proj=(hidden, self.values),
        ) | {
            f"{name}.conv1d.weight": Expected((self.channels, 1, self.config.linear_conv_kernel_dim)),
            f"{name}.A_log": Expected((heads,)),
            f"{name}.dt_bias": Expected((heads,)),
            f"{name}.norm.weight": Expected((self.config.linear_value_head_dim,)),
        }

    def rings(self, numerics: Numerics) -> dict[str, Ring]:
        layers = self.config.linear_layers
        earlier = self.config.linear_conv_kernel_dim - 1
        dtype = numerics.activations
        heads = self.config.linear_num_value_heads
        ahead = FEW_TOKENS - RING_SLACK  # one kernel reads the earlier rows while it writes up to FEW_TOKENS new ones
        return {
            "inputs": Ring(layers, earlier, dtype, self.channels, reach=earlier + ahead),
            "pending": Ring(layers, PENDING_TOKENS, dtype, self.keys + self.values, reach=PENDING_TOKENS + ahead),
            "log_decays": Ring(layers, PENDING_TOKENS, torch.float32, heads, reach=PENDING_TOKENS + ahead),
        }

    def running(self) -> dict[str, Field]:
        layers = self.config.linear_layers
        return {
            "matrices": Field(layers, self.values, torch.float32, self.config.linear_key_head_dim),
            "folded": Field(layers, 1, torch.int32, self.config.linear_num_value_heads),
        }

    def scratch_bytes(self, numerics: Numerics) -> int:
        """For each token of a tile: the projections, twice; the convolution; the chunks' systems; the output."""
        systems = 2 * CHUNK * self.config.linear_num_value_heads
        return (3 * self.channels + 3 * self.values + systems) * numerics.activations.itemsize


class DeltaNet:
    def __init__(self, parts: Parts, config: TextConfig, name: str, layer: int) -> None:
        weights = parts.weights
        self._kernels = parts.kernels
        self._state = state = parts.state
        self._layer = layer
        self._projection = weights.matrix(*(f"{name}.in_proj_{part}" for part in ("qkv", "z", "b", "a")))
        group = config.linear_num_value_heads // config.linear_num_key_heads
        self._weights = DeltaWeights(
            convolution=weights.floats(f"{name}.conv1d.weight").squeeze(1).T.contiguous(),
            decay_rates=weights.floats(f"{name}.A_log").exp(),
            decay_bias=weights.floats(f"{name}.dt_bias"),
            norm=weights.floats(f"{name}.norm.weight"),  # the only norm that is not (1 + w)
            eps=config.rms_norm_eps,
            key_heads=config.linear_num_key_heads,
            key_dim=config.linear_key_head_dim,
            group=1 if config.ktlite_key_heads_alternate else group,
        )
        self._memory = DeltaMemory(
            *(state.running(field, layer) for field in ("matrices", "folded")),
            *(state.ring(field, layer) for field in ("inputs", "pending", "log_decays")),
        )
        self._out = weights.matrix(f"{name}.out_proj")

    def __call__(self, x: Tensor, tile: Tile) -> Tensor:
        kernels = self._kernels
        heads = kernels.gated_delta_net(kernels.linear(x, self._projection), self._weights, self._memory, tile.tokens)
        if tile.snapshot:
            self._state.save(tile.snapshot, self._layer)
        return kernels.linear(heads, self._out, torch.float32)
