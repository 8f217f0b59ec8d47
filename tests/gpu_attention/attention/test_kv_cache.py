import pytest
import torch

from gpu_attention.attention.kv_cache import (
    FP8_PAGES,
    HeadTransform,
    RopeLags,
    as_floats,
    store_heads,
    store_heads_twin,
)
from tests.gpu_attention.batches import (
    BF16,
    DEVICE,
    F32,
    assert_near,
    frequencies_for,
    gains,
    make_tokens,
    normal,
    on_gpu,
    pages_of,
)

RUNS = [(0, 1), (126, 129), (3000, 3001)]


def make_case(shape, rotary, dtype, stored, norm=None, gated=False, has_values=True, runs=RUNS):
    queries, keys, width = shape
    tokens = make_tokens(runs)
    weights = gains((queries + keys) * width).view(-1, width) if norm else None
    transform = HeadTransform(queries, keys, frequencies_for(rotary), weights, 0.1, norm == "all_heads", gated)
    kept = 2 * keys if has_values else keys
    heads = normal(len(tokens), transform.first_key + kept, width, dtype=dtype)
    scales = torch.tensor([0.5, 4.0], device=DEVICE) if stored == FP8_PAGES else None
    return heads, transform, pages_of(tokens, 1, (stored, kept * width)), scales, tokens


def assert_like_the_twin(store, heads, transform, pages, *rest):
    wanted = pages.clone()
    assert_near(store(heads, transform, pages, *rest), store_heads_twin(heads, transform, wanted, *rest))
    is_written = ~as_floats(wanted).isnan()
    assert torch.equal(~as_floats(pages).isnan(), is_written)
    got, want = (as_floats(each)[is_written].view(len(heads), -1) for each in (pages, wanted))
    assert_near(got, want, 1e-5 if pages.dtype == F32 else 1e-2)


@pytest.mark.parametrize(
    "case",
    [
        ((6, 2, 24), 24, F32, F32),
        ((6, 2, 32), 8, F32, F32, "all_heads"),
        ((6, 3, 24), 12, BF16, FP8_PAGES, "head", True),
        ((4, 1, 32), 16, BF16, BF16, "head", False, False),
        *[on_gpu(((48, 8, 128), 64, BF16, stored, "all_heads")) for stored in (BF16, FP8_PAGES)],
        on_gpu(((32, 2, 256), 64, BF16, BF16, "head", True, True, [(100_000, 100_300)])),
    ],
)
def test_matches_its_twin(case):
    assert_like_the_twin(store_heads, *make_case(*case))


@pytest.mark.parametrize(
    "case", [((6, 3, 24), 12, F32, F32, "head", True), on_gpu(((32, 2, 256), 64, BF16, BF16, "head", True))]
)
def test_each_pair_may_lag_behind_its_token(case):
    arguments = make_case(*case)
    table = 7 * torch.arange(3 * case[1] // 2, dtype=torch.int32, device=DEVICE).view(3, -1)
    rows = torch.tensor([0, 2, 2, 1, 0], dtype=torch.int32, device=DEVICE)
    assert_like_the_twin(store_heads, *arguments, RopeLags(table, rows))


@pytest.mark.parametrize("store", [store_heads, store_heads_twin])
def test_fp8_saturates(store):
    heads, transform, pages, scales, tokens = make_case((2, 1, 16), 16, BF16, FP8_PAGES, runs=[(0, 1)])
    heads[0, 3, :3] = torch.tensor([1e6, -torch.inf, 6.0])
    store(heads, transform, pages, scales, tokens)
    assert as_floats(pages)[1, 0, 16:19].tolist() == [448, -448, 1.5]
