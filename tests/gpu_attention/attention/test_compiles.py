import torch

from ktlite.tools.bench.kernels.attention import Layer
from tests.gpu_attention.compilation import assert_fits_blackwell, compile_launches


def launch(cases):
    for count, context in cases:
        for operation in Layer(count, context, device="meta").operations().values():
            operation()


def launch_fast():
    launch([(count, count) for count in (1, 2, 4, 8, 16, 17)])


def launch_reference():
    """Only matrix products need much shared memory."""
    for count in 1, 17:
        operations = Layer(count, count, torch.float32, "meta").operations()
        for name in "hyper_connect", "select_entries", "sparse_attention 4", "paged_attention":
            operations[name]()


def launch_fast_at_other_lengths():
    launch([(1, 300), (3, 5000), (7, 129), (11, 2**20), (16, 2**15), (128, 128), (2047, 99_999), (2048, 2**20)])


def test_fast_kernels_fit_blackwell_and_a_short_warm_up_reaches_them_all():
    assert set(map(str, assert_fits_blackwell(launch_fast))) == set(
        map(str, compile_launches(launch_fast_at_other_lengths))
    )


def test_reference_kernels_fit_blackwell():
    assert_fits_blackwell(launch_reference)
