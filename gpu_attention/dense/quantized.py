"""A dense matrix that stays in a weight format's blocks, as GGUF files hold most."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor


class BlockFormat(Protocol):
    """What the twins need of a weight format. A kernel would find its own half of the format by `name`."""

    name: str

    def plane_shapes(self, rows: int, columns: int) -> list[tuple[int, int]]: ...

    def decode(self, *planes: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    format: BlockFormat
    shape: tuple[int, int]  # [out, in]
    memory: Tensor  # uint8. It begins with the format's planes end to end, as an expert's matrix does

    def expand(self, rows: slice | Tensor = slice(None)) -> Tensor:
        memory = self.memory.cpu().numpy()
        chosen = rows if isinstance(rows, slice) else rows.cpu().numpy()
        planes = []
        start = 0
        for height, pitch in self.format.plane_shapes(*self.shape):
            planes.append(memory[start : start + height * pitch].reshape(height, pitch)[chosen])
            start += height * pitch
        return torch.from_numpy(self.format.decode(*planes)).to(self.memory.device)

    def look_up(self, ids: Tensor) -> Tensor:
        return self.expand(ids)
