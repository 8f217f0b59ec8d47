import pytest
import torch

from gpu_attention.attention.cache_rows import key_row, load_keys
from gpu_attention.attention.scaled_rows import fp4_row, load_fp4_rows
from gpu_attention.attention.shared_entries import Norm, pool_pairs, pool_pairs_twin, store_entries, store_entries_twin
from tests.gpu_attention.attention.test_compressor import assert_same_rows
from tests.gpu_attention.batches import (
    BF16,
    F32,
    PACKED,
    assert_near,
    frequencies_for,
    gains,
    make_tokens,
    normal,
    on_gpu,
    pages_of,
    ring_of,
)

MIXED = [(0, 1), (1, 4), (127, 130), (99_967, 99_969)]


@pytest.mark.parametrize(("runs", "width", "dtype"), [(MIXED, 96, F32), on_gpu([(30_001, 32_049)], 512, BF16)])
def test_pool_pairs(runs, width, dtype):
    tokens = make_tokens(runs)
    ring = ring_of(tokens, 14, (F32, 2 * width), 1, lambda count: normal(count, 2 * width))
    arguments = normal(len(tokens), 2 * width).mul_(4), ring, Norm(gains(width), 1e-20), tokens, dtype
    assert_near(pool_pairs(*arguments), pool_pairs_twin(*arguments))


@pytest.mark.parametrize(
    ("runs", "ratio", "width", "key_width", "dtype"),
    [
        (MIXED, 1, 160, 64, F32),
        (MIXED, 2, 160, 96, PACKED),
        on_gpu(MIXED, 1, 512, 128, PACKED),
        on_gpu([(30_001, 32_049)], 2, 512, 128, PACKED),
    ],
)
def test_store_entries(runs, ratio, width, key_width, dtype):
    tokens = make_tokens(runs)
    rows = fp4_row(width, dtype == PACKED), key_row(key_width, dtype == PACKED)
    inputs = normal(len(tokens), width), normal(len(tokens), key_width), Norm(gains(key_width), 1e-20)
    ours, theirs = ([pages_of(tokens, ratio, row) for row in rows] for _ in range(2))
    store_entries(*inputs, frequencies_for(64), tokens, *ours)
    store_entries_twin(*inputs, frequencies_for(64), tokens, *theirs)
    for got, want, load, size in zip(ours, theirs, (load_fp4_rows, load_keys), (width, key_width), strict=True):
        written, expected = (~((pages == 255) | pages.isnan()).all(2) for pages in (got, want))
        assert torch.equal(written, expected)
        assert written.sum() == sum(end // ratio - start // ratio for start, end in runs)
        assert_same_rows(load(got[written], size), load(want[written], size), dtype)
