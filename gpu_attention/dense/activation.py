"""SwiGLU and its variants, for the twins and for the kernels."""

from typing import Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor


class Activation(Protocol):
    """A named tuple, since kernels take it as a constant. `swiglu` says what it means."""

    @property
    def limit(self) -> float: ...

    @property
    def alpha(self) -> float: ...

    @property
    def up_offset(self) -> float: ...


def swiglu(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    gate = gate.clamp(max=activation.limit)
    up = up.clamp(-activation.limit, activation.limit)
    if activation.up_offset != 0:
        up = up + activation.up_offset
    if activation.alpha == 1:
        return torch.nn.functional.silu(gate) * up
    return gate * torch.sigmoid(activation.alpha * gate) * up


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    LIMIT: tl.constexpr = ACTIVATION.limit
    # Comparisons let a NaN through, where a minimum would replace it.
    gate = tl.where(gate > LIMIT, LIMIT, gate)
    up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if ACTIVATION.up_offset != 0:
        up += ACTIVATION.up_offset
    return gate / (1 + tl.exp(-ACTIVATION.alpha * gate)) * up
