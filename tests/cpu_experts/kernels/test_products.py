"""One matrix at a time, on activations that survive rounding to 8 bits, so that a single wrong weight shows."""

import ctypes
from unittest import mock

import numpy as np
import pytest

from cpu_experts.compiling.simd import I8, like
from cpu_experts.formats import FORMATS, GGUF_FORMATS, MXFP4, Q8_0, Quantized
from cpu_experts.formats.format import SimpleFormat
from cpu_experts.kernels import activations, amx
from cpu_experts.kernels.matrix import Matrix
from cpu_experts.kernels.products import Product
from cpu_experts.kernels.routines import build_expand, compile_routines
from cpu_experts.kernels.rowwise import RowwiseProduct
from cpu_experts.tiers import Tier
from tests.cpu_experts.kernels.emulation import every_tier
from tests.cpu_experts.reference import (
    MINIFLOATS,
    dequantize,
    gguf_blocks,
    gguf_values,
    random_matrix,
    real_blocks,
    set_float16,
)

ROWS = 32
COLUMNS = 512  # wherever it can be, so that a format is compiled once for each tier
OTHER_FORMATS = [each for each in GGUF_FORMATS.values() if each not in (MXFP4, Q8_0)]
EACH_OTHER_FORMAT = pytest.mark.parametrize("weight_format", OTHER_FORMATS, ids=str)


class LongBlocks(SimpleFormat):
    """256 nibbles, a byte that scales each 32, and a float16. No kernel has heard of it."""

    name = "long blocks"
    block = 256
    planes = (128, 8, 2)
    integers = range(-8, 8)

    def decode(self, codes, factors, scales):
        nibbles = np.stack([codes.reshape(-1, 16) & 15, codes.reshape(-1, 16) >> 4], 1).reshape(-1, 8, 32)
        scales = factors.reshape(-1, 8) * scales.view(np.float16).reshape(-1, 1).astype(np.float32)
        return ((nibbles - np.float32(8)) * scales[..., None]).reshape(len(codes), -1)

    def unpack(self, e, read, sub_block, offset):
        codes = read(0, 16 * sub_block)
        halves = (e.view(half, I8) for half in (codes, e.lshr(codes, like(codes, 4))))
        return [e.add(e.and_(half, like(half, 15)), like(half, offset - 8)) for half in halves]

    def scale(self, e, read, sub_block):
        scales = e.widen_float16(read(2, 0, 2))
        return e.fmul(scales, e.sitofp(read(1, sub_block, 1), scales.type))


@pytest.fixture(params=list(Tier))
def tier(request):
    """Here AMX stands for its tiles. Its vectors are AVX-512's."""
    with every_tier():
        yield request.param


def build_tiles(tier, matrix, following):
    """`build_expand` without its vector products, which take long to compile and are AVX-512's."""
    with mock.patch.object(Product, "define"), mock.patch.object(RowwiseProduct, "define"):
        return build_expand(tier, matrix, following)


def multiply(tier, weights, x):
    tokens, columns = x.shape
    matrix = Matrix(weights.format, ROWS, columns)
    engine = compile_routines(build_tiles if tier is Tier.AMX else build_expand, tier, matrix, matrix)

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


def whole_tokens(rng, columns):
    x = rng.integers(-127, 128, (20, columns)).astype(np.float32)
    x[:, 3::32] = 127
    return x * 2 ** rng.integers(0, 3, (20, columns // 32)).repeat(32, 1).astype(np.float32)


def assert_as_gguf(tier, weights, x, values=None):
    """Each token alone, and all together."""
    values = dequantize(weights) if values is None else values
    got = multiply(tier, weights, x)
    bound = (2**-8 if tier is Tier.AMX else 1e-6) * (abs(x) @ abs(values).T)  # tiles round weights to BF16
    assert (abs(got - x @ values.T) <= bound).all()
    np.testing.assert_array_equal(got, np.concatenate([multiply(tier, weights, token[None]) for token in x]))


@pytest.mark.parametrize(
    ("weight_format", "columns"),
    [(MXFP4, 640), (MXFP4, 96), (Q8_0, 640), (Q8_0, 96), (FORMATS["Q5_0"], 96)]
    + [(each, COLUMNS) for each in OTHER_FORMATS],
    ids=str,
)
def test_random_weights(tier, weight_format, columns):
    rng = np.random.default_rng(0)
    weights = random_matrix(rng, weight_format, ROWS, columns)
    assert_as_gguf(tier, weights, whole_tokens(rng, columns))
    assert_as_gguf(tier, weights, 127 * np.eye(columns, dtype=np.float32)[np.arange(32) * 33 % columns])


@pytest.mark.parametrize(("weight_format", "codes"), [(MXFP4, (0x77, 0xFF)), (Q8_0, (0x7F, 0x80))], ids=str)
def test_the_largest_sums_do_not_saturate(tier, weight_format, codes):
    weights = random_matrix(np.random.default_rng(0), weight_format, ROWS, 640)
    weights.planes[0][::2], weights.planes[0][1::2] = codes
    assert_as_gguf(tier, weights, np.array([[127], [-127]], np.float32).repeat(640, 1))


@EACH_OTHER_FORMAT
def test_extreme_codes_do_not_saturate(tier, weight_format):
    rows = np.repeat(np.array([0x00, 0x0F, 0x7F, 0xFF], np.uint8), weight_format.matrix_bytes(ROWS // 4, COLUMNS))
    blocks = rows.reshape(-1, sum(weight_format.planes))
    set_float16(weight_format, blocks, 1)
    if weight_format.has_minimums:
        set_float16(weight_format, blocks, 2, minimum=True)
    x = np.array([[127], [-127]], np.float32).repeat(COLUMNS, 1)
    assert_as_gguf(tier, weight_format.from_gguf(rows.reshape(ROWS, -1)), x)


def test_real_weights(shared_data, tier):
    for name, blocks in real_blocks(shared_data).items():
        if FORMATS[name] in OTHER_FORMATS:
            rows = np.resize(blocks, (ROWS, FORMATS[name].matrix_bytes(1, COLUMNS)))
            x = whole_tokens(np.random.default_rng(0), COLUMNS)
            assert_as_gguf(tier, FORMATS[name].from_gguf(rows), x, gguf_values(FORMATS[name], rows).astype(np.float64))


def test_a_simple_format_may_have_long_blocks(tier):
    rng = np.random.default_rng(0)
    codes, factors = (rng.integers(0, 256, (ROWS, 4 * size), np.uint8) for size in (128, 8))
    scales = rng.uniform(-1, 1, (ROWS, 4)).astype(np.float16).view(np.uint8)
    weights = Quantized(LongBlocks(), (codes, factors, scales))
    assert_as_gguf(tier, weights, whole_tokens(rng, 1024), weights.decode().astype(np.float64))


@EACH_OTHER_FORMAT
def test_a_float16_that_is_not_finite_spoils_its_own_row_only(tier, weight_format):
    """Even where it meets only zeros."""
    rng = np.random.default_rng(0)
    rows = gguf_blocks(random_matrix(rng, weight_format, ROWS, COLUMNS))
    x = whole_tokens(rng, COLUMNS)[:2]
    x[1] = 0
    want = multiply(tier, weight_format.from_gguf(rows), x)
    spoilt = rows[:, -sum(weight_format.planes) :].copy()
    set_float16(weight_format, spoilt[:3], [np.nan, np.inf, -np.inf])
    set_float16(weight_format, spoilt[3:6], [np.nan, np.inf, -np.inf], minimum=weight_format.has_minimums)
    rows[:, -sum(weight_format.planes) :] = spoilt
    want[:, :6] = np.nan
    np.testing.assert_array_equal(multiply(tier, weight_format.from_gguf(rows), x), want)
    np.testing.assert_array_equal(multiply(tier, weight_format.from_gguf(rows), x[1:]), want[1:])


@EACH_OTHER_FORMAT
def test_avx2_and_avx512_give_the_same_bits(weight_format):
    rng = np.random.default_rng(0)
    weights = random_matrix(rng, weight_format, ROWS, COLUMNS)
    x = rng.standard_normal((3, COLUMNS), np.float32)
    with every_tier():
        np.testing.assert_array_equal(multiply(Tier.AVX2, weights, x), multiply(Tier.AVX512, weights, x))


@pytest.mark.parametrize("weight_format", MINIFLOATS, ids=str)
def test_minifloats_meet_the_same_bounds(tier, weight_format):
    """Rows end inside a step. With one input at a time, each weight is seen alone, however small it is."""
    columns = 384 if weight_format.block == 128 else 352
    rng = np.random.default_rng(0)
    weights = random_matrix(rng, weight_format, ROWS, columns)
    assert_as_gguf(tier, weights, whole_tokens(rng, columns))
    values = dequantize(weights)
    is_rounded = tier is Tier.AMX and weight_format.name.startswith("FP8_BLOCK")
    for first in range(0, columns, 32):
        got = multiply(tier, weights, 127 * np.eye(columns, dtype=np.float32)[first : first + 32])
        np.testing.assert_allclose(got / 127, values.T[first : first + 32], rtol=2**-8 if is_rounded else 1e-6)


@pytest.mark.parametrize("name", ["NVFP4", "MXFP8"])
def test_minifloats_give_the_same_bits_on_avx2_and_avx512(name):
    rng = np.random.default_rng(0)
    weights = random_matrix(rng, FORMATS[name], ROWS, 352)
    x = rng.standard_normal((3, 352), np.float32)
    x[2, 351] = np.inf
    with every_tier():
        got = multiply(Tier.AVX2, weights, x)
        np.testing.assert_array_equal(got, multiply(Tier.AVX512, weights, x))
    assert np.isnan(got).tolist() == [[False] * ROWS] * 2 + [[True] * ROWS]


def test_the_largest_nvfp4_sums_do_not_saturate(tier):
    weights = random_matrix(np.random.default_rng(0), FORMATS["NVFP4"], ROWS, 352)
    weights.planes[0][::2], weights.planes[0][1::2] = 0x77, 0xFF
    assert_as_gguf(tier, weights, np.array([[127], [-127]], np.float32).repeat(352, 1))


@pytest.mark.parametrize(("name", "columns"), [("MXFP4", 96), ("MXFP8", 352)])
def test_a_block_of_zeros_has_the_scale_byte_0(tier, name, columns):
    rng = np.random.default_rng(0)
    weights = random_matrix(rng, FORMATS[name], ROWS, columns)
    for plane in weights.planes:
        plane[5] = 0
    assert not multiply(tier, weights, whole_tokens(rng, columns))[:, 5].any()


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
