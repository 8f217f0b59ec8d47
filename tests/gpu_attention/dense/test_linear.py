import math

import pytest
import torch
from safetensors.torch import load_file

from cpu_experts.activation import Activation
from gpu_attention.dense.linear import Matrix, gated_linear, gated_linear_twin, linear, linear_twin
from tests.gpu_attention.compilation import assert_fits_blackwell
from tests.gpu_attention.products import (
    DEVICE,
    FP8_SUMS_TOLERANCE,
    PRECISIONS,
    TOLERANCES,
    assert_rows_close,
    meta,
    random_bytes,
    seeded_and_poisoned,  # noqa: F401
)

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16


def random_matrix(rows, width, dtype=FP8, block=128):
    values = torch.randn(rows, width, device=DEVICE)
    if dtype != FP8:
        return Matrix((values / 8).to(dtype))
    return Matrix((64 * values).clamp(-448, 448).to(FP8), random_bytes(116, 120, rows // block, width // block))


def random_inputs(count, width, dtype):
    """A view between columns of NaN. The last of several tokens has a NaN of its own."""
    x = torch.full((count, width + 32), torch.nan, dtype=dtype, device=DEVICE)[:, 16:-16].normal_()
    x[1:][-1:, 3] = torch.nan
    return x


@pytest.mark.parametrize("slab_rows", [48, 256])
def test_the_twin_multiplies_each_group_by_its_own_rows(monkeypatch, slab_rows):
    monkeypatch.setattr("gpu_attention.dense.linear._SLAB_WEIGHTS", slab_rows * 256)
    matrix, x = random_matrix(256, 256), torch.randn(3, 512, device=DEVICE)
    scales = 2.0 ** (matrix.scales.double() - 127)
    weights = matrix.values.double() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    want = torch.cat([x[:, :256].double() @ weights[:128].T, x[:, 256:].double() @ weights[128:].T], 1)
    assert_rows_close(linear_twin(x, matrix, groups=2), want.float(), 1e-5)


def test_the_gate_is_clamped_from_above_only():
    x = torch.tensor([[20.0, -20.0], [-20.0, 20.0]])
    want = torch.tensor([[-10 * 10 / (1 + math.exp(-10))], [10 * -20 / (1 + math.exp(20))]])
    assert_rows_close(gated_linear_twin(x, Matrix(torch.eye(2)), Activation(10)), want, 1e-6)


def test_the_offset_comes_after_the_clamp():
    x = torch.tensor([[20.0, -20.0], [-1.0, 20.0]])
    want = torch.tensor([[7 / (1 + math.exp(-1.702 * 7)) * -6], [-1 / (1 + math.exp(1.702)) * 8]])
    assert_rows_close(gated_linear_twin(x, Matrix(torch.eye(2)), Activation(7, 1.702, 1)), want, 1e-6)


@pytest.mark.parametrize("product", [linear_twin, linear])
def test_real_weights_give_the_golden_product(shared_data, product):
    golden = load_file(shared_data / "deepseek-v4" / "ops.safetensors", device=DEVICE)
    matrix = Matrix(golden["real.fp8.weight"], golden["real.fp8.scale"].view(torch.uint8))
    assert_rows_close(product(golden["real.fp8.x"].float()[None], matrix), golden["real.fp8.y_plain"][None], 1e-5)


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("count", [1, 128])
def test_every_fp8_code_is_exact(dtype, count):
    codes = torch.arange(256, device=DEVICE).to(torch.uint8)
    codes = torch.where(codes & 127 == 127, 0, codes)[:, None].repeat(1, 128)
    matrix = Matrix(codes.view(FP8), torch.tensor([[100], [140]], dtype=torch.uint8, device=DEVICE))
    x = torch.eye(128, dtype=dtype, device=DEVICE)[:count]
    assert torch.equal(linear(x, matrix, torch.float32), matrix.expand().T[:count])


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("count", [1, 5, 37])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((256, 384), 2), ((96, 160, FP8, 32), 2), ((51, 200, BF16), 1), ((70, 67, torch.float16), 1)],
    ids=["fp8", "small blocks", "bfloat16", "float16"],
)
def test_linear_meets_its_twin(dtype, count, shape, groups):
    matrix, x = random_matrix(*shape), random_inputs(count, groups * shape[1], dtype)
    assert_rows_close(linear(x, matrix, groups=groups), linear_twin(x, matrix, groups=groups), TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("count", [1, 37])
@pytest.mark.parametrize(
    ("shape", "activation"), [((256, 256), Activation(2, 1.702, 1.0)), ((102, 72, torch.float32), Activation())]
)
def test_gated_linear_meets_its_twin(dtype, count, shape, activation):
    matrix, x = random_matrix(*shape), random_inputs(count, shape[1], dtype)
    assert_rows_close(gated_linear(x, matrix, activation), gated_linear_twin(x, matrix, activation), TOLERANCES[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((1536, 7168), 1),
        ((32768, 1024), 1),
        ((8192, 4096), 8),
        ((2624, 4096, BF16), 1),
        ((256, 6144, torch.float32), 1),
        ((49155, 1024, BF16), 1),
    ],
)
def test_true_shapes(shape, groups):
    matrix = random_matrix(*shape)
    for count in 1, 7, 16, 129, 2047:
        x = random_inputs(count, groups * shape[1], BF16)
        tolerance = FP8_SUMS_TOLERANCE if count > 128 and matrix.scales is not None and groups == 1 else 2e-5
        want = linear_twin(x, matrix, torch.float32, groups)
        assert_rows_close(linear(x, matrix, torch.float32, groups), want, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 7, 16, 129, 2047])
def test_the_true_shared_expert(count):
    matrix, x = random_matrix(4096, 4096), random_inputs(count, 4096, BF16)
    assert_rows_close(
        gated_linear(x, matrix, Activation(10)), gated_linear_twin(x, matrix, Activation(10)), TOLERANCES[BF16]
    )


@pytest.mark.parametrize(
    ("x", "matrix", "cause"),
    [
        (meta(2, 64), Matrix(meta(8, 128)), "do not fit"),
        (meta(2, 128), Matrix(meta(128, 8).T), "contiguous"),
        (meta(2, 128), Matrix(meta(8, 128, dtype=FP8)), "need scales"),
        (meta(2, 96), Matrix(meta(8, 96, dtype=FP8), meta(1, 2, dtype=torch.uint8)), "power of two"),
    ],
)
def test_unusable_operands_are_refused(x, matrix, cause):
    with pytest.raises(ValueError, match=cause):
        linear(x, matrix)


def launch_every_tile():
    def fp8(rows, width):
        return Matrix(meta(rows, width, dtype=FP8), meta(rows // 128, width // 128, dtype=torch.uint8))

    for count in 1, 16, 17, 128, 2048:
        gated_linear(meta(count, 4096), fp8(4096, 4096), Activation(10))
    for count in 1, 16, 17:
        linear(meta(count, 1024), fp8(32768, 1024))
    for count, rows in (1, 256), (16, 256), (17, 256), (128, 256), (16, 8192), (16, 129280), (128, 2624), (2048, 2624):
        linear(meta(count, 4096), Matrix(meta(rows, 4096)), torch.float32)
    for count, dtype in (16, torch.float32), (2048, torch.float32), (2048, torch.float16):
        linear(meta(count, 4096), Matrix(meta(2624, 4096, dtype=dtype)), torch.float32)
    for count in 16, 2048:
        linear(meta(count, 32768), fp8(8192, 4096), groups=8)
    linear(meta(16, 4096, dtype=torch.float32), fp8(1536, 4096))


def test_every_tile_fits_blackwell():
    assert_fits_blackwell(launch_every_tile)
