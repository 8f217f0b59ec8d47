import pytest
import torch

from gpu_attention import drafts
from gpu_attention.dense.hyper_connection import HyperConnection
from tests.gpu_attention.batches import BF16, DEVICE, F32, on_gpu
from tests.gpu_attention.compilation import assert_fits_blackwell


def inputs_of(*runs):
    """From (lane, start, ids)."""
    rows = [
        (token, at, start, start + len(ids), lane) for lane, start, ids in runs for at, token in enumerate(ids, start)
    ]
    return torch.tensor(rows + [(0, 0, 0, 1, 0)] * (16 - len(rows)), dtype=torch.int32, device=DEVICE).T.contiguous()


@pytest.mark.parametrize("follow", [drafts.follow_draws, drafts.follow_draws_twin])
@pytest.mark.parametrize("last_run", [1, 6], ids=["padded", "full"])
def test_a_draft_pass_begins_after_the_right_drafts(follow, last_run):
    checked = inputs_of((3, 10, [1, 2, 3, 4]), (1, 70, [5, 6, 7, 8, 9, 4]), (2, 30, [20] * last_run))
    # The first run's drafts are all right, and its last draw equals the next run's first token. Of the second's, one.
    drawn = torch.tensor([2, 3, 4, 5, 6, 0, 8, 9, 4, 20] + [21] * 6, dtype=torch.int32, device=DEVICE)
    inputs = inputs_of((3, 11, [0, 99]), (1, 71, [0, 99]), (2, 31, [0, 99]))
    follow(checked, torch.stack([drawn, -drawn], 1)[:, 0], inputs)
    expected = inputs_of((3, 14, [5, 99]), (1, 72, [0, 99]), (2, 31, [21, 99]))
    assert torch.equal(inputs[:, :6], expected[:, :6])
    assert torch.equal(inputs[1:], expected[1:])


def chain_case(runs, vocabulary, rank, dtype, device=DEVICE):
    torch.manual_seed(0)
    hints, table = torch.randn(2, vocabulary, rank, device=device).to(dtype)
    first = torch.randint(vocabulary, (5 * runs,), dtype=torch.int32, device=device)[::5]
    return 5 * torch.randn(runs, 5, vocabulary, device=device), first, hints, table


@pytest.mark.parametrize("shift", [0, -1000])
@pytest.mark.parametrize(
    ("runs", "vocabulary", "rank", "dtype"), [(1, 301, 24, F32), (3, 200, 32, BF16), on_gpu(3, 129_280, 256, BF16)]
)
def test_chain_matches_its_twin(runs, vocabulary, rank, dtype, shift):
    logits, *rest = chain_case(runs, vocabulary, rank, dtype)
    got, want = logits + shift, logits + shift
    assert torch.equal(drafts.chain_drafts(got, *rest), drafts.chain_drafts_twin(want, *rest))
    torch.testing.assert_close(got, want, rtol=0, atol=1e-3)


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, -torch.inf])
def test_drafts_are_tokens_whatever_the_logits(value):
    logits, *rest = chain_case(1, 70, 16, F32)
    tokens = drafts.chain_drafts(logits.fill_(value), *rest)
    assert 0 <= tokens.min() <= tokens.max() < 70


def confidence_case(width, rank, dtype, device=DEVICE):
    torch.manual_seed(0)
    shapes = (24, 4 * width), (24,), (3,), (5, 4, width), (5, rank), (width + rank,)
    projection, base, scale, streams, hints, weights = (torch.randn(shape, device=device) for shape in shapes)
    head = HyperConnection(projection / width**0.5, base, scale, None, 1e-6, 1e-3, 20)
    return streams.to(dtype), head, hints.to(dtype), weights / width**0.5


@pytest.mark.parametrize(("width", "rank", "dtype"), [(48, 24, F32), (64, 32, BF16), on_gpu(7168, 512, BF16)])
def test_confidence_matches_its_twin(width, rank, dtype):
    case = confidence_case(width, rank, dtype)
    for reads in (None, torch.rand(5, 4, device=DEVICE)):
        got, want = drafts.draft_confidence(*case, reads), drafts.draft_confidence_twin(*case, reads)
        torch.testing.assert_close(got, want, rtol=0, atol=1e-4)


def launch():
    drafts.follow_draws(inputs_of(), inputs_of().T.contiguous()[:, 0], inputs_of())
    for width, rank in (4096, 256), (7168, 512):
        drafts.chain_drafts(*chain_case(1, 129_280, rank, BF16, "meta"))
        drafts.draft_confidence(*confidence_case(width, rank, BF16, "meta"))


def test_they_fit_blackwell():
    assert_fits_blackwell(launch)
