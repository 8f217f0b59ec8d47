import pytest
import torch

from gpu_attention.dense.gate import apply_gate, apply_gate_twin
from tests.gpu_attention.batches import BF16, F32, assert_near, normal
from tests.gpu_attention.compilation import assert_fits_blackwell


@pytest.mark.parametrize(("width", "dtype"), [(96, F32), (3072, BF16)])
def test_matches_its_twin(width, dtype):
    torch.manual_seed(0)
    got, x, weights = normal(3, width), normal(3, width, dtype=dtype), normal(1, width)[0] / width**0.5
    want = got.clone()
    apply_gate(got, x, weights)
    apply_gate_twin(want, x, weights)
    assert_near(got, want)


def launch():
    with torch.device("meta"):
        apply_gate(torch.empty(1, 4096), torch.empty(1, 4096, dtype=BF16), torch.empty(4096))


def test_it_fits_blackwell():
    assert_fits_blackwell(launch)
