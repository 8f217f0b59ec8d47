"""Routed experts that a checkpoint keeps apart, each with a gate, an up and a down of its own."""

from collections.abc import Mapping
from dataclasses import dataclass

from cpu_experts.activation import Activation
from cpu_experts.formats import Quantized
from cpu_experts.layout import matrix_shapes
from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.checkpoint import Expected
from ktlite.family.blocks.config import MoeConfig
from ktlite.family.blocks.parts import Tensors
from ktlite.family.expert_weights import conversion_of, formats_of, read_matrix
from ktlite.family.experts import ExpertShape

MATRICES = ("w1", "w3", "w2")  # gate, up and down


def expert_matrices(module: str, expert: int) -> list[str]:
    return [f"{module}.experts.{expert}.{matrix}.weight" for matrix in MATRICES]


@dataclass(frozen=True)
class RoutedShape:
    """Its methods count layers as `ExpertShape` does, among those that have experts."""

    config: MoeConfig
    modules: Mapping[int, str]  # the mixtures of experts, by the model's layers
    activation: Activation

    def tensors(self) -> Tensors:
        shapes = [Expected(shape) for shape in matrix_shapes(self.config.hidden_size, self.config.intermediate_size)]
        tensors: Tensors = {}
        for module in self.modules.values():
            for expert in range(self.config.num_local_experts):
                tensors.update(zip(expert_matrices(module, expert), shapes, strict=True))
        return tensors

    def describe(self, checkpoint: Checkpoint) -> ExpertShape:
        config = self.config
        return ExpertShape(
            formats=tuple(formats_of(checkpoint, names) for names in self._first_experts()),
            per_layer=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            hidden=config.hidden_size,
            inter=config.intermediate_size,
            activation=self.activation,
            dense_layers=tuple(layer for layer in range(config.num_hidden_layers) if layer not in self.modules),
        )

    def conversion(self, checkpoint: Checkpoint) -> str:
        return conversion_of(checkpoint, self._first_experts())

    def read(self, checkpoint: Checkpoint, layer: int, expert: int) -> list[Quantized]:
        module = list(self.modules.values())[layer]
        return [read_matrix(checkpoint, name) for name in expert_matrices(module, expert)]

    def _first_experts(self) -> list[list[str]]:
        return [expert_matrices(module, 0) for module in self.modules.values()]
