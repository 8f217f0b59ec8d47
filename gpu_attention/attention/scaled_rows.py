"""How V4.1 stores attention's vectors: as float32, or with all channels, the rotary ones too, packed as in training.

A window row is FP8, then an E8M0 scale for each 32 values.
An entry is FP4, then an FP8 scale for each 16 values. A word holds eight codes: the even channels' in its low half and
the odd ones' in its high half, so that one shift brings a pair of neighbours into place.
Packed rows are padded for 16-byte loads.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpu_attention.formats.numbers import fp4_codes, fp4_values, pack_fp8, unpack_fp8

WINDOW_BLOCK = 32
ENTRY_BLOCK = 16


def fp8_row(width: int, packed: bool) -> tuple[torch.dtype, int]:
    """The type and length of a stored window row."""
    return (torch.uint8, _padded(width + width // WINDOW_BLOCK)) if packed else (torch.float32, width)


def fp4_row(width: int, packed: bool) -> tuple[torch.dtype, int]:
    """The type and length of a stored entry."""
    return (torch.uint8, _padded(width // 2 + width // ENTRY_BLOCK)) if packed else (torch.float32, width)


def store_fp8_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _joined(*pack_fp8(x, WINDOW_BLOCK)) if dtype == torch.uint8 else x


def load_fp8_rows(rows: Tensor, width: int) -> Tensor:
    if rows.dtype != torch.uint8:
        return rows
    return unpack_fp8(rows[..., :width], rows[..., width : width + width // WINDOW_BLOCK])


def store_fp4_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != torch.uint8:
        return x
    blocks = x.float().unflatten(-1, (-1, ENTRY_BLOCK))
    largest = blocks.abs().amax(-1)
    # On a GPU torch divides by a plain number through its inverse, which would break the many ties of bfloat16 values.
    scales = (largest / torch.full_like(largest, 6)).clamp(2.0**-9, 448).to(torch.float8_e4m3fn)
    codes = fp4_codes((blocks / scales.float()[..., None]).clamp(-6, 6))
    nibbles = codes.flatten(-2).unflatten(-1, (-1, 4, 2)).mT.flatten(-3)
    return _joined(nibbles[..., 0::2] | (nibbles[..., 1::2] << 4), scales.view(torch.uint8))


def load_fp4_rows(rows: Tensor, width: int) -> Tensor:
    if rows.dtype != torch.uint8:
        return rows
    packed, scales, _ = rows.tensor_split([width // 2, width // 2 + width // ENTRY_BLOCK], -1)
    nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    values = fp4_values(nibbles.unflatten(-1, (-1, 2, 4)).mT.flatten(-3))
    return (values.unflatten(-1, (-1, ENTRY_BLOCK)) * scales.view(torch.float8_e4m3fn).float()[..., None]).flatten(-2)


def _padded(size: int) -> int:
    return -(-size // 16) * 16


def _joined(codes: Tensor, scales: Tensor) -> Tensor:
    rows = torch.cat([codes, scales], -1)
    return pad(rows, (0, _padded(rows.shape[-1]) - rows.shape[-1]))
