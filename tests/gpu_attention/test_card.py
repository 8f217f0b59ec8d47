"""On Hopper a product runs on after its instruction, so these tests read the machine code."""

from unittest import mock

import torch
import triton

from gpu_attention.dense import linear_kernels
from gpu_attention.dense.linear import Matrix, linear
from gpu_attention.experts import tiles
from tests.gpu_attention.compilation import HOPPER, OVERWRITES, compile_launches
from tests.gpu_attention.dense.test_quantized import meta, meta_matrix
from tests.gpu_attention.experts.test_products import ALL_MXFP4, launch_grouped, meta_slots


def launch_fp8():
    matrix = Matrix(meta(4096, 2048, dtype=torch.float8_e4m3fn), meta(32, 16, dtype=torch.uint8))
    linear(meta(2048, 4096), matrix, torch.float32, groups=2)  # in groups, its weights are unpacked


def launch_unpacking_products():
    launch_fp8()
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        linear(meta(128, 4096), Matrix(meta(2624, 4096, dtype=dtype)))
    linear(meta(128, 2048), meta_matrix("NVFP4", 4096, 2048))
    with mock.patch.object(tiles, "GROUPED_TILES", tiles.GROUPED_TILES[-1:]):
        launch_grouped(meta_slots(ALL_MXFP4))


def test_no_product_loses_its_operands_on_hopper():
    variants = compile_launches(launch_unpacking_products, HOPPER)
    assert {"matrix_product", "quantized_matrix_product", "pairs_gate_up", "pairs_down"} <= {v.name for v in variants}
    assert not [str(variant) for variant in variants if OVERWRITES in variant.risky_features]


@triton.jit
def _not_waiting(sums):
    return sums


def launch_without_waiting():
    with mock.patch.object(linear_kernels, "await_product", _not_waiting):
        launch_fp8()


def test_it_would_without_waiting():
    """This variant gave wrong sums in 10 of 400 runs. If Triton no longer does this, `await_product` can go."""
    (variant,) = compile_launches(launch_without_waiting, HOPPER)
    assert OVERWRITES in variant.risky_features
