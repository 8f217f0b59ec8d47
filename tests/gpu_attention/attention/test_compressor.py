import pytest
import torch

from gpu_attention.attention.cache_rows import key_row, load_keys, load_vectors, vector_row
from gpu_attention.attention.compressor import Compressor, compress, compress_twin, window_rows, window_rows_twin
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

MIXED = [(0, 1), (1, 5), (125, 131), (255, 256), (99_967, 99_969)]


def assert_same_rows(got, want, dtype):
    """A value that lies on the edge between two codes may go either way."""
    if dtype == F32:
        assert_near(got, want)
    else:
        assert_near(got, want, 0.08)
        assert ((got - want).abs() > 1e-5).float().mean() < 2e-3


@pytest.mark.parametrize(
    ("width", "rotary", "activations", "dtype"), [(40, 8, F32, F32), (512, 64, BF16, PACKED), (192, 64, F32, PACKED)]
)
def test_window_rows(width, rotary, activations, dtype):
    tokens = make_tokens([(0, 2), (1_000_000, 1_000_002)])
    arguments = normal(4, width, dtype=activations), gains(width), 1e-6, frequencies_for(rotary), tokens, dtype
    got, want = (load_vectors(operation(*arguments), width, rotary) for operation in (window_rows, window_rows_twin))
    assert_same_rows(got, want, dtype)


@pytest.mark.parametrize("runs", [MIXED, [(0, 19)], [(126, 158)], on_gpu([(30_001, 32_049)])])
@pytest.mark.parametrize(
    ("ratio", "width", "makes_keys", "dtype"),
    [
        (4, 96, False, F32),
        (4, 512, False, PACKED),
        (4, 128, True, PACKED),
        (4, 80, True, F32),
        (128, 512, False, PACKED),
    ],
)
def test_compress(runs, ratio, width, makes_keys, dtype):
    tokens, channels = make_tokens(runs), 2 * width if ratio == 4 else width
    weights = Compressor(normal(ratio, channels).contiguous(), gains(width), 1e-6, makes_keys)
    fresh, length = normal(len(tokens), 2 * channels), 20 if ratio == 4 else 140
    ring = ring_of(tokens, length, (F32, 2 * channels), length - 13, lambda count: normal(count, 2 * channels))
    row = key_row(width, dtype == PACKED) if makes_keys else vector_row(width, 64, dtype == PACKED)
    got, want = pages_of(tokens, ratio, row), pages_of(tokens, ratio, row)
    compress(fresh, ring, weights, frequencies_for(64), tokens, got)
    compress_twin(fresh, ring, weights, frequencies_for(64), tokens, want)

    written, expected = (~((pages == 255) | pages.isnan()).all(2) for pages in (got, want))
    assert torch.equal(written, expected)
    assert written.sum() == sum(end // ratio - start // ratio for start, end in runs)
    if written.any():
        got, want = (
            load_keys(x[written], width) if makes_keys else load_vectors(x[written], width, 64) for x in (got, want)
        )
        assert_same_rows(got, want, dtype)
