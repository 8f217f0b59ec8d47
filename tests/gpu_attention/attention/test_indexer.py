import pytest
import torch

from gpu_attention.attention.cache_rows import key_row, store_keys
from gpu_attention.attention.indexer import select_entries, select_entries_twin
from tests.gpu_attention.batches import BF16, F32, PACKED, frequencies_for, make_tokens, normal, on_gpu, pages_of

ODD, TINY, FLASH, PRO = (3, 24, 8, 6), (4, 64, 16, 16), (64, 128, 64, 512), (64, 128, 64, 1024)
LONG = [(0, 1), (2049, 2055), (32_766, 32_772), (200_000, 200_003)]


def make_case(shape, runs, activations, dtype, longest=None):
    (heads, width, rotary, count), tokens = shape, make_tokens(runs, longest)
    keys = pages_of(tokens, 4, key_row(width, dtype == PACKED), lambda rows: store_keys(normal(rows, width), dtype))
    queries = normal(len(tokens), heads, width, dtype=activations)
    return queries, normal(len(tokens), heads), keys, frequencies_for(rotary), tokens, count


@pytest.mark.parametrize(
    ("shape", "runs", "activations", "dtype"),
    [
        (ODD, [(0, 1), (26, 29), (300, 301)], F32, F32),
        (ODD, [(20, 39)], F32, F32),
        (TINY, [(10, 11), (300, 301)], BF16, PACKED),
        (TINY, [(130, 147)], F32, PACKED),
        on_gpu(FLASH, LONG, F32, F32),
        *[on_gpu(FLASH, runs, BF16, PACKED) for runs in (LONG, [(0, 2047)], [(2000, 2133)], [(65_500, 65_601)])],
        on_gpu(FLASH, [(1_048_575, 1_048_576)], BF16, PACKED),
        on_gpu(PRO, [(1_000_000, 1_000_002)], BF16, PACKED),
    ],
)
def test_matches_its_twin(shape, runs, activations, dtype):
    case = make_case(shape, runs, activations, dtype)
    got, want = select_entries(*case), select_entries_twin(*case)
    assert torch.equal(got < 0, want < 0)
    assert ((got[:, 1:] > got[:, :-1]) | (got[:, 1:] < 0)).all()
    # Among hundreds of choices, a sum's order or a query on the edge between two codes can swap a few of the last.
    swapped = torch.stack([(~torch.isin(ours, theirs)).sum() for ours, theirs in zip(got, want, strict=True)])
    assert swapped.max() <= shape[-1] // 100
    assert swapped.float().mean() < 0.2


def test_the_context_limit_changes_nothing():
    case = make_case(ODD, [(100, 101)], F32, F32, longest=1000)
    assert torch.equal(select_entries(*case), select_entries_twin(*case))


@pytest.mark.gpu
def test_one_graph_serves_every_position():
    case = make_case(FLASH, [(299_999, 300_000)], BF16, PACKED, longest=2**20)
    positions, graph = case[4].positions, torch.cuda.CUDAGraph()
    select_entries(*case)
    with torch.cuda.graph(graph):
        selected = select_entries(*case)
    for position in 299_999, 0, 70_000, 2050, 32_771, 2051, 299_998:
        positions.fill_(position)
        graph.replay()
        assert torch.equal(selected, select_entries(*case))


def test_nan_still_gives_visible_entries():
    queries, weights, *rest = make_case(ODD, [(100, 102)], F32, F32)
    want = select_entries_twin(queries, weights, *rest)
    weights[0] = torch.nan
    got = select_entries(queries, weights, *rest)
    assert got[0].tolist() == list(range(6))
    assert torch.equal(got[1], want[1])


@pytest.mark.gpu
def test_prefill_scratch_does_not_grow_with_the_context():
    peaks = []
    for end in 32_768, 1_048_576:
        case = make_case(FLASH, [(end - 2048, end)], BF16, PACKED)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        select_entries(*case)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] < 1.02 * peaks[0] < 200e6
