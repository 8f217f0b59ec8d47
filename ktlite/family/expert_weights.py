"""One matrix of a routed expert, from a checkpoint. Many threads call these at once."""

from collections.abc import Iterable

import numpy as np

from cpu_experts.formats import FORMATS, MXFP4, Q8_0, Quantized, WeightFormat
from cpu_experts.formats.mxfp4 import NAN_SCALE
from cpu_experts.layout import ExpertFormats
from cpu_experts.quantize import quantize_q8_0
from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.checkpoint import FLOATS
from ktlite.family.weights import not_finite

FLOATS_AS_Q8_0 = "Unquantised experts become Q8_0 while loading, which changes their weights by about 0.5%."

_VIEWS = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}  # NumPy has no BF16, so those stay bits


def formats_of(checkpoint: Checkpoint, names: Iterable[str]) -> ExpertFormats:
    """In which an expert is kept, given the tensors that hold its gate, up and down."""
    return ExpertFormats(*(_format_of(checkpoint.tensors[name].dtype) for name in names))


def conversion_of(checkpoint: Checkpoint, experts: Iterable[Iterable[str]]) -> str:
    """A sentence, if any tensor of these experts is not used as it is stored."""
    has_floats = any(checkpoint.tensors[name].dtype in FLOATS for names in experts for name in names)
    return FLOATS_AS_Q8_0 if has_floats else ""


def read_matrix(checkpoint: Checkpoint, name: str) -> Quantized:
    """From any format, from floats, or from DeepSeek's MXFP4, which has a `.scale` beside its `.weight`."""
    dtype = checkpoint.tensors[name].dtype
    if dtype in FORMATS:
        return checkpoint.read_quantized(name)
    if dtype in FLOATS:
        return read_as_q8_0(checkpoint, name)
    scales_name = name.removesuffix("weight") + "scale"
    scales = checkpoint.read(scales_name)
    if scales.max() == NAN_SCALE:
        raise not_finite(checkpoint, scales_name)
    return Quantized(MXFP4, (checkpoint.read(name), scales))


def read_stacked_expert(checkpoint: Checkpoint, gate_and_up: str, down: str, expert: int) -> list[Quantized]:
    """Its gate, up and down, from two stacks of floats. The first has each expert's gate above its up."""
    return [*halves(read_as_q8_0(checkpoint, gate_and_up, expert)), read_as_q8_0(checkpoint, down, expert)]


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


def _format_of(dtype: str) -> WeightFormat:
    if dtype in FORMATS:
        return FORMATS[dtype]
    return Q8_0 if dtype in FLOATS else MXFP4
