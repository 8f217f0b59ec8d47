import torch

from ktlite.tools.bench.kernels.attention_v41 import V41Layer
from tests.gpu_attention.compilation import assert_fits_blackwell


def launch_all():
    """`select_entries` has V4's kernels. Of the reference precision, only matrix products need much shared memory."""
    for count in 1, 17:
        for name, operation in V41Layer(count, 100_000, device="meta").operations().items():
            if not name.endswith(("select_entries", "selected_attention 0")):
                operation()
    operations = V41Layer(17, 17, torch.float32, "meta").operations()
    for name in "select_among_candidates", "selected_attention 1":
        operations[f"V4.1 {name}"]()


def test_they_fit_blackwell():
    assert_fits_blackwell(launch_all)
