import gguf
import numpy as np
import pytest

from cpu_experts.formats import FORMATS
from ktlite.checkpoint.gguf.scales import has_finite_scales


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"MXFP4"}))
def test_a_block_is_refused_just_if_gguf_decodes_it_to_nan_or_infinity(name):
    blocks = np.random.default_rng(0).integers(0, 256, (400, sum(FORMATS[name].planes)), np.uint8)
    with np.errstate(all="ignore"):
        finite = np.isfinite(gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])).all(1)
    assert [has_finite_scales(name, block) for block in blocks] == finite.tolist()
    assert has_finite_scales(name, blocks[finite]) and not has_finite_scales(name, blocks)


def test_mxfp4_has_one_scale_that_is_nan():
    assert has_finite_scales("MXFP4", np.array([254] + [255] * 16, np.uint8))
    assert not has_finite_scales("MXFP4", np.array([255] + [0] * 16, np.uint8))
