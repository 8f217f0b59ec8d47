import pytest
import torch

from gpu_attention.experts.transfer import copy_words, fetch_experts, fetch_experts_twin

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def on_host(tensor):
    return tensor.pin_memory() if DEVICE == "cuda" else tensor


def test_copy_words_stays_within_its_target():
    source, target = on_host(torch.arange(2000, dtype=torch.int32)), torch.full((2000,), -1, device=DEVICE).int()
    copy_words(source[3:1503], target[1:1501])
    assert target.tolist() == [-1, *range(3, 1503), *[-1] * 499]


@pytest.mark.parametrize("function", [fetch_experts, fetch_experts_twin])
def test_fetch_joins_each_experts_slices(function):
    torch.manual_seed(0)
    wide, narrow = (torch.randint(1, 256, (5, size), dtype=torch.uint8) for size in (20016, 1632))
    store = on_host(torch.cat([wide.flatten(), narrow.flatten()]))
    regions = torch.tensor([[0, 20016], [wide.numel(), 1632]], device=DEVICE)
    slots = torch.zeros(3, 20016 + 1632, dtype=torch.uint8, device=DEVICE)
    function(store, regions, torch.tensor([2, 4, 1, 3], dtype=torch.int32, device=DEVICE), slots)
    assert torch.equal(slots[:2].cpu(), torch.cat([wide, narrow], 1)[[4, 1]])
    assert not slots[2].any()
