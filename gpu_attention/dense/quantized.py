"""A matrix that stays in a weight format's blocks, as GGUF files hold most."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_attention.dense.quantized_kernels import expand_rows
from gpu_attention.formats import gpu_format
from gpu_attention.formats.format import WeightFormat
from gpu_attention.sizes import cdiv

_SAMPLE_STRIDE = 127


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    format: WeightFormat
    shape: tuple[int, int]  # [out, in]
    memory: Tensor  # uint8. It begins with the format's planes end to end, as an expert's matrix does

    def expand(self, rows: slice = slice(None)) -> Tensor:
        """To float32, for the twins.

        On a GPU they need billions of weights, which would take the plain decoder minutes. So a kernel stands in for
        it, as long as both agree on a sample of the rows.
        """
        if not self.memory.is_cuda:
            return self.decode(rows)
        ids = torch.arange(*rows.indices(self.shape[0]), dtype=torch.int32, device=self.memory.device)
        weights = self.unpack(ids)
        sample = self.decode(ids[::_SAMPLE_STRIDE])
        is_right = torch.allclose(weights[::_SAMPLE_STRIDE], sample, rtol=1e-6, atol=1e-20, equal_nan=True)
        return weights if is_right else self.decode(rows)

    def decode(self, rows: slice | Tensor) -> Tensor:
        """By the format's plain decoder, on the CPU."""
        planes = []
        start = 0
        for height, pitch in self.format.plane_shapes(*self.shape):
            planes.append(self.memory[start : start + height * pitch].view(height, pitch)[rows].cpu().numpy())
            start += height * pitch
        return torch.from_numpy(self.format.decode(*planes)).to(self.memory.device)

    def unpack(self, ids: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """The same by a kernel, which a CUDA graph can capture."""
        height, width = self.shape
        weight_format = gpu_format(self.format)
        weights = torch.empty(len(ids), width, dtype=dtype, device=ids.device)
        rows = 16
        step = 256
        expand_rows[cdiv(len(ids), rows), cdiv(width, step)](
            ids.contiguous(), self.memory, weight_format.grid_on(ids.device), weights, len(ids), height, width,
            weight_format, rows, step,
        )  # fmt: skip
        return weights
