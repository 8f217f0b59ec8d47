"""Zeros in the place of a checkpoint's dense weights, for a model whose results nobody uses."""

import math

import torch
from torch import Tensor

from cpu_experts.dense.quantized import memory_bytes
from cpu_experts.formats import FORMATS
from gpu_attention.dense.quantized import QuantizedMatrix
from ktlite.checkpoint import Checkpoint
from ktlite.family.weights import TORCH_TYPES, WeightReader


class BlankWeights(WeightReader):
    """They have the true shapes, types and strides. No file is read."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        super().__init__(checkpoint, device, lambda size: None)

    def tensor(self, name: str) -> Tensor:
        stored = self._checkpoint.tensors[name]
        dtype = torch.float32 if stored.dtype in FORMATS else TORCH_TYPES[stored.dtype]
        return torch.zeros(stored.shape, dtype=dtype, device=self._device)

    def _quantized(self, names: list[str]) -> QuantizedMatrix:
        parts = [self._checkpoint.tensors[name] for name in names]
        weight_format = FORMATS[parts[0].dtype]
        shape = sum(math.prod(part.shape[:-1]) for part in parts), parts[0].shape[-1]
        memory = torch.zeros(memory_bytes(weight_format, *shape), dtype=torch.uint8, device=self._device)
        return QuantizedMatrix(weight_format, shape, memory)
