"""One matrix at a time, on activations that survive rounding to 8 bits, so that a single wrong weight shows."""

import ctypes

import numpy as np
import pytest

from cpu_experts.formats import MXFP4, Q8_0
from cpu_experts.kernels import activations, amx
from cpu_experts.kernels.matrix import Matrix
from cpu_experts.kernels.routines import build_expand, compile_routines
from cpu_experts.tiers import Tier
from tests.cpu_experts.kernels.emulation import every_tier
from tests.cpu_experts.reference import Q2_K, dequantize, random_matrix

ROWS = 32


@pytest.fixture(params=list(Tier))
def tier(request):
    """Here AMX stands for its tiles. Its vectors are AVX-512's."""
    with every_tier():
        yield request.param


def multiply(tier, weights, x):
    tokens, columns = x.shape
    matrix = Matrix(weights.format, ROWS, columns)
    engine = compile_routines(build_expand, tier, matrix, matrix)

    def call(name, *arguments):
        integers = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(integers))(engine.get_function_address(name))(*integers)

    stored = np.concatenate([plane.ravel() for plane in weights.planes])
    packed = np.zeros((tokens, activations.row_bytes(tier, columns)), np.uint8)
    listed = np.arange(tokens, dtype=np.int32)
    out = np.zeros((tokens, ROWS), np.float32)
    for token in range(tokens):
        call("pack", x[token], packed[token])
    if tier is Tier.AMX:
        panel = np.zeros(amx.panel_bytes(columns), np.uint8)
        call("gather", packed, listed, tokens, panel)
        call("multiply_tiles", stored, 0, stored, 0, ROWS, panel, out, listed, tokens)
    else:
        call("multiply", stored, 0, stored, 0, ROWS, packed, listed, out, listed, tokens)
    return out


def assert_as_gguf(tier, weights, x):
    """Each token alone, and all together."""
    values = dequantize(weights)
    got = multiply(tier, weights, x)
    bound = (2**-8 if tier is Tier.AMX else 1e-6) * (abs(x) @ abs(values).T)  # tiles round weights to BF16
    assert (abs(got - x @ values.T) <= bound).all()
    np.testing.assert_array_equal(got, np.concatenate([multiply(tier, weights, token[None]) for token in x]))


@pytest.mark.parametrize(
    ("weight_format", "columns"), [(MXFP4, 640), (MXFP4, 96), (Q8_0, 640), (Q8_0, 96), (Q2_K, 1024)], ids=str
)
def test_random_weights(tier, weight_format, columns):
    rng = np.random.default_rng(0)
    weights = random_matrix(rng, weight_format, ROWS, columns)
    x = rng.integers(-127, 128, (20, columns)).astype(np.float32)
    x[:, 3::32] = 127
    assert_as_gguf(tier, weights, x * 2 ** rng.integers(0, 3, (20, columns // 32)).repeat(32, 1).astype(np.float32))
    assert_as_gguf(tier, weights, 127 * np.eye(columns, dtype=np.float32)[np.arange(32) * 33 % columns])


@pytest.mark.parametrize(("weight_format", "codes"), [(MXFP4, (0x77, 0xFF)), (Q8_0, (0x7F, 0x80))], ids=str)
def test_the_largest_sums_do_not_saturate(tier, weight_format, codes):
    weights = random_matrix(np.random.default_rng(0), weight_format, ROWS, 640)
    weights.planes[0][::2], weights.planes[0][1::2] = codes
    assert_as_gguf(tier, weights, np.array([[127], [-127]], np.float32).repeat(640, 1))


def test_every_float16_scale(tier):
    weights = random_matrix(np.random.default_rng(0), Q8_0, ROWS, 96)
    weights.planes[0][:] = 1
    x = np.zeros((1, 96), np.float32)
    x[0, 32] = 127
    for scales in np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, ROWS):
        weights.planes[1].view(np.float16)[:, 1] = scales
        got = multiply(tier, weights, x)[0]
        if np.isfinite(scales).all():
            assert (abs(got / 127 - scales) <= abs(scales.astype(float)) * (2**-8 if tier is Tier.AMX else 1e-6)).all()
        else:
            assert np.isnan(got).all()
