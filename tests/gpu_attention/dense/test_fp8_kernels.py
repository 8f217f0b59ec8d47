import pytest
import torch

from cpu_experts.activation import Activation
from cpu_experts.formats import FORMATS
from gpu_attention.checks.comparison import compare_examples
from gpu_attention.dense.activation import swiglu
from gpu_attention.dense.fp8_inputs import rounded_to_fp8
from gpu_attention.dense.linear import gated_linear, gated_linear_twin, linear, linear_twin
from gpu_attention.formats.numbers import pack_fp8, unpack_fp8
from tests.gpu_attention.compilation import assert_fits_blackwell
from tests.gpu_attention.dense.test_linear import BF16, random_inputs, random_matrix
from tests.gpu_attention.formats import matrices
from tests.gpu_attention.products import (
    DEVICE,
    FP8_SUMS_TOLERANCE,
    TOLERANCES,
    assert_rows_close,
    fp8_cores,  # noqa: F401
    in_e4m3,
    meta,
    seeded_and_poisoned,  # noqa: F401
)

pytestmark = pytest.mark.usefixtures("fp8_cores")
MANY = 131
CLAMPED = Activation(4, 1.702, 1.0)


def matrix_and_weights(kind, rows, width):
    if kind == "E8M0":
        matrix = random_matrix(rows, width)
        return matrix, matrix.expand().double()
    matrix = matrices.random_matrix(FORMATS[kind], rows, width)
    return matrix, matrices.dequantized(matrix)


@pytest.mark.parametrize(("kind", "rows"), [("E8M0", 256), ("FP8_BLOCK", 384), ("FP8_ROW", 128)])
def test_many_tokens_of_any_size_are_rounded(kind, rows):
    matrix, weights = matrix_and_weights(kind, rows, 384)
    x = random_inputs(MANY, 384, BF16)
    x *= 2.0 ** torch.randint(-12, 30, (MANY, 1), device=DEVICE)
    x[0] = 0
    for product in linear, linear_twin:
        assert_rows_close(product(x, matrix, torch.float32), (in_e4m3(x) @ weights.T).float(), FP8_SUMS_TOLERANCE)


@pytest.mark.parametrize(("kind", "rows"), [("E8M0", 256), ("FP8_BLOCK", 384)])
def test_the_gate_meets_its_own_rows(kind, rows):
    matrix, weights = matrix_and_weights(kind, rows, 256)
    x = random_inputs(MANY, 256, BF16)
    want = swiglu(*(in_e4m3(x) @ weights.T).chunk(2, 1), CLAMPED).to(BF16)
    for product in gated_linear, gated_linear_twin:
        assert_rows_close(product(x, matrix, CLAMPED), want, TOLERANCES[BF16])


def test_infinity_reaches_the_result():
    x = torch.ones(MANY, 128, dtype=BF16, device=DEVICE)
    x[7, 9] = torch.inf
    assert not linear(x, random_matrix(128, 128))[7].isfinite().any()


def test_beside_an_outlier_one_scale_rounds_as_one_for_each_128_channels():
    x = torch.randn(4, 1024).to(BF16)
    x[:, 0] = 2000
    assert_rows_close(rounded_to_fp8(x)[:, 128:], unpack_fp8(*pack_fp8(x, 128))[:, 128:], 0.005)


@pytest.mark.parametrize(
    ("count", "dtype", "block", "groups"),
    [(128, BF16, 128, 1), (MANY, torch.float32, 128, 1), (MANY, BF16, 32, 1), (MANY, BF16, 128, 2)],
    ids=["fewer tokens", "reference precision", "small blocks", "groups"],
)
def test_other_inputs_are_not_rounded(count, dtype, block, groups):
    matrix = random_matrix(256, 128, block=block)
    x = random_inputs(count, 128, dtype)
    want = (x.double() @ matrix.expand().double().T).float()
    assert_rows_close(linear(x.repeat(1, groups), matrix, torch.float32, groups), want, 2e-5)


@pytest.mark.parametrize(("product", "rest"), [(linear, (None, 1)), (gated_linear, (CLAMPED,))], ids=["plain", "gated"])
def test_the_start_up_check_catches_a_fault_that_only_many_tokens_meet(product, rest):
    arguments = random_inputs(24, 128, BF16), random_matrix(256, 128), *rest
    check = product.declaration.check

    def rounding_down(x, *others):
        return product(0.96 * x if len(x) > 128 else x, *others)

    def difference(function):
        return check.difference(*next(compare_examples(product.declaration, function, arguments)))

    assert difference(product) <= check.tolerance < difference(rounding_down)


def launch_many_tokens():
    linear(meta(2048, 4096), matrices.meta_matrix("FP8_BLOCK", 4096, 4096), torch.float32)


def test_they_fit_blackwell():
    assert {variant.name for variant in assert_fits_blackwell(launch_many_tokens)} == {"round_tokens", "fp8_product"}
