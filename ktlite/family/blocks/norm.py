"""Root-mean-square norms."""

from dataclasses import dataclass

from torch import Tensor

from ktlite.checkpoint.checkpoint import Expected
from ktlite.family.blocks.parts import Parts
from ktlite.family.weights import WeightReader


@dataclass(frozen=True)
class NormShape:
    eps: float
    offset: float = 0.0  # 1 for a norm that multiplies by (1 + w)

    def expected(self, width: int) -> Expected:
        return Expected((width,), may_be_zero=self.offset != 0)

    def weight(self, weights: WeightReader, name: str) -> Tensor:
        """What the norm multiplies by, as float32."""
        return weights.floats(f"{name}.weight") + self.offset


class Norm:
    def __init__(self, parts: Parts, shape: NormShape, name: str) -> None:
        self._kernels = parts.kernels
        self._dtype = parts.numerics.activations
        self._eps = shape.eps
        self._weight = shape.weight(parts.weights, name)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._eps)

    def add(self, residual: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        """The float32 residual with the update added, and its norm."""
        return self._kernels.add_rms_norm(residual, update, 1.0, self._weight, self._eps, self._dtype)
