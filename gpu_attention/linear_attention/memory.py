"""A layer's weights and state, and reading that state inside a kernel.

S cannot be cut back, so it lags. A decode step leaves each token's k, u and log α *pending* in rings, and every step
adds the pending tokens to its own copy of S. Only when the rings are full are the older ones folded into the stored S,
which is thus written once in ten tokens. A longer run than a step's belongs to a prompt, and is folded at once.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.attention.rings import recalled_rows

PENDING_TOKENS = 16  # at most, at the end of a step
UNIT_EPS = 1e-6  # under the root, when queries and keys get unit length

_PENDING_TOKENS = tl.constexpr(PENDING_TOKENS)
_UNIT_EPS = tl.constexpr(UNIT_EPS)


@dataclass(frozen=True)
class DeltaWeights:
    """Tensors are float32. There are H value heads of V channels, and G key heads of K."""

    convolution: Tensor  # [taps, 2 G K + H V], the oldest input's first
    decay_rates: Tensor  # [H]: log α = -rate × softplus(a + bias)
    decay_bias: Tensor  # [H]
    norm: Tensor  # [V]
    eps: float
    key_heads: int
    key_dim: int
    group: int  # value head j has key head (j div group) mod G

    @property
    def heads(self) -> int:
        return len(self.decay_rates)

    @property
    def value_dim(self) -> int:
        return len(self.norm)

    @property
    def channels(self) -> int:
        return self.convolution.shape[1]

    def sizes(self) -> dict[str, Any]:
        """As the kernels' constants."""
        return {
            "KEY_HEADS": self.key_heads,
            "KEY_DIM": self.key_dim,
            "HEADS": self.heads,
            "VALUE_DIM": self.value_dim,
        }


@dataclass(frozen=True)
class DeltaMemory:
    """Within a lane each tensor is contiguous."""

    matrices: Tensor  # float32 [lanes, H V, K]: S, after the first `folded` positions. It is not read while that is 0
    folded: Tensor  # int32 [lanes, 1, H]; each head has its own, since no head's program can wait for another
    inputs: Tensor  # the convolution's: a ring of at least FEW_TOKENS + taps - 1 rows
    pending: Tensor  # a ring of rows [G K + H V] with k and u, at least PENDING_TOKENS + STEP_TOKENS long
    log_decays: Tensor  # float32: a ring of rows [H], as long

    def with_strides(self, *names: str) -> list[Tensor | int]:
        """As a kernel's arguments: each tensor, and the stride of its lanes."""
        tensors = [getattr(self, name) for name in names]
        return [argument for tensor in tensors for argument in (tensor, tensor.stride(0))]


def block_for(width: int) -> int:
    """A product takes no fewer than 16 columns."""
    return max(triton.next_power_of_2(width), 16)


@triton.jit
def convolved(
    position: tl.tensor, columns: tl.tensor, present: tl.tensor, inside: tl.tensor, start: tl.tensor,
    fresh_run: tl.tensor, fresh_stride: int, lane_inputs: tl.tensor, convolution: tl.tensor, TAPS: tl.constexpr,
    CHANNELS: tl.constexpr, INPUT_ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """SiLU of the causal convolution, in float32. `present` masks the positions, and `inside` the columns."""
    total = 0.0
    for tap in tl.static_range(TAPS):
        wanted = position - (TAPS - 1 - tap)
        rows = recalled_rows(wanted, start, fresh_run, fresh_stride, lane_inputs, CHANNELS, INPUT_ROWS)
        values = tl.load(rows + columns, inside & (present & (wanted >= 0)), 0.0)
        total += values.to(tl.float32) * tl.load(convolution + tap * CHANNELS + columns, inside, 0.0)
    return total * tl.sigmoid(total)


@triton.jit
def unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _UNIT_EPS)


@triton.jit
def log_decay(a: tl.tensor, rate: tl.tensor, bias: tl.tensor) -> tl.tensor:
    x = a.to(tl.float32) + bias
    small = tl.exp(-tl.abs(x))
    # Heads that remember for long have so small a softplus that 1 + small would round it away.
    log1p = tl.where(small < 0.01, small * (1 - small * (1 / 2 - small / 3)), tl.log(1 + small))
    return -rate * (tl.maximum(x, 0.0) + log1p)


@triton.jit
def with_pending(
    matrix: tl.tensor, first: tl.tensor, last: tl.tensor, key_row: tl.tensor, key_inside: tl.tensor,
    update_row: tl.tensor, value_inside: tl.tensor, decay_row: tl.tensor, WIDTH: tl.constexpr, HEADS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`matrix` [values, keys], moved on from position `first` to `last`. The pointers are into the rings' first row."""
    steps = tl.arange(0, _PENDING_TOKENS)
    present = first + steps < last
    slots = (first + steps) % ROWS
    log_decays = tl.load(decay_row + slots * HEADS, present, 0.0)
    keys = tl.load(key_row[None, :] + slots[:, None] * WIDTH, present[:, None] & key_inside[None, :], 0.0)
    updates = tl.load(update_row[None, :] + slots[:, None] * WIDTH, present[:, None] & value_inside[None, :], 0.0)
    later = tl.sum(tl.where(steps[None, :] > steps[:, None], log_decays[None, :], 0.0), 1)
    decayed = (updates.to(tl.float32) * tl.exp(later)[:, None]).to(keys.dtype)
    return tl.dot(tl.trans(decayed), keys, matrix * tl.exp(tl.sum(log_decays)), input_precision="ieee")
