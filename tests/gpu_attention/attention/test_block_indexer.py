import pytest
import torch

from gpu_attention.attention import block_indexer
from gpu_attention.attention.block_indexer import Selection, select_blocks, select_blocks_twin
from tests.gpu_attention.batches import BF16, DEVICE, F32, make_tokens, on_gpu, pages_of

M3 = (4, 128), Selection(128, 16, 1)
STEP = [(0, 1), (94, 99), (700, 710)]


def integers(*shape, dtype):
    """Their scores are exact, and many are equal."""
    return torch.randint(-3, 4, shape, device=DEVICE).to(dtype)


def make_case(shape, selection, runs, dtype, longest=None):
    heads, width = shape
    tokens = make_tokens(runs, longest)
    keys = pages_of(tokens, 1, (dtype, width), lambda count: integers(count, width, dtype=dtype))
    return integers(len(tokens), heads, width, dtype=dtype), keys, selection, tokens


@pytest.mark.parametrize(
    "case",
    [
        ((3, 24), Selection(32, 3, 1), STEP, F32, 4096),
        ((2, 16), Selection(128, 2, 2), [(380, 386)], BF16),
        ((2, 32), Selection(4, 5, 2), [(10, 45)], BF16),
        *[on_gpu((*M3, runs, BF16, 1 << 20)) for runs in ([(131_071, 131_072)], [(2046, 2051), *STEP[::2]])],
        *[on_gpu((*M3, runs, BF16)) for runs in ([(1500, 3000)], [(200_000, 202_047)])],
        on_gpu((*M3, [(30_000, 30_040)], F32)),
    ],
)
def test_matches_its_twin(case):
    arguments = make_case(*case)
    assert torch.equal(select_blocks(*arguments), select_blocks_twin(*arguments))


def test_several_segments_and_passes(monkeypatch):
    monkeypatch.setattr(block_indexer, "_SEGMENT", 4)
    monkeypatch.setattr(block_indexer, "_MOST_SCORES", 1)
    arguments = make_case((2, 16), Selection(16, 4, 1), [(200, 219)], F32)
    assert torch.equal(select_blocks(*arguments), select_blocks_twin(*arguments))


def test_a_nan_query_still_chooses_blocks_that_exist():
    queries, *rest = make_case((1, 16), Selection(16, 4, 1), [(200, 201)], F32)
    (blocks,) = select_blocks(queries * torch.nan, *rest)[0].tolist()
    assert blocks == sorted(set(blocks)) and blocks[0] >= 0 and blocks[-1] == 200 // 16
