"""Looking up a matrix's rows by token id."""

from torch import Tensor
from torch.nn.functional import embedding

from gpu_attention.dense.linear import Matrix
from gpu_attention.dense.quantized import QuantizedMatrix
from gpu_attention.kernels import Check, kernel


def look_up_twin(ids: Tensor, matrix: Matrix | QuantizedMatrix) -> Tensor:
    """Ids [T] to rows [T, in]: floats in their own type, and quantised weights as float32."""
    return embedding(ids, matrix.values) if isinstance(matrix, Matrix) else matrix.decode(ids)


@kernel(look_up_twin, Check(by_rows=True, tolerance=1e-6))
def look_up(ids: Tensor, matrix: Matrix | QuantizedMatrix) -> Tensor:
    return embedding(ids, matrix.values) if isinstance(matrix, Matrix) else matrix.unpack(ids)
