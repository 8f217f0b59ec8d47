"""Hot experts on the CPU device, where the pools' kernel is a hundred times faster than the torch twins."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cpu_experts.local import LocalExperts
from gpu_attention.experts import ExpertSlots
from gpu_attention.kernels import Kernels


def with_local_experts(kernels: Kernels, local: LocalExperts) -> Kernels:
    def mix_experts(x: Tensor, places: Tensor, weights: Tensor, slots: ExpertSlots, out: Tensor) -> None:
        if places.numpy().max() >= 0:
            out += torch.from_numpy(local.compute(x.float().numpy(), places.numpy(), weights.numpy()))

    def grouped_experts(
        x: Tensor, pairs: Tensor, blocks: Tensor, weights: Tensor, slots: ExpertSlots, out: Tensor
    ) -> None:
        places = np.repeat(blocks.numpy()[:, :1], blocks.numpy()[:, 2], 0)
        inputs, shares = x[pairs // weights.shape[1]].float(), weights.view(-1, 1)[pairs]
        out[pairs] = torch.from_numpy(local.compute(inputs.numpy(), places, shares.numpy())).to(out.dtype)

    return replace(kernels, mix_experts=mix_experts, grouped_experts=grouped_experts)
