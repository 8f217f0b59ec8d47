from dataclasses import replace
from unittest import mock

import pytest
import torch

from cpu_experts.activation import Activation
from cpu_experts.formats import FORMATS, Q8_0
from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.dense.activation import swiglu
from gpu_attention.dense.linear import Matrix, StackedMatrix, gated_linear, linear
from gpu_attention.dense.quantized import QuantizedMatrix
from tests.gpu_attention.compilation import assert_fits_blackwell
from tests.gpu_attention.formats.matrices import dequantized, every_format, meta_matrix, random_matrix
from tests.gpu_attention.products import DEVICE, PRECISIONS, assert_rows_close, meta, seeded_and_poisoned  # noqa: F401

BF16 = torch.bfloat16
TOLERANCES = {torch.float32: 1e-5, BF16: 0.01}
CLAMPED = Activation(limit=4)


def random_inputs(count, width, dtype):
    """A view between columns of NaN, of values that int8 holds. The last of several tokens has a NaN of its own."""
    x = torch.full((count, width + 32), torch.nan, dtype=dtype, device=DEVICE)[:, 16:-16]
    x.copy_(RandomInputs(x.device).exact_in_int8(x))
    x[1:][-1:, 3] = torch.nan
    return x


def weights_of(matrix):
    if isinstance(matrix, StackedMatrix):
        return torch.cat([weights_of(part) for part in matrix.parts])
    return matrix.values.double() if isinstance(matrix, Matrix) else dequantized(matrix)


def check_linear(matrix, counts, dtype, groups=1):
    shares = weights_of(matrix).chunk(groups)
    for count in counts:
        x = random_inputs(count, groups * matrix.shape[1], dtype)
        want = torch.cat(
            [inputs.double() @ share.T for inputs, share in zip(x.chunk(groups, 1), shares, strict=True)], 1
        )
        assert_rows_close(linear(x, matrix, torch.float32, groups), want.float(), TOLERANCES[dtype])


def check_gated(matrix, counts, dtype):
    weights = weights_of(matrix)
    for count in counts:
        x = random_inputs(count, matrix.shape[1], dtype)
        want = swiglu(*(x.double() @ weights.T).chunk(2, 1), CLAMPED)
        assert_rows_close(gated_linear(x, matrix, CLAMPED), want.to(dtype), 2 * TOLERANCES[dtype])


@every_format(on_cpu=("MXFP4", "IQ2_XXS", "FP8_BLOCK"))
def test_every_format_for_one_token_and_more(weight_format):
    check_linear(random_matrix(weight_format, 22, 3 * weight_format.block), (1, 5, 70), BF16)


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("rows", [16, 10], ids=["whole tiles", "ragged"])
def test_groups_and_gates_meet_their_own_rows(rows, dtype):
    matrix = random_matrix(Q8_0, rows, 96)
    check_linear(matrix, (1, 37), dtype, groups=2)
    check_gated(matrix, (1, 5), dtype)


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_each_row_meets_its_own_scale(dtype):
    """With an odd number of rows, those lie between words."""
    check_linear(random_matrix(FORMATS["NVFP4_CT"], 9, 96), (1, 5), dtype, groups=3)
    check_gated(random_matrix(FORMATS["FP8_ROW"], 16, 96), (1, 5), dtype)


def test_many_tokens_meet_an_expanded_matrix(monkeypatch):
    monkeypatch.setattr("gpu_attention.dense.linear._MOST_TOKENS_UNPACKING", 4)
    matrix = random_matrix(Q8_0, 40, 96)
    with mock.patch.object(QuantizedMatrix, "unpack", autospec=True, side_effect=QuantizedMatrix.unpack) as unpack:
        check_linear(matrix, (5,), BF16, groups=2)
        check_gated(matrix, (5,), BF16)
    assert unpack.call_count == 2


def test_a_long_prompt_does_not_round_row_scales_into_the_weights(monkeypatch):
    monkeypatch.setattr("gpu_attention.dense.linear._MOST_TOKENS_UNPACKING", 4)
    matrix = random_matrix(FORMATS["NVFP4"], 9, 96)
    x = random_inputs(5, 96, BF16)
    assert_rows_close(linear(x, matrix, torch.float32), (x.double() @ dequantized(matrix).T).float(), 1e-5)


def test_a_stack_is_one_matrix():
    floats = Matrix(torch.randn(3, 96, dtype=torch.float16, device=DEVICE))
    matrix = StackedMatrix((random_matrix(Q8_0, 5, 96), floats, random_matrix(FORMATS["MXFP4"], 4, 96)))
    check_linear(matrix, (1, 5), BF16)
    check_linear(matrix, (5,), BF16, groups=2)
    check_gated(matrix, (5,), BF16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "rows", "width", "groups"),
    [
        ("Q8_0", 32768, 1024, 1),
        ("Q8_0", 8192, 4096, 8),
        ("Q6_K", 4096, 2048, 1),
        ("Q4_K", 49155, 1024, 1),
        ("MXFP8", 9216, 6144, 1),
        ("FP8_BLOCK", 4096, 8192, 1),
        ("NVFP4", 49155, 2048, 1),
    ],
)
def test_true_shapes(name, rows, width, groups):
    counts = (1, 16, 128) if name == "FP8_BLOCK" else (1, 16, 300, 2047)  # more are rounded to FP8
    check_linear(random_matrix(FORMATS[name], rows, width), counts, BF16, groups)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Q8_0", "Q5_K"])
def test_the_true_shared_expert(name):
    check_gated(random_matrix(FORMATS[name], 4096, 4096), (1, 7, 2047), BF16)


@pytest.mark.gpu
def test_rows_are_looked_up_inside_a_graph():
    matrix = random_matrix(FORMATS["IQ2_XS"], 50, 512)
    ids = torch.zeros(3, dtype=torch.int32, device=DEVICE)
    matrix.unpack(ids)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows = matrix.unpack(ids)
    ids.copy_(torch.tensor([49, 0, 7]))
    graph.replay()
    assert torch.equal(rows, dequantized(matrix)[ids].float())


@pytest.mark.gpu
def test_the_twins_take_no_weights_from_a_wrong_kernel():
    matrix = random_matrix(FORMATS["Q4_K"], 300, 256)
    right = QuantizedMatrix.unpack
    assert torch.equal(matrix.expand(slice(5, 200)), dequantized(matrix)[5:200].float())
    with mock.patch.object(QuantizedMatrix, "unpack", lambda *arguments: 1.001 * right(*arguments)):
        assert torch.equal(matrix.expand(), dequantized(matrix).float())


def test_unusable_memory_is_refused():
    matrix = random_matrix(Q8_0, 8, 64)
    x = random_inputs(1, 64, BF16)
    with pytest.raises(ValueError, match="not a Q8_0 matrix of 9 rows"):
        linear(x, replace(matrix, shape=(9, 64)))
    with pytest.raises(ValueError, match="multiple of 16"):
        linear(x, replace(matrix, shape=(7, 64), memory=matrix.memory[2:]))


def launch_every_tile():
    """For the format that has its own operands, and for the one that needs the most shared memory."""
    for name in "Q8_0", "Q5_K":
        for count in 1, 16, 17, 128, 2048:
            gated_linear(meta(count, 4096), meta_matrix(name, 4096, 4096), CLAMPED)
        for count, rows in (16, 8192), (16, 32768), (17, 32768):
            linear(meta(count, 1024), meta_matrix(name, rows, 1024))
    for name, count in ("FP8_BLOCK", 1), ("FP8_BLOCK", 128), ("FP8_BLOCK32", 16), ("MXFP8", 17), ("NVFP4_CT", 128):
        gated_linear(meta(count, 4096), meta_matrix(name, 4096, 4096), CLAMPED)
    linear(meta(16, 1024, dtype=torch.float32), meta_matrix("Q5_K", 512, 1024))
    meta_matrix("IQ2_XS", 512, 1024).unpack(meta(3, dtype=torch.int32))


def test_every_tile_fits_blackwell():
    assert_fits_blackwell(launch_every_tile)
