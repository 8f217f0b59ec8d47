from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from gpu_attention.attention.cache_rows import store_vectors, vector_row
from gpu_attention.attention.sparse_attention import Memory, sparse_attention, sparse_attention_twin
from tests.gpu_attention.batches import (
    BF16,
    DEVICE,
    F32,
    PACKED,
    assert_near,
    assert_only_nan,
    frequencies_for,
    make_tokens,
    normal,
    on_gpu,
    pages_of,
    ring_of,
)


class Shape(NamedTuple):
    heads: int
    width: int
    rotary: int
    window: int
    selected: int


ODD, SMALL = Shape(3, 48, 8, 20, 6), Shape(4, 256, 64, 24, 16)
FLASH, PRO = Shape(64, 512, 64, 128, 512), Shape(128, 512, 64, 128, 1024)
SHORT, LONG = [(0, 1), (3, 4), (254, 256)], [(0, 1), (2, 8), (125, 129), (2049, 2053), (300_000, 300_001)]


def make_case(shape, runs, ratio, activations, dtype):
    tokens, row = make_tokens(runs), vector_row(shape.width, shape.rotary, dtype == PACKED, activations)

    def rows(count):
        return store_vectors(normal(count, shape.width), shape.rotary, dtype, activations)

    entries, selected = pages_of(tokens, ratio, row, rows) if ratio else None, None
    if ratio == 4:
        selected = torch.full((len(tokens), shape.selected), -1, dtype=torch.int32)
        for chosen, position in zip(selected, tokens.positions.tolist(), strict=True):
            numbers = torch.randperm((position + 1) // 4)[: shape.selected]
            chosen[: len(numbers)] = numbers.sort().values
        selected = selected.to(DEVICE)
    ring = ring_of(tokens, shape.window + 12, row, shape.window - 1, rows)
    memory = Memory(shape.window, rows(len(tokens)), ring, entries, selected)
    queries, sinks = normal(len(tokens), shape.heads, shape.width, dtype=activations).mul_(5), normal(1, shape.heads)[0]
    return queries, memory, 2 * sinks, 1e-6, frequencies_for(shape.rotary), tokens


@pytest.mark.parametrize(
    ("shape", "runs", "ratio", "activations", "dtype"),
    [
        *[(ODD, SHORT, ratio, F32, F32) for ratio in (0, 4, 128)],
        (ODD, [(14, 31)], 4, F32, F32),
        (SMALL, [(70, 71)], 4, F32, PACKED),
        (SMALL, [(3, 4), (5000, 5001)], 128, BF16, PACKED),
        on_gpu(ODD, SHORT, 4, BF16, F32),
        on_gpu(SMALL, [(0, 403)], 4, BF16, PACKED),
        on_gpu(FLASH, LONG, 4, F32, F32),
        *[
            on_gpu(FLASH, runs, ratio, BF16, PACKED)
            for runs in (LONG, [(0, 17)], [(2001, 2400)])
            for ratio in (0, 4, 128)
        ],
        on_gpu(FLASH, [(1_048_575, 1_048_576)], 128, BF16, PACKED),
        on_gpu(PRO, [(5000, 5100)], 4, BF16, PACKED),
    ],
)
def test_matches_its_twin(shape, runs, ratio, activations, dtype):
    case = make_case(shape, runs, ratio, activations, dtype)
    assert_near(sparse_attention(*case), sparse_attention_twin(*case))


@pytest.mark.parametrize(("shape", "activations", "dtype"), [(ODD, F32, F32), on_gpu(FLASH, BF16, PACKED)])
def test_drafts_see_their_whole_run(shape, activations, dtype):
    queries, memory, *rest = make_case(shape, [(1, 6), (300, 305)], 0, activations, dtype)
    ahead = replace(memory, sees_ahead=True)
    got, causal = sparse_attention(queries, ahead, *rest), sparse_attention_twin(queries, memory, *rest)
    assert_near(got, sparse_attention_twin(queries, ahead, *rest))
    assert_near(got[4::5], causal[4::5])
    assert not torch.allclose(got[0], causal[0], atol=0.1)


@pytest.mark.gpu
def test_the_prefill_tile_of_other_cards(monkeypatch):
    monkeypatch.setattr("gpu_attention.attention.sparse_attention.capability", lambda: 120)
    case = make_case(FLASH, [(2001, 2400)], 4, BF16, PACKED)
    assert_near(sparse_attention(*case), sparse_attention_twin(*case))


def test_nan_stays_with_its_token():
    queries, memory, *rest = make_case(ODD, [(7, 9)], 0, F32, F32)
    memory.fresh[1, 3] = torch.nan
    assert_only_nan(sparse_attention(queries, memory, *rest), 1)


def test_heads_that_are_too_wide_are_refused():
    with pytest.raises(ValueError, match="up to 512 channels"):
        sparse_attention(*make_case(ODD._replace(width=1024), [(0, 1)], 0, F32, F32))
