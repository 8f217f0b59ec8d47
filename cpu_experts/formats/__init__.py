"""Weight formats. Each is one file here, and one of the same name in `gpu_attention/formats`."""

from cpu_experts.formats.format import Quantized, WeightFormat
from cpu_experts.formats.mxfp4 import MXFP4
from cpu_experts.formats.q8_0 import Q8_0

__all__ = ["FORMATS", "MXFP4", "Q8_0", "Quantized", "WeightFormat"]

FORMATS: dict[str, WeightFormat] = {each.name: each for each in (MXFP4, Q8_0)}
