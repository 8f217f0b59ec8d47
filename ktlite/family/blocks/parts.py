"""What every block is built from."""

from dataclasses import dataclass

from gpu_attention.kernels import Kernels
from ktlite.checkpoint.checkpoint import Expected
from ktlite.family.contract import Numerics
from ktlite.family.state import State
from ktlite.family.weights import WeightReader

Tensors = dict[str, Expected]


@dataclass(frozen=True)
class Parts:
    weights: WeightReader
    kernels: Kernels
    state: State
    numerics: Numerics


def matrices(name: str, **shapes: tuple[int, int]) -> Tensors:
    """The weights of a module's linear layers, each [outputs, inputs]."""
    return {f"{name}.{layer}.weight": Expected(shape) for layer, shape in shapes.items()}
