"""Dense weights, from a checkpoint onto a device."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpu_attention.dense.linear import Matrix
from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.files import damaged
from ktlite.errors import CheckpointError

_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}


class WeightReader:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, advance: Callable[[int], None]) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self._advance = advance

    def tensor(self, name: str) -> Tensor:
        stored = self._checkpoint.tensors[name]
        tensor = torch.from_numpy(self._checkpoint.read(name)).to(self._device).view(_DTYPES[stored.dtype])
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

    def matrix(self, *names: str) -> Matrix:
        """The rows of these layers' weights, joined, so that one product serves them all."""
        values = _joined([self.tensor(f"{name}.weight") for name in names])
        if values.dtype != torch.float8_e4m3fn:
            return Matrix(values)
        return Matrix(values, _joined([self.tensor(f"{name}.scale") for name in names]))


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
