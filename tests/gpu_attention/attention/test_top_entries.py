import pytest
import torch

from gpu_attention.attention.top_entries import SEGMENT, Shortlists, keep_best
from tests.gpu_attention.batches import DEVICE

SCORES = {
    "normal": lambda x: x,
    "negative": lambda x: -x.exp(),
    "zeros of both signs": lambda x: x * 0,
    "many ties": lambda x: x.round(),
    "subnormal to infinite": lambda x: x.roll(1).sign() * (60 * x).exp(),
}


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize(("count", "decoding"), [(24, True), (24, False), (3000, True)])
def test_the_choice_is_exact_and_ties_go_to_the_earlier(count, decoding, kind):
    torch.manual_seed(0)
    visible = [0, count, count + 1, SEGMENT + 3, 3 * SEGMENT - 1]
    scores = SCORES[kind](torch.randn(len(visible), 3 * SEGMENT, device=DEVICE))
    positions = torch.tensor(visible, dtype=torch.int32, device=DEVICE) * 4
    best, span = Shortlists.empty(4, len(visible), count, DEVICE), 3 * SEGMENT if decoding else SEGMENT
    for first in range(0, 3 * SEGMENT, span):
        keep_best(best, scores[:, first : first + span].contiguous(), first, positions, 4, decoding)
    for got, row, seen in zip(best.entries[0].tolist(), scores, visible, strict=True):
        want = sorted(row[:seen].argsort(descending=True, stable=True)[:count].tolist())
        assert got == want + [-1] * (count - len(want))


def test_too_long_a_shortlist_is_refused():
    with pytest.raises(ValueError, match="up to 4096"):
        Shortlists.empty(2, 1, 5000, DEVICE)
