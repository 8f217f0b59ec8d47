"""Root-mean-square norms. Their weights are float32."""

import torch
from torch import Tensor


def rms(x: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def rms_norm_twin(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x [T, D] may be a range of a wider tensor's columns."""
    return (rms(x, eps) * weight).to(x.dtype)


def add_rms_norm_twin(
    residual: Tensor, update: Tensor, multiplier: float, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The float32 residual with a multiple of `update` added, and its norm as `dtype`."""
    residual = torch.add(residual, update, alpha=multiplier)
    return residual, (rms(residual, eps) * weight).to(dtype)
