import pytest
import torch
import triton
import triton.language as tl

from tests.gpu_attention.compilation import assert_fits_blackwell


@triton.jit
def _accumulate(total):
    tl.atomic_add(total, 1.0)


def launch_float_atomics():
    _accumulate[(1,)](torch.empty(1, device="meta"))


def test_a_risky_feature_is_refused():
    with pytest.raises(AssertionError, match=r"_accumulate.*float atomics"):
        assert_fits_blackwell(launch_float_atomics)
