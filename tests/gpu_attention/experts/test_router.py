import math
from types import SimpleNamespace
from typing import get_args

import pytest
import torch
from safetensors.torch import load_file

from gpu_attention.experts.router import Router, Routing, Scoring, route, route_twin

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORMULAS = {
    "softmax": lambda logit, row: math.exp(logit) / sum(map(math.exp, row)),
    "sigmoid": lambda logit, row: 1 / (1 + math.exp(-logit)),
    "sqrt_softplus": lambda logit, row: math.sqrt(math.log1p(math.exp(logit))),
}


def routed(function, logits, router, top_k, lanes=None):
    tokens, experts = logits.shape
    integers = {"dtype": torch.int32, "device": logits.device}
    out = Routing(*torch.empty(2, tokens, top_k, **integers), torch.empty(tokens, top_k, device=logits.device))
    numbers = torch.arange(experts, **integers)
    lanes = torch.tensor(lanes or [1] * tokens, **integers)
    function(
        logits, router, torch.arange(tokens, **integers), lanes, torch.where(numbers % 3 == 0, numbers + 7, -1), out
    )
    return out


def routers(experts, top_k):
    table = torch.rand(8, experts, device=DEVICE).argsort(1)[:, :top_k].int().contiguous()
    bias = 0.5 + 0.2 * torch.randn(experts, device=DEVICE)
    return [
        Router(scoring, 1.5, *choice)
        for scoring in get_args(Scoring)
        for choice in ((None, None), (bias, None), (None, table), (bias, table))
    ]


def weights_by_expert(experts, weights):
    return [dict(zip(*row, strict=True)) for row in zip(experts.tolist(), weights.tolist(), strict=True)]


def by_formula(router, token, row, top_k):
    scores = [FORMULAS[router.scoring](logit, row) for logit in row]
    bias = [0] * len(row) if router.bias is None else router.bias.tolist()
    chosen = sorted(range(len(row)), key=lambda expert: scores[expert] + bias[expert])[-top_k:]
    if router.by_token is not None:
        chosen = router.by_token[token].tolist()
    return {expert: router.total * scores[expert] / sum(scores[each] for each in chosen) for expert in chosen}


@pytest.mark.parametrize("function", [route, route_twin])
def test_scoring_is_independent_of_how_experts_are_chosen(function):
    torch.manual_seed(0)
    logits = 2 * torch.randn(4, 21, device=DEVICE) - 1
    for router in routers(21, 3):
        got = routed(function, logits, router, 3)
        want = [pytest.approx(by_formula(router, *row, 3), rel=1e-5) for row in enumerate(logits.tolist())]
        assert weights_by_expert(got.experts, got.weights) == want, router


@pytest.mark.parametrize("function", [route, route_twin])
def test_the_rest_of_wider_rows_is_left_alone(function):
    torch.manual_seed(0)
    logits = torch.randn(4, 21, device=DEVICE)
    router = Router("sigmoid")
    wide = routed(route_twin, logits, router, 5)
    before = [each.clone() for each in wide]
    numbers = torch.arange(1, 22, dtype=torch.int32, device=DEVICE)
    function(-logits, router, numbers[:4], numbers[:4], numbers, Routing(*(each[:, :2] for each in wide)))
    assert torch.equal(wide.experts[:, :2], routed(route_twin, -logits, router, 2).experts)
    assert all(torch.equal(now[:, 2:], then[:, 2:]) for now, then in zip(wide, before, strict=True))


@pytest.mark.parametrize("function", [route, route_twin])
def test_sigmoid_with_a_bias_is_minimaxs_router(function):
    from transformers.models.minimax_m2.modeling_minimax_m2 import MiniMaxM2TopKRouter

    torch.manual_seed(0)
    theirs = MiniMaxM2TopKRouter(SimpleNamespace(num_experts_per_tok=8, num_local_experts=256, hidden_size=16))
    theirs.requires_grad_(False).weight.normal_(std=0.5)
    bias = 0.1 * torch.randn(256)
    logits, weights, experts = theirs(torch.randn(5, 16), bias)
    got = routed(function, logits.to(DEVICE), Router("sigmoid", bias=bias.to(DEVICE)), 8)
    want = [pytest.approx(row, rel=1e-5) for row in weights_by_expert(experts, weights)]
    assert weights_by_expert(got.experts, got.weights) == want


@pytest.mark.parametrize(("experts", "top_k"), [(10, 3), (384, 6)])
def test_kernel_matches_twin(experts, top_k):
    torch.manual_seed(0)
    logits = 4 * torch.randn(6, experts, device=DEVICE)
    logits[1], logits[2], logits[3], logits[4] = 0.5, 1e4 * logits[2].sign(), -1e4, logits[4] - 30
    for router in routers(experts, top_k):
        got, want = (routed(function, logits, router, top_k, [1, 2, 3, 4, 5, 0]) for function in (route, route_twin))
        assert got.weights.isfinite().all()
        assert (got.experts[5] == -1).all()
        torch.testing.assert_close(tuple(got), tuple(want), rtol=1e-5, atol=1e-6)


def test_nan_reaches_the_weights_and_chooses_real_experts():
    torch.manual_seed(0)
    logits = torch.randn(2, 10, device=DEVICE)
    logits[0] = torch.nan
    for router in routers(10, 3):
        got = routed(route, logits, router, 3)
        assert got.weights.isnan().all(1).tolist() == [True, False]
        assert 0 <= got.experts.min() <= got.experts.max() < 10


@pytest.mark.parametrize("function", [route, route_twin])
def test_a_real_gate(shared_data, function):
    real = load_file(shared_data / "deepseek-v4/ops.safetensors", device=DEVICE)
    router = Router("sqrt_softplus", 1.5, bias=real["real.gate.bias"])
    got = routed(function, real["real.gate.logits"].view(1, -1), router, 6)
    (want,) = weights_by_expert(real["real.gate.experts"].view(1, -1), real["real.gate.weights"].view(1, -1))
    assert weights_by_expert(got.experts, got.weights) == [pytest.approx(want, abs=1e-6)]
