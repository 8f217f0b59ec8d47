"""Root-mean-square norms. Their weights are float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.card import await_inputs, starts_early
from gpu_attention.kernels import ROUNDING, Check, kernel
from gpu_attention.sizes import next_power_of_2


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


@kernel(rms_norm_twin, Check(tolerance=ROUNDING))
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    _norm_kernel[(len(x),)](
        x, x.stride(0), None, 0, 0.0, None, weight, eps, out, **_row_tile(len(weight)), launch_pdl=starts_early(),
    )  # fmt: skip
    return out


@kernel(add_rms_norm_twin, Check(tolerance=ROUNDING))
def add_rms_norm(
    residual: Tensor, update: Tensor, multiplier: float, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    total = residual.new_empty(residual.shape)
    out = residual.new_empty(residual.shape, dtype=dtype)
    _norm_kernel[(len(out),)](
        residual, residual.stride(0), update, update.stride(0), float(multiplier), total, weight, eps, out,
        **_row_tile(len(weight)), launch_pdl=starts_early(),
    )  # fmt: skip
    return total, out


def _row_tile(width: int) -> dict[str, int]:
    block = next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 256, 1), 8)}


@triton.jit
def normed(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`rms` inside a kernel: x is float32, and zero past WIDTH."""
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / WIDTH + eps)


@triton.jit
def _norm_kernel(
    x: tl.tensor, x_stride: int, update: tl.tensor, update_stride: int, multiplier: float, total: tl.tensor,
    weight: tl.tensor, eps: float, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weights = tl.load(weight + columns, inside)
    row = tl.load(x + token * x_stride + columns, inside, 0.0).to(tl.float32)
    if update is not None:
        row += multiplier * tl.load(update + token * update_stride + columns, inside, 0.0).to(tl.float32)
        tl.store(total + token * WIDTH + columns, row, inside)
    tl.store(out + token * WIDTH + columns, normed(row, eps, WIDTH) * weights, inside)
