from typing import NamedTuple

import pytest
import torch

from gpu_attention.attention.cache_rows import key_row, store_keys
from gpu_attention.attention.candidates import (
    select_among_candidates,
    select_among_candidates_twin,
    select_candidates,
    select_candidates_twin,
)
from gpu_attention.attention.indexer import select_entries, select_entries_twin
from gpu_attention.checks.differences import share_of_other_choices
from tests.gpu_attention.batches import BF16, F32, PACKED, frequencies_for, make_tokens, normal, on_gpu, pages_of


class Shape(NamedTuple):
    heads: int
    width: int
    top_k: int
    top_blocks: int
    block_size: int


ODD = Shape(9, 96, 6, 3, 4)
NARROW = Shape(9, 32, 12, 2, 8)  # it may have fewer candidates than it would choose
FLASH = Shape(32, 128, 512, 2048, 8)
LONG = [(0, 1), (510, 514), (16_382, 16_388), (65_535, 65_538), (200_000, 200_002)]


def make_case(shape, runs, ratio, activations, dtype, longest=None):
    tokens = make_tokens(runs, longest)
    row = key_row(shape.width, dtype == PACKED)
    keys = pages_of(tokens, ratio, row, lambda rows: store_keys(normal(rows, shape.width), dtype, with_hadamard=False))
    queries = normal(len(tokens), shape.heads, shape.width, dtype=activations)
    return queries, normal(len(tokens), shape.heads), keys, frequencies_for(32), tokens, shape.top_k


def assert_same_choices(got, want):
    """Among hundreds, a sum's order or a query on the edge between two codes can swap a few of the last."""
    if want.shape[1] < 100:
        assert torch.equal(got, want)
    assert share_of_other_choices(got, want) <= 0.01


@pytest.mark.parametrize(
    ("shape", "runs", "ratio", "activations", "dtype"),
    [
        (ODD, [(0, 1), (11, 14), (200, 201)], 1, BF16, PACKED),
        (NARROW, [(0, 1), (33, 34), (131, 132)], 2, F32, F32),
        on_gpu(ODD, [(0, 300)], 1, F32, F32),
        on_gpu(ODD, [(32_750, 32_790)], 1, BF16, PACKED),
        on_gpu(FLASH, LONG, 1, F32, F32),
        *[on_gpu(FLASH, runs, 1, BF16, PACKED) for runs in (LONG, [(16_300, 16_500)], [(131_000, 131_101)])],
        on_gpu(FLASH, [(1_048_575, 1_048_576)], 1, BF16, PACKED),
    ],
)
def test_both_levels_match_their_twins(shape, runs, ratio, activations, dtype):
    case = make_case(shape, runs, ratio, activations, dtype)
    got, want = (select(*case, *shape[-2:]) for select in (select_candidates, select_candidates_twin))
    for ours, theirs in zip(got, want, strict=True):
        assert_same_choices(ours, theirs)
    later = -case[0], *case[1:], want[1], shape.block_size
    assert_same_choices(select_among_candidates(*later), select_among_candidates_twin(*later))


def test_one_level_without_the_hadamard_rotation():
    case = make_case(ODD, [(100, 101)], 2, BF16, PACKED)
    assert torch.equal(select_entries(*case, False), select_entries_twin(*case, False))


@pytest.mark.gpu
def test_one_graph_serves_every_position():
    case = make_case(FLASH, [(299_999, 300_000)], 1, BF16, PACKED, longest=2**20)

    def both_levels():
        selected, blocks = select_candidates(*case, *FLASH[-2:])
        return selected, blocks, select_among_candidates(*case, blocks, FLASH.block_size)

    both_levels()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both_levels()
    for position in 299_999, 0, 70_000, 16_383, 16_384, 512, 299_998:
        case[4].positions.fill_(position)
        graph.replay()
        assert all(map(torch.equal, results, both_levels()))
        assert torch.equal(results[0], results[2])  # the best entries of all lie in the best blocks
