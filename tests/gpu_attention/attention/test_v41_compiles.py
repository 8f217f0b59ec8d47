import torch

from ktlite.tools.bench.kernels.attention_v41 import V41Layer
from tests.gpu_attention.compilation import assert_fits_blackwell


def launch_fast():
    for count in 1, 17:
        for operation in V41Layer(count, 100_000, device="meta").operations().values():
            operation()


def launch_all():
    """Of the reference precision, only matrix products need much shared memory."""
    launch_fast()
    operations = V41Layer(17, 17, torch.float32, "meta").operations()
    for name in "select_among_candidates", "selected_attention 1":
        operations[f"V4.1 {name}"]()


def test_they_fit_blackwell():
    assert_fits_blackwell(launch_all)
