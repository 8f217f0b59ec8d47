"""Grouped-query and block-sparse attention, at the true shapes."""

import torch

from gpu_attention.attention.kv_cache import RopeLags
from ktlite.tools.bench.kernels.grouped_attention import grouped_attention_cases
from tests.gpu_attention.compilation import assert_fits_blackwell


def launch(counts, is_wanted):
    with torch.device("meta"):
        for name, case in grouped_attention_cases(counts, [32768]).items():
            if is_wanted(name):
                case().calls[0]()


def launch_the_largest_tiles():
    """One token's tile is part of the kernel for several. FP8 takes less shared memory, so it has fewer cases."""
    launch([6], lambda name: "paged_attention: M2, FP8" not in name)
    launch([2048], lambda name: "FP8" not in name)
    with torch.device("meta"):
        lags = RopeLags(torch.empty(5, 32, dtype=torch.int32), torch.empty(6, dtype=torch.int32))
        grouped_attention_cases([6], [32768])["store_heads: M2, BF16, 6 tokens at 32768"]().calls[0](lags)


def test_they_fit_blackwell():
    assert_fits_blackwell(launch_the_largest_tiles)
