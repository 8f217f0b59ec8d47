"""Weight formats, by GGUF's names where it has them. Each has its other half in `gpu_attention/formats`."""

from cpu_experts.formats.format import Quantized, WeightFormat
from cpu_experts.formats.fp8 import FP8_BLOCK, FP8_BLOCK32, FP8_ROW, MXFP8
from cpu_experts.formats.iq1 import IQ1_M, IQ1_S
from cpu_experts.formats.iq2 import IQ2_S, IQ2_XS, IQ2_XXS
from cpu_experts.formats.iq3 import IQ3_S, IQ3_XXS
from cpu_experts.formats.iq4_xs import IQ4_XS
from cpu_experts.formats.mxfp4 import MXFP4
from cpu_experts.formats.nvfp4 import NVFP4, NVFP4_CT
from cpu_experts.formats.q2_k import Q2_K
from cpu_experts.formats.q3_k import Q3_K
from cpu_experts.formats.q4_0 import IQ4_NL, Q4_0
from cpu_experts.formats.q4_k import Q4_K, Q5_K
from cpu_experts.formats.q5_0 import Q5_0
from cpu_experts.formats.q6_k import Q6_K
from cpu_experts.formats.q8_0 import Q8_0

__all__ = ["FORMATS", "GGUF_FORMATS", "MXFP4", "Q8_0", "Quantized", "WeightFormat"]

GGUF_FORMATS: dict[str, WeightFormat] = {
    each.name: each
    for each in (
        *(MXFP4, Q8_0, Q5_0, Q4_0),
        *(Q6_K, Q5_K, Q4_K, Q3_K, Q2_K),
        *(IQ4_NL, IQ4_XS, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_M, IQ1_S),
    )
}
FORMATS = GGUF_FORMATS | {each.name: each for each in (NVFP4, NVFP4_CT, MXFP8, FP8_BLOCK, FP8_BLOCK32, FP8_ROW)}
