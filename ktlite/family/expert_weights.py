"""One matrix of a routed expert, from a checkpoint. Many threads call these at once."""

import numpy as np

from cpu_experts.formats import MXFP4, Quantized
from cpu_experts.quantize import quantize_q8_0
from ktlite.checkpoint import Checkpoint
from ktlite.family.weights import not_finite

FLOATS_AS_Q8_0 = "Unquantised experts become Q8_0 while loading, which changes their weights by about 0.5%."

_NAN_SCALE = 0xFF
_VIEWS = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}  # NumPy has no BF16, so those stay bits


def read_mxfp4(checkpoint: Checkpoint, codes_name: str, scales_name: str) -> Quantized:
    scales = checkpoint.read(scales_name)
    if scales.max() == _NAN_SCALE:
        raise not_finite(checkpoint, scales_name)
    return Quantized(MXFP4, (checkpoint.read(codes_name), scales))


def read_as_q8_0(checkpoint: Checkpoint, name: str, index: int | None = None) -> Quantized:
    """A matrix of floats, or the one at `index` of a stack of them."""
    values = checkpoint.read(name, index).view(_VIEWS[checkpoint.tensors[name].dtype])
    try:
        return quantize_q8_0(values.astype(np.float32) if values.dtype == np.float16 else values)
    except ValueError as error:
        raise not_finite(checkpoint, name) from error


def halves(matrix: Quantized) -> list[Quantized]:
    """The gate and the up of a matrix that holds the rows of both."""
    return [
        Quantized(matrix.format, planes) for planes in zip(*(np.split(each, 2) for each in matrix.planes), strict=True)
    ]
