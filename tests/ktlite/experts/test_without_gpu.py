"""The CPU device's kernels against their twins."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cpu_experts.activation import Activation
from cpu_experts.crew import Crew
from cpu_experts.formats import FORMATS
from cpu_experts.layout import ExpertFormats, ExpertLayout
from cpu_experts.tiers import Tier, best_tier
from gpu_attention.attention.kv_cache import FP8_PAGES
from gpu_attention.dense.linear import Matrix
from gpu_attention.experts.products import ExpertSlots, pair_blocks
from gpu_attention.experts.router import Router, Routing
from gpu_attention.kernels import Kernels
from gpu_attention.tokens import PADDING_LANE
from ktlite.experts.without_gpu import with_cpu_kernels
from tests.cpu_experts.reference import Bank, relative_error
from tests.gpu_attention import batches
from tests.gpu_attention.attention import test_kv_cache, test_paged_attention
from tests.gpu_attention.batches import BF16, F32, assert_near, assert_only_nan, normal
from tests.gpu_attention.linear_attention import test_delta_net

FP8, TWINS = torch.float8_e4m3fn, Kernels.twins()


@pytest.fixture(scope="module")
def kernels():
    return with_cpu_kernels(TWINS, Crew(3), best_tier(), {})


@pytest.fixture(autouse=True)
def seeded_and_on_the_cpu(monkeypatch):
    monkeypatch.setattr(batches, "DEVICE", "cpu")
    torch.manual_seed(0)


def random_matrix(rows, width, dtype):
    if dtype != FP8:
        return Matrix(torch.randn(rows, width).to(dtype))
    codes = torch.randint(0, 127, (rows, width)) + 128 * torch.randint(0, 2, (rows, width))
    return Matrix(codes.byte().view(FP8), torch.randint(115, 125, (rows // 6, width // 16), dtype=torch.uint8))


@pytest.mark.parametrize("dtype", [F32, BF16, torch.float16, FP8])
@pytest.mark.parametrize(("rows", "width", "groups"), [(6, 16, 1), (402, 1024, 1), (126, 48, 3)])
def test_linear(kernels, dtype, rows, width, groups):
    matrix, x = random_matrix(rows, width, dtype), normal(129, groups * width)
    for tokens in (*range(1, 8), 13, 129):
        assert_near(kernels.linear(x[:tokens], matrix, None, groups), TWINS.linear(x[:tokens], matrix, None, groups))
    assert torch.equal(kernels.linear(x[:1], matrix, None, groups), kernels.linear(x[:11], matrix, None, groups)[:1])


def test_every_fp8_value_is_exact(kernels):
    codes = torch.arange(256).byte().view(16, 16)
    codes[codes % 128 == 127] = 0  # NaN, which loading refuses
    matrix = Matrix(codes.view(FP8), torch.tensor([[120]]).byte())
    assert torch.equal(kernels.linear(torch.eye(16), matrix), matrix.expand().T)


def test_products_of_bfloat16_activations(kernels):
    matrix, x = random_matrix(96, 64, BF16), normal(3, 64, dtype=BF16)
    assert_near(kernels.linear(x, matrix), TWINS.linear(x, matrix))
    assert_near(kernels.linear(x, matrix, F32), TWINS.linear(x, matrix, F32))
    assert_near(kernels.gated_linear(x, matrix, Activation(3.0)), TWINS.gated_linear(x, matrix, Activation(3.0)))


def test_inputs_that_do_not_fit_are_refused(kernels):
    with pytest.raises(ValueError, match="cannot multiply"):
        kernels.linear(normal(1, 32), random_matrix(8, 64, BF16))


def test_weights_without_a_kernel_are_announced_once(kernels, caplog):
    matrix, x = random_matrix(8, 24, BF16), normal(2, 24)
    for _ in range(2):
        assert_near(kernels.linear(x, matrix), TWINS.linear(x, matrix))
    assert caplog.text.count("slower") == 1


@pytest.mark.parametrize(
    "case",
    [
        ((16, 8, 64), 64, F32, BF16),
        ((6, 2, 32), 8, F32, F32, "all_heads"),
        ((6, 3, 48), 16, BF16, BF16, "head", True),
        ((4, 1, 32), 16, F32, F32, "head", False, False),
        ((6, 2, 24), 24, F32, F32),
        ((6, 2, 32), 16, F32, FP8_PAGES, "head"),
    ],
)
def test_store_heads(kernels, case):
    test_kv_cache.assert_like_the_twin(kernels.store_heads, *test_kv_cache.make_case(*case))


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("shape", [(16, 8, 64), (7, 1, 16), (6, 2, 24)])
@pytest.mark.parametrize("runs", [[(0, 1), (125, 131), (255, 256), (256, 257), (700, 703)], [(0, 50)], [(100, 270)]])
def test_attention(kernels, shape, runs, dtype):
    case = test_paged_attention.make_case(shape, runs, dtype, gated=len(runs) > 1)
    assert_near(kernels.paged_attention(*case), TWINS.paged_attention(*case))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_nan_key_reaches_its_own_sequence_only(kernels, dtype):
    case = (4, 1, 32), 32, F32, dtype
    heads, transform, pages, _, tokens = test_kv_cache.make_case(*case, runs=[(0, 1), (0, 1), (0, 2)])
    heads[1, 4, 0] = torch.nan
    queries = kernels.store_heads(heads, transform, pages, None, tokens)
    assert_only_nan(kernels.paged_attention(queries, pages, None, 0.3, tokens), 1)


def test_add_rms_norm(kernels):
    arguments = torch.randn(5, 100), torch.randn(5, 100).to(BF16), 0.22, batches.gains(100), 0.1, F32
    for got, want in zip(kernels.add_rms_norm(*arguments), TWINS.add_rms_norm(*arguments), strict=True):
        assert_near(got, want)


@pytest.mark.parametrize("lane", [1, PADDING_LANE])
@pytest.mark.parametrize("changes", [{}, {"scoring": "sqrt_softplus"}, {"bias": torch.arange(10.0)}])
@pytest.mark.parametrize("top_k", [1, 3, 10])
def test_route(kernels, top_k, changes, lane):
    logits, lanes = torch.randn(40, 10).round(), torch.tensor([2] * 39 + [lane]).int()  # with many ties
    arguments = logits, replace(Router("softmax", 1.5), **changes), lanes, lanes, torch.randperm(10).int() - 1
    got, want = (Routing(*torch.zeros(2, 40, top_k).int(), torch.zeros(40, top_k)) for _ in range(2))
    kernels.route(*arguments, got)
    TWINS.route(*arguments, want)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_sum_pairs_leaves_out_rows_that_are_not_written(kernels, dtype):
    written = torch.randint(0, 2, (7, 3), dtype=torch.int32)
    rows = normal(21, 40, dtype=dtype)
    rows[written.flatten() == 0] = torch.nan
    got, want = torch.ones(2, 7, 40)
    kernels.sum_pairs(rows, written, got)
    TWINS.sum_pairs(rows, written, want)
    assert_near(got, want)


def test_grouped_experts_and_their_twin_in_formats_that_the_gpu_lacks():
    layout = ExpertLayout(
        256, (256, 256), Activation(10.0), ExpertFormats(FORMATS["Q4_K"], FORMATS["Q4_K"], FORMATS["Q2_K"])
    )
    bank = Bank([layout], [3])
    slots = ExpertSlots(torch.from_numpy(bank.slots()), layout.hidden, layout.widths, layout.activation, layout.formats)
    x, experts, weights = bank.batch(400, 2)  # more pairs than one piece holds
    experts = experts.clip(0)
    pairs = np.argsort(experts, axis=None).astype(np.int32)
    blocks = pair_blocks(np.arange(3), np.bincount(experts.reshape(-1)))[::-1].copy()  # any order will do
    for each in (TWINS, with_cpu_kernels(TWINS, Crew(1), Tier.PORTABLE, {layout.formats: bank.local(Tier.PORTABLE)})):
        out = torch.empty(len(pairs), layout.hidden)
        each.grouped_experts(*map(torch.from_numpy, (x, pairs, blocks, weights)), slots, out)
        assert relative_error(out.view(len(x), 2, -1).sum(1).numpy(), bank.expected(x, experts, weights)) < 1e-5


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_gated_delta_net_is_the_recurrence_whatever_is_taken_back(kernels, dtype):
    weights, memory, width = test_delta_net.layer(test_delta_net.ODD, dtype, device="cpu")
    projected = normal(sum(map(abs, test_delta_net.LONG)), width)
    got = test_delta_net.follow(kernels.gated_delta_net, projected, weights, memory, test_delta_net.LONG)
    assert_near(got, test_delta_net.recurrence(projected, weights), 1e-4 if dtype == F32 else 0.04)
