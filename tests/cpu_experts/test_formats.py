import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from cpu_experts.formats import FORMATS, GGUF_FORMATS, Q8_0
from tests.cpu_experts.reference import gguf_blocks, gguf_values, real_blocks

EVERY_FORMAT = pytest.mark.parametrize("weight_format", GGUF_FORMATS.values(), ids=str)


@EVERY_FORMAT
def test_any_bytes_decode_as_in_gguf(weight_format):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[weight_format.name]]
    rows = np.random.default_rng(0).integers(0, 256, (300, 3840 // block * size), np.uint8)
    matrix = weight_format.from_gguf(rows)
    assert [plane.shape for plane in matrix.planes] == weight_format.plane_shapes(300, 3840)
    np.testing.assert_array_equal(gguf_blocks(matrix), rows)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(matrix.decode(), gguf_values(weight_format, rows))


def test_real_blocks_decode_as_in_gguf(shared_data):
    assert {"Q2_K", "Q4_K", "Q5_K", "Q6_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS"} <= set(real_blocks(shared_data))
    for name, blocks in real_blocks(shared_data).items():
        np.testing.assert_array_equal(FORMATS[name].from_gguf(blocks).decode(), gguf_values(FORMATS[name], blocks))


@EVERY_FORMAT
def test_planes_share_no_memory_with_the_rows(weight_format):
    """Which may be a file's mapping, or a buffer that is used again."""
    rows = np.zeros((1, sum(weight_format.planes)), np.uint8)
    assert not any(np.shares_memory(plane, rows) for plane in weight_format.from_gguf(rows).planes)


@pytest.mark.parametrize("rows", [np.zeros((2, 17), np.uint8), np.zeros(34, np.uint8), np.zeros((1, 34), np.uint16)])
def test_rows_must_be_whole_blocks(rows):
    with pytest.raises(ValueError, match="Q8_0 needs uint8 rows in blocks of 34 bytes"):
        Q8_0.from_gguf(rows)


def test_formats_and_layouts_load_no_compiler_and_no_grid():
    code = "import sys, cpu_experts.layout; print(*{'numba', 'torch', 'llvmlite.binding', 'gguf'} & set(sys.modules))"
    assert not subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).strip()
