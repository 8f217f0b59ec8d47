"""Reading a quantised matrix's tensors into the planes of its format."""

from collections.abc import Container, Mapping
from pathlib import Path

import numpy as np

from cpu_experts.formats import Quantized
from cpu_experts.formats.mxfp4 import NAN_SCALE
from ktlite.checkpoint.files import damaged
from ktlite.checkpoint.holes import codes_have_hole, hole_refusal, scales_have_hole
from ktlite.checkpoint.safetensors.layouts import FP8_TILE, Layout
from ktlite.checkpoint.stored import Stored, read_bytes


def read_layout(layout: Layout, tensors: Mapping[str, Stored], trusted: Container[Path]) -> Quantized:
    """Refuses NaN and infinity, and holes in files that are not `trusted`."""
    rows, columns = layout.shape
    stored = tensors[layout.codes]
    is_fp4 = stored.dtype == "U8"  # whose codes are all finite
    codes = read_bytes(layout.codes, stored, None) if is_fp4 else _read_finite(layout.codes, stored)
    scales = _read_finite(layout.scales, tensors[layout.scales])
    if layout.is_tiled:
        scales = scales.reshape(-(-rows // FP8_TILE), -1).repeat(FP8_TILE, 0)[:rows]
        if not layout.format.has_row_scales:
            scales = scales.repeat(FP8_TILE // layout.format.block, 1)[:, : columns // layout.format.block]
    elif scales.dtype == np.float32:
        scales = _for_each_row(scales, rows)
    all_scales = {layout.scales: np.ascontiguousarray(scales)}
    if layout.global_scale:
        whole = _read_finite(layout.global_scale, tensors[layout.global_scale])
        if layout.format.row_scales_divide and not whole.all():
            raise damaged(tensors[layout.global_scale].file, f"holds zero in {layout.global_scale}, which divides")
        all_scales[layout.global_scale] = _for_each_row(whole, rows)

    for name, each in all_scales.items():
        if tensors[name].file not in trusted and scales_have_hole(tensors[name].dtype, each, codes):
            raise hole_refusal(tensors[name].file, name)
    if stored.file not in trusted and codes_have_hole(layout.codes, stored, codes, scales):
        raise hole_refusal(stored.file, layout.codes)
    return Quantized(layout.format, (codes, *(each.view(np.uint8) for each in all_scales.values())))


def read_floats(name: str, stored: Stored) -> np.ndarray:
    """A small tensor of BF16, F16 or F32, as flat float32."""
    data = read_bytes(name, stored, None).reshape(-1)
    if stored.dtype == "BF16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float16 if stored.dtype == "F16" else np.float32).astype(np.float32)


def _for_each_row(scales: np.ndarray, rows: int) -> np.ndarray:
    return np.broadcast_to(scales.reshape(-1, 1), (rows, 1)).copy()


def _read_finite(name: str, stored: Stored) -> np.ndarray:
    """Bytes [rows, n] for a type of one byte, or else flat float32."""
    if stored.dtype == "F8_E4M3":  # it has no infinity, and NaN is the largest byte of either sign
        data = read_bytes(name, stored, None)
        is_finite = data.max() < 0xFF and data.view(np.int8).max() < 0x7F
    elif stored.dtype in ("U8", "F8_E8M0"):
        data = read_bytes(name, stored, None)
        is_finite = data.max() < NAN_SCALE
    else:
        data = read_floats(name, stored)
        is_finite = np.isfinite(data).all()
    if not is_finite:
        raise damaged(stored.file, f"holds NaN or infinity in {name}")
    return data
