"""The small number formats: E8M0 scales, FP8 (E4M3) and FP4 (E2M1)."""

import torch
from torch import Tensor

FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP4_BLOCK = 32


def expand_scales(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.float() - 127)


def _block_exponents(blocks: Tensor, least: float, largest: float) -> Tensor:
    """E8M0 bytes of the smallest powers of two that bring each block within `largest`."""
    bits = (blocks.abs().amax(-1).clamp_min(least) / largest).view(torch.int32)
    return ((bits + 0x7FFFFF) >> 23).to(torch.uint8)


def pack_fp8(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Bytes [..., n] and scales [..., n / block]."""
    blocks = x.float().unflatten(-1, (-1, block))
    exponents = _block_exponents(blocks, 1e-4, 448)
    values = (blocks / expand_scales(exponents)[..., None]).to(torch.float8_e4m3fn)
    return values.view(torch.uint8).flatten(-2), exponents


def unpack_fp8(codes: Tensor, exponents: Tensor) -> Tensor:
    blocks = codes.view(torch.float8_e4m3fn).float().unflatten(-1, (exponents.shape[-1], -1))
    return (blocks * expand_scales(exponents)[..., None]).flatten(-2)


def pack_fp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes [..., n / 2], with the even channel in the low nibble, and scales [..., n / 32]."""
    blocks = x.float().unflatten(-1, (-1, FP4_BLOCK))
    exponents = _block_exponents(blocks, 6 * 2.0**-126, 6)
    codes = fp4_codes((blocks / expand_scales(exponents)[..., None]).flatten(-2))
    return codes[..., 0::2] | (codes[..., 1::2] << 4), exponents


def unpack_fp4(codes: Tensor, exponents: Tensor) -> Tensor:
    values = fp4_values(torch.stack([codes & 15, codes >> 4], -1)).flatten(-2)
    return (values.unflatten(-1, (-1, FP4_BLOCK)) * expand_scales(exponents)[..., None]).flatten(-2)


def fp4_codes(x: Tensor) -> Tensor:
    """A byte for each value, which must lie within ±6."""
    size = x.abs()
    # The grid has steps of 0.5 up to 2, of 1 up to 4, then of 2. Rounding to even keeps ties on even codes.
    steps = torch.where(size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    return steps.to(torch.uint8) | ((x < 0).to(torch.uint8) << 3)


def fp4_values(codes: Tensor) -> Tensor:
    return torch.tensor([*FP4_VALUES, *(-value for value in FP4_VALUES)], device=codes.device)[codes.long()]
