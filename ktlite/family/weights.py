"""Dense weights, from a checkpoint onto a device."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from cpu_experts.dense.quantized import join_planes, memory_bytes
from cpu_experts.formats import FORMATS, Quantized
from gpu_attention.dense.linear import AnyMatrix, Matrix, StackedMatrix
from gpu_attention.dense.quantized import QuantizedMatrix
from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.checkpoint import FLOATS
from ktlite.checkpoint.files import damaged
from ktlite.errors import CheckpointError

TORCH_TYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}


class WeightReader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        advance: Callable[[int], None],
        embedding_memory: np.ndarray | None = None,
    ) -> None:
        """`embedding_memory` is RAM that the device can read, of `embedding_bytes`."""
        self._checkpoint = checkpoint
        self._device = device
        self._advance = advance
        self._embedding_memory = embedding_memory

    def tensor(self, name: str) -> Tensor:
        """In its stored type, or as float32 if it is quantised."""
        stored = self._checkpoint.tensors[name]
        if stored.dtype in FORMATS:
            return torch.from_numpy(self._read_blocks(name).decode()).view(stored.shape).to(self._device)
        tensor = torch.from_numpy(self._checkpoint.read(name)).to(self._device).view(TORCH_TYPES[stored.dtype])
        if not _is_finite(tensor):
            raise not_finite(self._checkpoint, name)
        self._advance(stored.size)
        return tensor

    def floats(self, name: str) -> Tensor:
        return self.tensor(name).float()

    def indexes(self, name: str, limit: int) -> Tensor:
        tensor = self.tensor(name)
        if tensor.min() < 0 or tensor.max() >= limit:
            raise damaged(self._checkpoint.tensors[name].file, f"holds values outside 0 to {limit - 1} in {name}")
        return tensor.int()

    def kv_scales(self, attention: str) -> tuple[float, float]:
        return self._checkpoint.kv_scales(attention)

    def matrix(self, *names: str) -> AnyMatrix:
        """The rows of these layers' weights, joined, so that one product serves them all. They keep their size."""
        parts = tuple(self._alike(list(run)) for _, run in groupby(names, self._type_of))
        return parts[0] if len(parts) == 1 else StackedMatrix(parts)

    def embedding(self, name: str) -> Matrix | QuantizedMatrix:
        """A matrix whose rows can also be looked up. Read it before the head, whose room it takes on its way to RAM."""
        matrix = self._alike([name])
        if self._embedding_memory is None:
            return matrix
        memory = torch.from_numpy(self._embedding_memory)
        if isinstance(matrix, QuantizedMatrix):
            return replace(matrix, memory=memory.copy_(matrix.memory))
        return Matrix(memory.view(matrix.values.dtype).view(matrix.shape).copy_(matrix.values))

    def _type_of(self, name: str) -> str:
        dtype = self._checkpoint.tensors[f"{name}.weight"].dtype
        if dtype in FLOATS and self._device.type == "cuda":
            return "floats"  # a GPU's product takes one tensor, so floats are joined in a type that holds them all
        return dtype

    def _alike(self, names: list[str]) -> Matrix | QuantizedMatrix:
        if self._type_of(names[0]) in FORMATS:
            return self._quantized([f"{name}.weight" for name in names])
        values = _joined([self.tensor(f"{name}.weight") for name in names])
        if values.dtype != torch.float8_e4m3fn:
            return Matrix(values)
        return Matrix(values, _joined([self.tensor(f"{name}.scale") for name in names]))

    def _quantized(self, names: list[str]) -> QuantizedMatrix:
        parts = [self._read_blocks(name) for name in names]
        weight_format = parts[0].format
        shape = sum(len(part.planes[0]) for part in parts), self._checkpoint.tensors[names[0]].shape[-1]
        memory = torch.empty(memory_bytes(weight_format, *shape), dtype=torch.uint8)
        join_planes(parts, memory.numpy())
        return QuantizedMatrix(weight_format, shape, memory.to(self._device))

    def _read_blocks(self, name: str) -> Quantized:
        matrix = self._checkpoint.read_quantized(name)
        self._advance(self._checkpoint.tensors[name].size)
        return matrix


def embedding_bytes(checkpoint: Checkpoint, name: str) -> int:
    """Of what `WeightReader.embedding` makes of it."""
    stored = checkpoint.tensors[f"{name}.weight"]
    return memory_bytes(FORMATS[stored.dtype], *stored.shape) if stored.dtype in FORMATS else stored.size


def not_finite(checkpoint: Checkpoint, name: str) -> CheckpointError:
    return damaged(checkpoint.tensors[name].file, f"holds NaN or infinity in {name}")


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _is_finite(tensor: Tensor) -> bool:
    if tensor.dtype == torch.float8_e4m3fn:  # it has no infinity, and NaN has all seven low bits set
        return int((tensor.view(torch.uint8) & 0x7F).max()) < 0x7F
    if tensor.dtype == torch.uint8:  # E8M0 scales, in which 0xFF is NaN
        return int(tensor.max()) < 0xFF
    return all(bool(extreme.isfinite()) for extreme in tensor.aminmax())
