import gguf
import numpy as np
import pytest

from cpu_experts.formats import FORMATS, GGUF_FORMATS


@pytest.mark.parametrize("name", sorted(GGUF_FORMATS.keys() - {"MXFP4"}))
def test_a_block_is_refused_just_if_gguf_decodes_it_to_nan_or_infinity(name):
    blocks = np.random.default_rng(0).integers(0, 256, (400, sum(FORMATS[name].planes)), np.uint8)
    with np.errstate(all="ignore"):
        finite = np.isfinite(gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])).all(1)
    assert [FORMATS[name].has_finite_scales(block) for block in blocks] == finite.tolist()
    assert FORMATS[name].has_finite_scales(blocks[finite]) and not FORMATS[name].has_finite_scales(blocks)


def test_mxfp4_has_one_scale_that_is_nan():
    assert FORMATS["MXFP4"].has_finite_scales(np.array([254] + [255] * 16, np.uint8))
    assert not FORMATS["MXFP4"].has_finite_scales(np.array([255] + [0] * 16, np.uint8))
