import pytest
import torch

from gpu_attention.attention.paged_attention import paged_attention, paged_attention_twin
from tests.gpu_attention.batches import (
    BF16,
    F32,
    assert_near,
    assert_only_nan,
    frequencies_for,
    make_tokens,
    normal,
    on_gpu,
    pages_of,
)

ODD, GRANITE = (6, 2, 24), (16, 8, 64)
LONG = [(0, 1), (125, 131), (4000, 4008), (100_000, 100_001)]


def make_case(shape, runs, dtype):
    (heads, groups, width), tokens = shape, make_tokens(runs)
    row = 2 * groups * width
    pages = pages_of(tokens, 1, (dtype, row), lambda count: normal(count, row, dtype=dtype), until="start")
    return (
        normal(len(tokens), heads + 2 * groups, width, dtype=dtype),
        pages,
        width**-0.5,
        frequencies_for(width),
        tokens,
    )


@pytest.mark.parametrize(
    ("shape", "runs", "dtype"),
    [
        (ODD, [(0, 1), (15, 17)], F32),
        (ODD, [(120, 139)], F32),
        (ODD, [(200, 201)], BF16),
        (ODD, [(100, 141)], BF16),
        *[on_gpu(GRANITE, runs, dtype) for runs in (LONG, [(0, 17)], [(1001, 3048)]) for dtype in (F32, BF16)],
        on_gpu((8, 1, 128), [(300, 500)], BF16),
    ],
)
def test_matches_its_twin(shape, runs, dtype):
    heads, pages, *rest = make_case(shape, runs, dtype)
    want_pages = pages.clone()
    assert_near(
        paged_attention(heads, pages, *rest), paged_attention_twin(heads, want_pages, *rest), dtype == BF16 and 8e-3
    )
    torch.testing.assert_close(pages, want_pages, equal_nan=True)


def test_nan_stays_with_its_sequence():
    heads, *rest = make_case(ODD, [(3, 4), (20, 21)], F32)
    heads[0, :, 5] = torch.nan
    assert_only_nan(paged_attention(heads, *rest), 0)


def test_heads_that_are_too_wide_are_refused():
    with pytest.raises(ValueError, match="up to 128 channels"):
        paged_attention(*make_case((2, 1, 256), [(0, 1)], F32))
