import pytest
import torch
from safetensors.torch import load_file

from gpu_attention.experts.router import Router, Routing, route, route_twin

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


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
    bias = 8.5 + 0.05 * torch.randn(experts, device=DEVICE)
    return [Router("softmax"), Router("sqrt_softplus", 1.5, bias=bias), Router("sqrt_softplus", 2.5, by_token=table)]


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
    want = dict(
        zip(real["real.gate.experts"].flatten().tolist(), real["real.gate.weights"].flatten().tolist(), strict=True)
    )
    assert dict(zip(got.experts[0].tolist(), got.weights[0].tolist(), strict=True)) == pytest.approx(want, abs=1e-6)
