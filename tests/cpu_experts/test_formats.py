import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from cpu_experts.formats import FORMATS, Quantized
from tests.cpu_experts.reference import dequantize


@pytest.mark.parametrize("weight_format", FORMATS.values(), ids=str)
def test_any_bytes_decode_as_in_gguf(weight_format):
    rng = np.random.default_rng(0)
    planes = tuple(rng.integers(0, 256, shape, np.uint8) for shape in weight_format.plane_shapes(300, 512))
    matrix = Quantized(weight_format, planes)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(matrix.decode(), dequantize(matrix))
    sizes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[weight_format.name]]
    assert (weight_format.block, sum(weight_format.planes)) == sizes


def test_formats_and_layouts_load_no_compiler():
    code = "import sys, cpu_experts.layout; print(*{'numba', 'torch', 'llvmlite.binding'} & set(sys.modules))"
    assert not subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).strip()
