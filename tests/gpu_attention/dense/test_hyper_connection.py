import pytest
import torch
from safetensors.torch import load_file

from gpu_attention.dense.hyper_connection import HyperConnection, Streams, hyper_connect, hyper_connect_twin
from tests.gpu_attention.batches import BF16, DEVICE, F32, assert_near, assert_only_nan, gains, normal, on_gpu


def make_case(count, width, dtype, update_type):
    torch.manual_seed(0)
    projection = torch.randn(24, 4 * width, device=DEVICE) * width**-0.5
    weights = HyperConnection(projection, 3 * torch.randn(24, device=DEVICE), gains(3), gains(width), 1e-6, 1e-6, 20)
    if update_type is None:
        return Streams(normal(count, 1, width, dtype=dtype).expand(-1, 4, -1)), None, weights
    streams = Streams(normal(count, 4, width, dtype=dtype), torch.rand(count, 20, device=DEVICE))
    return streams, normal(count, width, dtype=update_type), weights


@pytest.mark.parametrize(
    ("count", "width", "dtype", "update_type"),
    [
        (1, 80, F32, F32),
        (2, 80, F32, None),
        (35, 80, F32, F32),
        (3, 64, BF16, BF16),
        on_gpu(16, 4096, F32, F32),
        on_gpu(1, 4096, BF16, F32),
        on_gpu(16, 7168, BF16, BF16),
        on_gpu(2047, 4096, BF16, BF16),
        on_gpu(17, 7168, BF16, None),
    ],
)
def test_matches_its_twin(count, width, dtype, update_type):
    case = make_case(count, width, dtype, update_type)
    (streams, x), (want_streams, want_x) = hyper_connect(*case), hyper_connect_twin(*case)
    assert_near(streams.values, want_streams.values)
    assert_near(streams.gates, want_streams.gates, 1e-5 if dtype == F32 else 1e-3)
    assert_near(x, want_x)


@pytest.mark.parametrize(
    ("count", "width", "dtype"), [(2, 80, F32), (17, 48, F32), on_gpu(1, 5120, BF16), on_gpu(2047, 5120, BF16)]
)
def test_reading_by_the_previous_sublayers_gates(count, width, dtype):
    streams, *rest = make_case(count, width, dtype, dtype)
    streams = streams._replace(reads=torch.rand(count, 4, device=DEVICE))
    (got, x), (want, want_x) = hyper_connect(streams, *rest), hyper_connect_twin(streams, *rest)
    assert_near(got.reads, want.reads, 1e-5 if dtype == F32 else 1e-3)
    assert_near(got.gates, want.gates, 1e-5 if dtype == F32 else 1e-3)
    assert_near(x, want_x)


def test_nan_stays_with_its_token():
    streams, update, weights = make_case(3, 80, F32, F32)
    update[1, 7] = torch.nan
    streams, x = hyper_connect(streams, update, weights)
    assert_only_nan(x, 1)
    assert_only_nan(streams.gates, 1)


@pytest.mark.parametrize("operation", [hyper_connect_twin, hyper_connect])
def test_gates_are_those_of_the_real_model(shared_data, operation):
    golden = load_file(shared_data / "deepseek-v4" / "ops.safetensors", device=DEVICE)
    m, base, scale, post, mix = (golden[f"real.hc.{name}"] for name in ("m", "base", "scale", "post", "mix"))
    # Token t is zero but for channel t, which the norm makes 8, so its logits are a column of the projection.
    values, projection = torch.eye(8, 64, device=DEVICE).view(8, 4, 16), torch.zeros(24, 64, device=DEVICE)
    projection[:, :8] = m.T / 8
    streams, _ = operation(Streams(values), None, HyperConnection(projection, base, scale, gains(16), 0.0, 1e-6, 20))
    torch.testing.assert_close(streams.gates, torch.cat([post, mix.flatten(1)], 1), atol=1e-5, rtol=0)
