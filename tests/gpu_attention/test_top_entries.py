import pytest
import torch

from gpu_attention.top_entries import SEGMENT, Shortlists, keep_best
from tests.gpu_attention.batches import DEVICE


@pytest.mark.parametrize("spread", [1, 5, 2**31 - 1], ids=["all equal", "many ties", "few ties"])
@pytest.mark.parametrize(("count", "decoding"), [(24, True), (24, False), (3000, True)])
def test_the_choice_is_exact_and_ties_go_to_the_earlier(count, decoding, spread):
    torch.manual_seed(0)
    visible = [0, count, count + 1, SEGMENT + 3, 3 * SEGMENT - 1]
    ranks = torch.randint(1 - spread, spread, (len(visible), 3 * SEGMENT), dtype=torch.int32, device=DEVICE)
    positions = torch.tensor(visible, dtype=torch.int32, device=DEVICE) * 4
    best, span = Shortlists.empty(4, len(visible), count, DEVICE), 3 * SEGMENT if decoding else SEGMENT
    for first in range(0, 3 * SEGMENT, span):
        keep_best(best, ranks[:, first : first + span].contiguous(), first, positions, 4, decoding)
    for got, row, seen in zip(best.entries[0].tolist(), ranks, visible, strict=True):
        want = sorted(row[:seen].argsort(descending=True, stable=True)[:count].tolist())
        assert got == want + [-1] * (count - len(want))


def test_too_long_a_shortlist_is_refused():
    with pytest.raises(ValueError, match="up to 4096"):
        Shortlists.empty(2, 1, 5000, DEVICE)
