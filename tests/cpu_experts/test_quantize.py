import numpy as np
import pytest

from cpu_experts.quantize import quantize_mxfp4
from tests.cpu_experts.reference import VALUES, dequantize


def bfloat16(values):
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def roundings(weights):
    return [dequantize(*each) for each in zip(*quantize_mxfp4(weights), strict=True)]


def test_representable_weights_are_kept_exactly():
    rng = np.random.default_rng(0)
    largest = rng.integers(0, 8, (70, 3, 1))  # of each block, so that every size of block maximum occurs
    values = VALUES[rng.integers(0, largest + 1, (70, 3, 32))] * rng.choice([-1, 1], (70, 3, 32))
    weights = (values * 2.0 ** rng.integers(-120, 120, (70, 3, 1))).reshape(70, 96).astype(np.float32)
    for rounded in (*roundings(weights), *roundings(bfloat16(weights))):
        np.testing.assert_array_equal(rounded, weights)


def test_the_mean_of_the_roundings_has_half_the_error():
    weights = np.random.default_rng(0).standard_normal((300, 96), np.float32)
    first, second = roundings(weights)
    np.testing.assert_array_equal(second, roundings((2 * weights - first).astype(np.float32))[0])
    assert np.linalg.norm((first + second) / 2 - weights) < 0.55 * np.linalg.norm(first - weights)


def test_no_scale_gives_a_lower_error():
    weights = np.random.default_rng(0).standard_normal((300, 32), np.float32)
    errors = [((weights[..., None] - VALUES * 2.0**power) ** 2).min(-1).sum(-1) for power in range(-5, 3)]
    got = ((roundings(weights)[0] - weights) ** 2).sum(-1)
    np.testing.assert_allclose(got, np.min(errors, 0), rtol=1e-4)


def test_strided_stacks_of_matrices():
    weights = np.random.default_rng(0).standard_normal((2, 64, 5), np.float32).transpose(0, 2, 1)
    codes, scales = quantize_mxfp4(weights)
    assert (codes.shape, scales.shape) == ((2, 2, 5, 32), (2, 2, 5, 2))
    np.testing.assert_array_equal(codes[:, 1], quantize_mxfp4(weights[1].copy())[0])


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_weights_that_are_not_finite_are_refused(poison):
    weights = np.ones((100, 64), np.float32)
    weights[99, 63] = poison
    for matrix in (weights, bfloat16(weights)):
        with pytest.raises(ValueError, match="NaN or infinity"):
            quantize_mxfp4(matrix)


@pytest.mark.parametrize("weights", [np.ones((2, 48), np.float32), np.ones((2, 32), np.float16)])
def test_other_shapes_and_types_are_refused(weights):
    with pytest.raises(ValueError, match="MXFP4 needs"):
        quantize_mxfp4(weights)
