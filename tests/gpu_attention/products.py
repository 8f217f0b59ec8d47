"""What the tests of dense products and of experts share."""

import pytest
import torch

from gpu_attention.dense import fp8_inputs
from tests.conftest import HAS_GPU
from tests.gpu_attention.interpreter import mend_narrow_floats

DEVICE = "cuda" if HAS_GPU else "cpu"
PRECISIONS = [pytest.param(torch.float32, id="float32"), pytest.param(torch.bfloat16, id="bfloat16")]
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 6e-3}
FP8_SUMS_TOLERANCE = 1e-3  # Hopper's FP8 tensor cores keep about 14 bits of a sum

if not HAS_GPU:
    mend_narrow_floats()


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.uint8, device=DEVICE)


def assert_rows_close(got, want, tolerance):
    """Each row within a relative distance, and NaN in the same rows."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert torch.equal(got.isnan(), want.isnan())
    got, want = got.double().nan_to_num(), want.double().nan_to_num()
    errors = (got - want).norm(dim=1) / want.norm(dim=1).clamp_min(1e-30)
    assert errors.max() <= tolerance


@pytest.fixture
def fp8_cores(monkeypatch):
    """The interpreter counts as having them."""
    if DEVICE == "cpu":
        monkeypatch.setattr(fp8_inputs, "has_fp8_cores", lambda device: True)
    elif not fp8_inputs.has_fp8_cores(torch.device(DEVICE)):
        pytest.skip("the card has no FP8 tensor cores")


def in_e4m3(x):
    """As float64, with four binary digits and any exponent."""
    fractions, exponents = torch.frexp(x.double())
    return (16 * fractions).round() / 16 * 2.0 ** exponents.double()


@pytest.fixture(autouse=True)
def seeded_and_poisoned(monkeypatch):
    """Scratch memory starts as NaN, or as the largest integer."""
    torch.manual_seed(0)

    def poisoning(allocate):
        def poisoned(*args, **options):
            tensor = allocate(*args, **options)
            return tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)

        return poisoned

    monkeypatch.setattr(torch, "empty", poisoning(torch.empty))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
