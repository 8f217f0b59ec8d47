import gguf
import numpy as np
import pytest

from cpu_experts.formats import Q8_0
from cpu_experts.quantize import quantize_q8_0
from tests.cpu_experts.reference import gguf_blocks


def bfloat16(values):
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def assert_as_gguf(weights, stored):
    matrix = quantize_q8_0(stored)
    assert matrix.format is Q8_0
    np.testing.assert_array_equal(gguf_blocks(matrix), gguf.quantize(weights, gguf.GGMLQuantizationType.Q8_0))


def test_the_bytes_are_those_of_gguf():
    rng = np.random.default_rng(0)
    sizes = 10.0 ** rng.uniform(-12, 6, (300, 1))  # their scales are zero, subnormal and normal in float16
    weights = (rng.standard_normal((300, 160)) * sizes).astype(np.float32)
    weights[7, 32:64] = 0
    assert_as_gguf(weights, weights)
    assert_as_gguf((weights.view(np.uint32) & 0xFFFF0000).view(np.float32), bfloat16(weights))


def test_ties_and_their_neighbours_round_as_in_gguf():
    ties = np.arange(-126.5, 127, dtype=np.float32)
    weights = np.full((3 * len(ties), 32), 127, np.float32)
    weights[:, 5] = np.concatenate([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    assert_as_gguf(weights, weights)


def test_weights_too_small_for_a_scale_become_zero():
    assert not quantize_q8_0(np.full((2, 32), 1e-42, np.float32)).decode().any()


def test_strided_unaligned_and_empty_matrices():
    weights = np.random.default_rng(0).standard_normal((64, 5), np.float32).T
    assert_as_gguf(weights.copy(), weights)
    assert_as_gguf(weights.copy(), np.frombuffer(b"\0" + weights.tobytes(), np.float32, offset=1).reshape(5, 64))
    assert [plane.shape for plane in quantize_q8_0(weights[:0]).planes] == Q8_0.plane_shapes(0, 64)


@pytest.mark.parametrize(
    ("poison", "reason"), [*((each, "NaN or infinity") for each in (np.nan, np.inf, -np.inf)), (-9e6, "too large")]
)
def test_weights_that_no_scale_covers_are_refused(poison, reason):
    weights = np.ones((100, 64), np.float32)
    weights[99, 63] = poison
    for matrix in (weights, bfloat16(weights)):
        with pytest.raises(ValueError, match=reason):
            quantize_q8_0(matrix)


@pytest.mark.parametrize("weights", [np.ones((2, 48), "f4"), np.ones((2, 32), "f2"), np.ones((2, 2, 32), "f4")])
def test_other_shapes_and_types_are_refused(weights):
    with pytest.raises(ValueError, match="Q8_0 needs"):
        quantize_q8_0(weights)
