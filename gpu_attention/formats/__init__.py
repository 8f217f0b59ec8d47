"""Quantised numbers, and how kernels unpack them."""

from gpu_attention.formats.format import GpuFormat, WeightFormat
from gpu_attention.formats.fp8 import FP8_BLOCK, FP8_BLOCK32, FP8_ROW, MXFP8
from gpu_attention.formats.iq1 import IQ1_M, IQ1_S
from gpu_attention.formats.iq2 import IQ2_S, IQ2_XS, IQ2_XXS
from gpu_attention.formats.iq3 import IQ3_S, IQ3_XXS
from gpu_attention.formats.iq4 import IQ4_NL, IQ4_XS
from gpu_attention.formats.k_types import Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
from gpu_attention.formats.mxfp4 import MXFP4
from gpu_attention.formats.nvfp4 import NVFP4, NVFP4_CT
from gpu_attention.formats.q4_0 import Q4_0, Q5_0
from gpu_attention.formats.q8_0 import Q8_0

GPU_FORMATS = {
    each.name: each
    for each in (
        *(MXFP4, Q8_0, Q5_0, Q4_0),
        *(Q6_K, Q5_K, Q4_K, Q3_K, Q2_K),
        *(IQ4_NL, IQ4_XS, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_M, IQ1_S),
        *(NVFP4, NVFP4_CT, MXFP8, FP8_BLOCK, FP8_BLOCK32, FP8_ROW),
    )
}


def gpu_format(stored: WeightFormat) -> GpuFormat:
    if stored.name not in GPU_FORMATS:
        raise ValueError(f"the GPU cannot multiply weights in {stored.name}, only in {', '.join(GPU_FORMATS)}")
    return GPU_FORMATS[stored.name]
