"""Looking up a matrix's rows by token id. The matrix may lie in pinned RAM, which the kernels read over PCIe."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import embedding

from gpu_attention.dense.linear import Matrix
from gpu_attention.dense.quantized import QuantizedMatrix
from gpu_attention.kernels import Check, kernel
from gpu_attention.sizes import cdiv

_SPAN = 1024


def look_up_twin(ids: Tensor, matrix: Matrix | QuantizedMatrix) -> Tensor:
    """Ids [T] to rows [T, in] on the ids' device: floats in their own type, and quantised weights as float32."""
    if isinstance(matrix, Matrix):
        return embedding(ids.to(matrix.values.device), matrix.values).to(ids.device)
    return matrix.decode(ids.to(matrix.memory.device)).to(ids.device)


@triton.jit(do_not_specialize_on_alignment=["ids"])
def _copy_rows(
    ids: tl.tensor, values: tl.tensor, stride: int, out: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(ids + token).to(tl.int64)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    tl.store(out + token * WIDTH + columns, tl.load(values + row * stride + columns, columns < WIDTH), columns < WIDTH)


@kernel(look_up_twin, Check(by_rows=True, tolerance=1e-6))
def look_up(ids: Tensor, matrix: Matrix | QuantizedMatrix) -> Tensor:
    if isinstance(matrix, QuantizedMatrix):
        return matrix.unpack(ids)
    values = matrix.values
    width = values.shape[1]
    rows = ids.new_empty(len(ids), width, dtype=values.dtype)
    _copy_rows[len(ids), cdiv(width, _SPAN)](ids.contiguous(), values, values.stride(0), rows, width, _SPAN)
    return rows
