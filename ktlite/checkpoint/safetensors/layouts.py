"""Which of a safetensors checkpoint's tensors make up a quantised matrix, and in what format. Only headers are read.

The tensors of a matrix M are called M.suffix. Their suffixes, types and shapes decide its format.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from cpu_experts.formats import MXFP4, WeightFormat
from cpu_experts.formats.format import SUB_BLOCK
from cpu_experts.formats.fp8 import FP8_BLOCK, FP8_BLOCK32, FP8_ROW, MXFP8
from cpu_experts.formats.nvfp4 import NVFP4, NVFP4_CT
from ktlite.checkpoint.checkpoint import FLOATS
from ktlite.checkpoint.stored import Stored
from ktlite.errors import CheckpointError

FP8_TILE = 128  # the rows, and the columns, that share a scale in block FP8

# For engines that round activations or the KV cache. None is folded into the weights.
CALIBRATION = {"input_scale", "input_scale_2", "input_global_scale", "k_scale", "v_scale", "q_scale", "prob_scale"}

_CODES = ("weight", "weight_packed")
_SCALES = ("weight_scale", "weight_scale_inv")  # both multiply
_GLOBAL_SCALES = {"weight_scale_2": NVFP4, "weight_global_scale": NVFP4_CT}
_PARTS = {*_CODES, *_SCALES, *_GLOBAL_SCALES}
_WEIGHTS_IN_BYTE = {"U8": 2, "F8_E4M3": 1}
_POWERS = ("U8", "F8_E8M0")
_SCALAR = ((), (1,))

_OTHER_MATHS = {
    "pre_quant_scale": "AWQ scales the inputs with it",
    "weight_zero_point": "it shifts the weights",
    "weight_g_idx": "GPTQ reorders the inputs with it",
    "qweight": "GPTQ and AWQ pack integers into it",
}
_REMEDY = "Use a release in NVFP4, MXFP4, MXFP8, FP8 or BF16, or a GGUF file."


class Layout(NamedTuple):
    format: WeightFormat
    shape: tuple[int, int]  # in weights
    codes: str  # the names of its tensors
    scales: str
    global_scale: str | None = None
    is_tiled: bool = False  # whether `scales` has one for each FP8_TILE rows and columns

    @property
    def names(self) -> list[str]:
        return [name for name in (self.codes, self.scales, self.global_scale) if name]


def find_layouts(tensors: Mapping[str, Stored]) -> dict[str, Layout]:
    """By the name M.weight. A matrix in no known layout is left out, since the model may not need it."""
    found = ((module, _recognize(module, parts)) for module, parts in _by_module(tensors).items())
    return {f"{module}.weight": layout for module, layout in found if layout}


def as_one_tensor_each(tensors: Mapping[str, Stored], layouts: Mapping[str, Layout]) -> dict[str, Stored]:
    """Without scales and calibration. A quantised matrix has its format's name, its shape and its size in memory."""
    hidden = {name for layout in layouts.values() for name in layout.names}
    shown = {name: each for name, each in tensors.items() if name not in hidden and _suffix(name) not in CALIBRATION}
    for name, layout in layouts.items():
        size = layout.format.matrix_bytes(*layout.shape)
        shown[name] = tensors[layout.codes]._replace(dtype=layout.format.name, shape=layout.shape, size=size)
    return shown


def refuse_other_layouts(tensors: Mapping[str, Stored]) -> None:
    """Of what `as_one_tensor_each` gave."""
    for name, stored in tensors.items():
        suffix = _suffix(name)
        if suffix in _OTHER_MATHS:
            raise CheckpointError(
                f"{stored.file} holds {name}, which is unsupported: {_OTHER_MATHS[suffix]}. {_REMEDY}"
            )
        if suffix in _CODES and stored.dtype in ("I32", "U32"):
            raise CheckpointError(
                f"{stored.file} stores {name} as {stored.dtype}, as GPTQ, AWQ and MLX pack integers. "
                f"That is unsupported. {_REMEDY}"
            )
    for module, parts in _by_module(tensors).items():
        if parts.keys() != {"weight"}:
            raise unknown_layout(module, parts)


def unknown_layout(module: str, parts: Mapping[str, Stored]) -> CheckpointError:
    listed = ", ".join(f"{suffix} {stored.dtype} {list(stored.shape)}" for suffix, stored in parts.items())
    return CheckpointError(
        f"{next(iter(parts.values())).file} stores {module} as {listed}. That is no supported layout: a scale is "
        f"missing or misshapen, or the rows are not whole blocks of {SUB_BLOCK} weights. {_REMEDY}"
    )


def _suffix(name: str) -> str:
    return name.rpartition(".")[2]


def _by_module(tensors: Mapping[str, Stored]) -> dict[str, dict[str, Stored]]:
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, stored in tensors.items():
        module, _, suffix = name.rpartition(".")
        if suffix in _PARTS:
            modules[module][suffix] = stored
    return modules


def _recognize(module: str, parts: Mapping[str, Stored]) -> Layout | None:
    # A matrix has one tensor of each kind, or no global scale. Any other would be ignored.
    kinds = _CODES, _SCALES, _GLOBAL_SCALES
    codes, scales, global_scale = (next((suffix for suffix in kind if suffix in parts), None) for kind in kinds)
    if not codes or not scales or len(parts) != (3 if global_scale else 2):
        return None
    if not (shape := _shape_in_weights(parts[codes])):
        return None
    is_fp4 = parts[codes].dtype == "U8"
    rows, columns = shape
    layout = partial(Layout, shape=shape, codes=f"{module}.{codes}", scales=f"{module}.{scales}")
    stored = parts[scales]

    if global_scale:
        is_scalar = parts[global_scale].dtype in FLOATS and parts[global_scale].shape in _SCALAR
        if is_fp4 and is_scalar and stored.dtype == "F8_E4M3" and stored.shape == (rows, columns // 16):
            return layout(_GLOBAL_SCALES[global_scale], global_scale=f"{module}.{global_scale}")
    elif stored.dtype in _POWERS and stored.shape == (rows, columns // 32):
        return layout(MXFP4 if is_fp4 else MXFP8)
    elif not is_fp4 and stored.dtype in FLOATS:
        high, wide = (-(-length // FP8_TILE) for length in shape)
        if stored.shape in (*_SCALAR, (rows,), (rows, 1)):
            return layout(FP8_ROW)
        if stored.shape in ((high, wide), (high, 1, wide, 1)):
            return layout(_format_of_tiles(columns), is_tiled=True)
    return None


def _shape_in_weights(codes: Stored) -> tuple[int, int] | None:
    """None unless they are FP4 or FP8, in rows that the kernels can take."""
    if codes.dtype not in _WEIGHTS_IN_BYTE or len(codes.shape) != 2 or 0 in codes.shape:
        return None
    columns = codes.shape[1] * _WEIGHTS_IN_BYTE[codes.dtype]
    return None if columns % SUB_BLOCK else (codes.shape[0], columns)


def _format_of_tiles(columns: int) -> WeightFormat:
    if columns <= FP8_TILE:
        return FP8_ROW
    return FP8_BLOCK32 if columns % FP8_TILE else FP8_BLOCK
