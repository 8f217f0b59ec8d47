"""Products with dense weights, which stay in the type they were stored in."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_attention.formats import expand_scales


@dataclass(frozen=True)
class Matrix:
    values: Tensor  # [out, in]: float8_e4m3fn, bfloat16, float16 or float32
    scales: Tensor | None = None  # for FP8, E8M0 bytes [out / block, in / block]

    def expand(self) -> Tensor:
        if self.scales is None:
            return self.values.float()
        rows, columns = self.scales.shape
        blocks = self.values.float().view(rows, len(self.values) // rows, columns, -1)
        return (blocks * expand_scales(self.scales)[:, None, :, None]).view(self.values.shape)


def linear_twin(x: Tensor, matrix: Matrix, dtype: torch.dtype | None = None, groups: int = 1) -> Tensor:
    """x [T, groups × in] to [T, out]. Each group of inputs meets its own share of the rows."""
    weights = matrix.expand().unflatten(0, (groups, -1))
    y = x.float().unflatten(1, (groups, -1)).transpose(0, 1) @ weights.mT
    return y.transpose(0, 1).flatten(1).to(dtype or x.dtype)


def swiglu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    return torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def gated_linear_twin(x: Tensor, matrix: Matrix, limit: float) -> Tensor:
    """SwiGLU of a matrix that holds the gate's rows and then as many up rows."""
    gate, up = linear_twin(x, matrix, torch.float32).chunk(2, 1)
    return swiglu(gate, up, limit).to(x.dtype)
