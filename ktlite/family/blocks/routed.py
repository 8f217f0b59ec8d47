"""Routed experts in a checkpoint: each with a gate, an up and a down of its own, or a layer's in two stacks."""

from collections.abc import Mapping
from dataclasses import dataclass

from cpu_experts.activation import Activation
from cpu_experts.formats import Quantized
from cpu_experts.layout import matrix_shapes
from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.checkpoint import Expected
from ktlite.family.blocks.config import MoeConfig
from ktlite.family.blocks.parts import Tensors
from ktlite.family.expert_weights import conversion_of, formats_of, read_matrix, read_stacked_expert
from ktlite.family.experts import ExpertShape

_STACKS = ("gate_up_proj", "down_proj")  # of floats, as transformers keeps them. Each gate lies above its up


@dataclass(frozen=True, kw_only=True)
class RoutedShape:
    """Its methods count layers as `ExpertShape` does, among those that have experts."""

    modules: Mapping[int, str]  # the mixtures of experts, by the model's layers. A draft head's follow the last
    model_layers: int
    per_layer: int
    top_k: int
    hidden: int
    inter: int
    activation: Activation
    matrices: tuple[str, ...]  # the names of an expert's gate, up and down

    @classmethod
    def of(cls, config: MoeConfig, modules: Mapping[int, str], activation: Activation) -> "RoutedShape":
        return cls(
            modules=modules,
            model_layers=config.num_hidden_layers,
            per_layer=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            hidden=config.hidden_size,
            inter=config.intermediate_size,
            activation=activation,
            matrices=("w1", "w3", "w2"),
        )

    def tensors(self, checkpoint: Checkpoint | None = None) -> Tensors:
        """Apart, except in the layers for which this checkpoint has stacks."""
        shapes = [Expected(shape) for shape in matrix_shapes(self.hidden, self.inter)]
        tensors: Tensors = {}
        for module in self.modules.values():
            if checkpoint and (stacks := _stacks(checkpoint, module)):
                gate_and_up, down = stacks
                tensors[gate_and_up] = Expected((self.per_layer, 2 * self.inter, self.hidden))
                tensors[down] = Expected((self.per_layer, self.hidden, self.inter))
            else:
                for expert in range(self.per_layer):
                    tensors.update(zip(self._matrices(module, expert), shapes, strict=True))
        return tensors

    def describe(self, checkpoint: Checkpoint) -> ExpertShape:
        first_experts = (self._first_expert(checkpoint, module) for module in self.modules.values())
        return ExpertShape(
            formats=tuple(formats_of(checkpoint, names) for names in first_experts),
            per_layer=self.per_layer,
            top_k=self.top_k,
            hidden=self.hidden,
            inter=self.inter,
            activation=self.activation,
            dense_layers=tuple(layer for layer in range(self.model_layers) if layer not in self.modules),
            draft_layers=sum(layer >= self.model_layers for layer in self.modules),
        )

    def conversion(self, checkpoint: Checkpoint) -> str:
        """Quantised releases leave a draft head's experts in floats, but those change neither replies nor the cache."""
        main = (module for layer, module in self.modules.items() if layer < self.model_layers)
        return conversion_of(checkpoint, (self._first_expert(checkpoint, module) for module in main))

    def read(self, checkpoint: Checkpoint, layer: int, expert: int) -> list[Quantized]:
        module = list(self.modules.values())[layer]
        if stacks := _stacks(checkpoint, module):
            return read_stacked_expert(checkpoint, *stacks, expert)
        return [read_matrix(checkpoint, name) for name in self._matrices(module, expert)]

    def _matrices(self, module: str, expert: int) -> list[str]:
        return [f"{module}.experts.{expert}.{matrix}.weight" for matrix in self.matrices]

    def _first_expert(self, checkpoint: Checkpoint, module: str) -> list[str]:
        """The tensors that hold its gate, up and down."""
        if stacks := _stacks(checkpoint, module):
            gate_and_up, down = stacks
            return [gate_and_up, gate_and_up, down]
        return self._matrices(module, 0)


def _stacks(checkpoint: Checkpoint, module: str) -> tuple[str, str] | None:
    gate_and_up, down = (f"{module}.experts.{stack}" for stack in _STACKS)
    return (gate_and_up, down) if gate_and_up in checkpoint.tensors else None
