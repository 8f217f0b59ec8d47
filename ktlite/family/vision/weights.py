"""An encoder's weights. They lie in RAM, and visit the device for as long as they are used."""

import mmap
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from cpu_experts.linux import round_up

_ALIGNMENT = 256
_SLICE_BYTES = 64 << 20  # of a projector's matrix, on the device at once


class Affine(NamedTuple):
    """A linear layer, or a norm's factors."""

    weight: Tensor
    bias: Tensor | None

    def split(self, rows: int) -> list["Affine"]:
        weights = self.weight.split(rows)
        biases = [None] * len(weights) if self.bias is None else self.bias.split(rows)
        return list(map(Affine, weights, biases))


class EncoderWeights:
    def __init__(
        self, sizes: Mapping[str, int], read: Callable[[str], Tensor], device: torch.device, dtype: torch.dtype
    ) -> None:
        """`sizes` are the tensors' bytes, and `dtype` is the one to compute in."""
        self.device = device
        self.dtype = dtype
        total = sum(round_up(size, _ALIGNMENT) for size in sizes.values())
        self.memory = np.frombuffer(mmap.mmap(-1, total, mmap.MAP_PRIVATE), np.uint8)  # one range, to be pinned
        self.in_ram: dict[str, Tensor] = {}  # as stored
        offset = 0
        for name, size in sizes.items():
            tensor = read(name)
            place = torch.from_numpy(self.memory[offset : offset + size])
            self.in_ram[name] = place.view(tensor.dtype).view(tensor.shape).copy_(tensor)
            offset += round_up(size, _ALIGNMENT)

    def tensor(self, name: str) -> Tensor:
        return self._upload(self.in_ram[name])

    def affine(self, module: str) -> Affine:
        return self._upload_affine(self._stored(module))

    def linear(self, x: Tensor, module: str) -> Tensor:
        """Some rows of the matrix at a time, since it may be larger than all else that the encoder holds."""
        whole = self._stored(module)
        rows = _SLICE_BYTES // whole.weight[0].nbytes
        return torch.cat([linear(x, *self._upload_affine(part)) for part in whole.split(rows)], -1)

    def _stored(self, module: str) -> Affine:
        return Affine(self.in_ram[f"{module}.weight"], self.in_ram.get(f"{module}.bias"))

    def _upload_affine(self, stored: Affine) -> Affine:
        return Affine(self._upload(stored.weight), None if stored.bias is None else self._upload(stored.bias))

    def _upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True).to(self.dtype)
