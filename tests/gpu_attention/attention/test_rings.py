import pytest
import torch

from gpu_attention.attention.rings import recall, remember, remember_twin
from tests.gpu_attention.batches import F32, PACKED, make_tokens, normal, unused


@pytest.mark.parametrize("runs", [[(0, 1), (17, 23), (1_000_000, 1_000_002)], [(3, 20)], [(7, 58)]])
@pytest.mark.parametrize(("dtype", "width"), [(F32, 1100), (PACKED, 592)])
def test_remember(runs, dtype, width):
    tokens = make_tokens(runs)
    fresh = normal(len(tokens), width).abs_().mul_(40).to(dtype)
    got, want = (unused(len(runs) + 1, 20, (dtype, width)) for _ in range(2))
    remember(got, fresh, tokens)
    remember_twin(want, fresh, tokens)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_the_next_run_recalls_what_was_remembered():
    rows, ring = normal(60, 8), unused(2, 20, (F32, 8))
    remember(ring, rows[:50], make_tokens([(0, 50)]))
    assert torch.equal(recall(ring, rows[50:], make_tokens([(50, 60)]).runs[0], 30), rows[30:])
