"""What every piece of a network is built from."""

from dataclasses import dataclass

from torch.nn.functional import pad

from gpu_attention.dense.hyper_connection import STREAMS, HyperConnection
from gpu_attention.kernels import Kernels
from ktlite.family.state import State
from ktlite.family.weights import WeightReader
from ktlite.models.deepseek.config import CommonConfig
from ktlite.models.deepseek.tensors import GATES


@dataclass(frozen=True)
class Parts:
    config: CommonConfig
    weights: WeightReader
    kernels: Kernels
    state: State

    def hyper_connection(self, name: str | None, norm: str) -> HyperConnection:
        """A head's has only the gates that read, or without a name none. Zeros stand in for those that it lacks."""
        norm_weights = self.weights.floats(f"{norm}.weight")
        if name:
            projection, base, scale = (self.weights.floats(f"{name}_{part}") for part in ("fn", "base", "scale"))
        else:
            projection = norm_weights.new_zeros(0, STREAMS * len(norm_weights))
            base = scale = norm_weights.new_zeros(0)
        return HyperConnection(
            projection=pad(projection, (0, 0, 0, GATES - len(projection))),
            base=pad(base, (0, GATES - len(base))),
            scale=pad(scale, (0, 3 - len(scale))),
            norm=norm_weights,
            norm_eps=self.config.rms_norm_eps,
            gate_eps=self.config.hc_eps,
            sinkhorn_rounds=self.config.hc_sinkhorn_iters,
        )
