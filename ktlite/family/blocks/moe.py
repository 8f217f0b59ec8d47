"""A mixture of experts: the router and any shared expert. The routed experts are the engine's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_attention.experts.router import Router, Scoring
from ktlite.checkpoint.checkpoint import Expected
from ktlite.family.batch import Batch, Gate
from ktlite.family.blocks.mlp import GatedMlp, MlpShape
from ktlite.family.blocks.parts import Parts, Tensors, matrices


@dataclass(frozen=True)
class MoeShape:
    """Its strings are names within the module."""

    hidden: int
    experts: int
    scoring: Scoring
    total: float = 1.0  # of the chosen experts' weights
    bias: str | None = None  # added to the scores, for choosing only
    shared: MlpShape | None = None
    shared_name: str = "shared_experts"
    shared_gate: str | None = None  # a linear layer with one output, whose sigmoid weighs the shared expert

    def tensors(self, name: str) -> Tensors:
        tensors = matrices(name, gate=(self.experts, self.hidden))
        if self.bias:
            tensors[f"{name}.{self.bias}"] = Expected((self.experts,))
        if self.shared:
            tensors |= self.shared.tensors(f"{name}.{self.shared_name}")
        if self.shared_gate:
            tensors[f"{name}.{self.shared_gate}.weight"] = Expected((1, self.hidden), may_be_zero=True)
        return tensors


class Moe:
    def __init__(self, parts: Parts, shape: MoeShape, name: str, expert_layer: int) -> None:
        """`expert_layer` is its place among the layers of `ExpertShape`."""
        weights = parts.weights
        self._kernels = parts.kernels
        self._expert_layer = expert_layer
        self._gate = weights.matrix(f"{name}.gate")
        bias = weights.floats(f"{name}.{shape.bias}") if shape.bias else None
        self._router = Router(shape.scoring, shape.total, bias)
        self._shared = GatedMlp(parts, shape.shared, f"{name}.{shape.shared_name}") if shape.shared else None
        self._shared_gate = weights.floats(f"{name}.{shape.shared_gate}.weight")[0] if shape.shared_gate else None

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """float32 [T, D]. The routed experts start first, so that the pools work during the shared one."""
        kernels = self._kernels
        batch.start_experts(self._expert_layer, x, Gate(self._gate, self._router), kernels)
        out = self._shared(x) if self._shared else torch.zeros_like(x, dtype=torch.float32)
        if self._shared_gate is not None:
            kernels.apply_gate(out, x, self._shared_gate)
        batch.experts.finish(out)
        return out
