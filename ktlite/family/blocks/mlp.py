"""The gated MLP: a dense layer's, or a shared expert."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cpu_experts.activation import Activation
from ktlite.family.batch import Batch
from ktlite.family.blocks.parts import Parts, Tensors, matrices


@dataclass(frozen=True)
class MlpShape:
    hidden: int
    width: int
    activation: Activation

    def tensors(self, name: str) -> Tensors:
        inward = self.width, self.hidden
        return matrices(name, gate_proj=inward, up_proj=inward, down_proj=(self.hidden, self.width))


class GatedMlp:
    def __init__(self, parts: Parts, shape: MlpShape, name: str) -> None:
        self._kernels = parts.kernels
        self._activation = shape.activation
        self._gate_and_up = parts.weights.matrix(f"{name}.gate_proj", f"{name}.up_proj")
        self._down = parts.weights.matrix(f"{name}.down_proj")

    def __call__(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        """float32 [T, D]. It takes a batch only so that it can stand where a mixture of experts does."""
        activated = self._kernels.gated_linear(x, self._gate_and_up, self._activation)
        return self._kernels.linear(activated, self._down, torch.float32)
