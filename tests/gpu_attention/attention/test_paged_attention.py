import pytest
import torch

from gpu_attention.attention.kv_cache import FP8_PAGES
from gpu_attention.attention.paged_attention import paged_attention, paged_attention_twin
from tests.gpu_attention.batches import (
    BF16,
    DEVICE,
    F32,
    assert_near,
    assert_only_nan,
    make_tokens,
    normal,
    on_gpu,
    pages_of,
)

# Query heads, KV heads, and their width.
ODD, GRANITE, M2, M3, QWEN = (6, 2, 24), (16, 8, 64), (48, 8, 128), (64, 4, 128), (32, 2, 256)
LONG = [(0, 1), (125, 131), (4000, 4008), (100_000, 100_001)]
FP8 = FP8_PAGES


def random_rows(count, row, dtype):
    if dtype == FP8:
        return normal(count, row).to(torch.float8_e4m3fn).view(FP8)
    return normal(count, row, dtype=dtype)


def make_case(shape, runs, dtype, stored=None, gated=False):
    heads, groups, width = shape
    stored = stored or dtype
    tokens = make_tokens(runs)
    row = 2 * groups * width
    pages = pages_of(tokens, 1, (stored, row), lambda count: random_rows(count, row, stored))
    scales = torch.tensor([0.8, 3.0], device=DEVICE) if stored == FP8 else None
    queries = normal(len(tokens), heads, width, dtype=dtype).contiguous()
    gates = normal(len(tokens), heads, 2, width, dtype=dtype)[:, :, 1] if gated else None
    return queries, pages, scales, width**-0.5, tokens, gates


@pytest.mark.parametrize(
    ("shape", "runs", "dtype", "stored", "gated"),
    [
        (ODD, [(0, 1), (15, 22), (130, 131)], F32, F32, False),
        (ODD, [(120, 139)], F32, FP8, True),
        (ODD, [(700, 701)], BF16, BF16, True),
        (ODD, [(3, 4), (250, 258), (126, 128)], BF16, FP8, False),
        (ODD, [(100, 141)], BF16, BF16, False),
        ((2, 1, 16), [(4100, 4120)], BF16, BF16, True),  # so short a tile that its keys are split
        *[on_gpu(GRANITE, runs, dtype, dtype, False) for runs in (LONG, [(1001, 3048)]) for dtype in (F32, BF16)],
        *[
            on_gpu(shape, runs, BF16, stored, shape == QWEN)
            for shape in (M2, QWEN)
            for runs in ([(40_000, 40_001)], LONG, [(0, 17)], [(1001, 3048)], [(20_000, 20_050)])
            for stored in (BF16, FP8)
        ],
        on_gpu(QWEN, [(300, 500)], F32, F32, True),
        on_gpu(QWEN, [(0, 1), (300, 306)], F32, F32, True),
    ],
)
def test_matches_its_twin(shape, runs, dtype, stored, gated):
    case = make_case(shape, runs, dtype, stored, gated)
    assert_near(paged_attention(*case), paged_attention_twin(*case), dtype == BF16 and 8e-3)


@pytest.mark.parametrize("runs", [[(0, 1), (1, 3), (130, 131)], [(0, 17)]])
def test_position_0_can_be_skipped(runs):
    case = make_case(ODD, runs, F32)
    _, pages, _, _, tokens, _ = case
    later = tokens.positions > 0
    before = paged_attention_twin(*case, skips_first=True)
    assert_near(paged_attention(*case, skips_first=True), before)
    pages[tokens.page_table[1:, 0], 0] += 5
    assert_near(paged_attention(*case, skips_first=True)[later], before[later])


def test_nan_stays_with_its_sequence():
    queries, *rest = make_case(ODD, [(3, 4), (20, 21)], F32)
    queries[0, :, 5] = torch.nan
    assert_only_nan(paged_attention(queries, *rest), 0)


def test_heads_that_are_too_wide_are_refused():
    with pytest.raises(ValueError, match="up to 256 channels"):
        paged_attention(*make_case((2, 1, 512), [(0, 1)], F32))
