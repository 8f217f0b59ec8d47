"""Random matrices in each weight format, and what the gguf package reads in them."""

import numpy as np
import pytest
import torch

from cpu_experts.formats import FORMATS, Quantized
from gpu_attention.dense.quantized import QuantizedMatrix
from gpu_attention.formats import GPU_FORMATS
from tests.cpu_experts import reference
from tests.gpu_attention.products import DEVICE, meta

_DRAWN_ROWS = 61


def every_format(on_cpu=GPU_FORMATS):
    """As the parameter `weight_format`. Only those named `on_cpu` run under the interpreter."""
    formats = [pytest.param(FORMATS[name], marks=() if name in on_cpu else pytest.mark.gpu) for name in GPU_FORMATS]
    return pytest.mark.parametrize("weight_format", formats, ids=str)


def random_matrix(weight_format, rows, columns):
    """Any codes, with outputs a few times as large as the inputs. A large one repeats rows, in a random order."""
    rng = np.random.default_rng(int(torch.randint(1 << 30, ())))
    drawn = reference.random_matrix(rng, weight_format, min(rows, _DRAWN_ROWS), columns)
    order = rng.permutation(rows) % _DRAWN_ROWS
    return on_device(Quantized(weight_format, tuple(plane[order] for plane in drawn.planes)), columns)


def on_device(matrix, columns):
    memory = torch.from_numpy(np.concatenate([plane.reshape(-1) for plane in matrix.planes]))
    return QuantizedMatrix(matrix.format, (len(matrix.planes[0]), columns), memory.to(DEVICE))


def meta_matrix(name, rows, columns):
    memory = meta(FORMATS[name].matrix_bytes(rows, columns), dtype=torch.uint8)
    return QuantizedMatrix(FORMATS[name], (rows, columns), memory)


def dequantized(matrix):
    """As float64."""
    shapes = matrix.format.plane_shapes(*matrix.shape)
    parts = matrix.memory.cpu().split([height * pitch for height, pitch in shapes])
    planes = tuple(part.view(shape).numpy() for part, shape in zip(parts, shapes, strict=True))
    return torch.from_numpy(reference.dequantize(Quantized(matrix.format, planes))).to(DEVICE)
