"""A layer's weights and state.

S cannot be cut back, so it lags. A decode step leaves each token's k, u and log α *pending* in rings, and every step
reads those beside S. Only when too many are pending are the older ones folded into S, which is thus written once in ten
tokens. A run of more than FEW_TOKENS belongs to a prompt, which is never taken back, and is folded at once.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gpu_attention.tokens import FEW_TOKENS

PENDING_TOKENS = FEW_TOKENS  # at most, with those of the run that has just ended
UNIT_EPS = 1e-6  # under the root, when queries and keys get unit length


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
    pending: Tensor  # a ring of rows [G K + H V] with k and u, at least PENDING_TOKENS + FEW_TOKENS long
    log_decays: Tensor  # float32: a ring of rows [H], as long

    def with_strides(self, *names: str) -> list[Tensor | int]:
        """As a kernel's arguments: each tensor, and the stride of its lanes."""
        tensors = [getattr(self, name) for name in names]
        return [argument for tensor in tensors for argument in (tensor, tensor.stride(0))]
