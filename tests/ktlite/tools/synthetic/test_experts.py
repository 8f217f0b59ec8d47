import numpy as np
import pytest

from cpu_experts.formats import FORMATS
from cpu_experts.layout import ExpertFormats
from ktlite.tools.synthetic.experts import as_slot, random_expert
from tests.cpu_experts.reference import dequantize


@pytest.mark.parametrize("weight_format", FORMATS.values(), ids=str)
def test_a_random_expert_has_varied_weights_of_a_usual_size(weight_format):
    formats = ExpertFormats(weight_format, weight_format, weight_format)
    matrices = random_expert(formats, 512, 256, np.random.default_rng(0))
    assert len(as_slot(matrices)) == formats.expert_bytes(512, 256)
    blocks = dequantize(matrices[2]).reshape(-1, weight_format.block)
    largest = abs(blocks).max(1)
    assert 2**-7 <= largest.min() <= largest.max() <= 2**-2
    assert len(np.unique(blocks, axis=0)) > 30
