import pytest
import torch

from gpu_attention.dense.norm import add_rms_norm, add_rms_norm_twin, rms_norm, rms_norm_twin
from tests.gpu_attention.batches import BF16, F32, assert_near, gains, normal


@pytest.mark.parametrize(("width", "dtype"), [(96, F32), (1536, BF16)])
def test_rms_norm(width, dtype):
    torch.manual_seed(0)
    x, weight = normal(3, width, dtype=dtype), gains(width)
    want = torch.nn.functional.rms_norm(x.float(), [width], weight, 0.1).to(dtype)
    assert_near(rms_norm_twin(x, weight, 0.1), want)
    assert_near(rms_norm(x, weight, 0.1), want)


@pytest.mark.parametrize(("width", "update", "dtype"), [(96, F32, F32), (1024, BF16, BF16), (1024, F32, BF16)])
def test_add_rms_norm(width, update, dtype):
    torch.manual_seed(0)
    arguments = normal(3, width), normal(3, width, dtype=update), 0.22, gains(width), 1e-6, dtype
    for got, want in zip(add_rms_norm(*arguments), add_rms_norm_twin(*arguments), strict=True):
        assert_near(got, want)
