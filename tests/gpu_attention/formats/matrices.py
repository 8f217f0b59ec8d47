"""Random matrices in each weight format, and what the gguf package reads in them."""

import gguf
import numpy as np
import torch

from tests.gpu_attention.products import DEVICE, random_bytes


def _mxfp4_planes(rows, blocks, exponent):
    return random_bytes(0, 256, rows, 16 * blocks), random_bytes(exponent + 124, exponent + 128, rows, blocks)


def _q8_0_planes(rows, blocks, exponent):
    scales = torch.randn(rows, blocks, device=DEVICE) * 2.0 ** (exponent - 6)
    return random_bytes(0, 256, rows, 32 * blocks), scales.half().view(torch.uint8)


def random_planes(weight_format, rows, columns, exponent):
    """Any codes, with scales that make the weights about 2^exponent."""
    planes = {"MXFP4": _mxfp4_planes, "Q8_0": _q8_0_planes}[weight_format.name]
    return planes(rows, columns // weight_format.block, exponent)


def dequantized(weight_format, planes):
    rows = len(planes[0])
    sized = zip(planes, weight_format.planes, strict=True)
    codes, scales = (plane.cpu().numpy().reshape(rows, -1, size) for plane, size in sized)
    if weight_format.name == "MXFP4":  # in GGUF, byte j has weights j and j + 16
        nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(rows, -1, 32)
        codes = nibbles[..., :16] | (nibbles[..., 16:] << 4)
    blocks = np.concatenate([scales, codes], -1).reshape(rows, -1)
    return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[weight_format.name])).to(DEVICE)
