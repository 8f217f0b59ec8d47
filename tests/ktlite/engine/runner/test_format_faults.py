"""The start-up check, with a fault in a format's own device code, which all of its kernels then share."""

from dataclasses import replace

import pytest
import torch

from cpu_experts.activation import Activation
from cpu_experts.formats import FORMATS
from gpu_attention.experts.products import ExpertSlots
from gpu_attention.formats import GPU_FORMATS
from gpu_attention.kernels import Kernels
from ktlite.engine.runner.kernel_checker import KernelChecker
from ktlite.errors import KtliteError
from tests.gpu_attention.formats.matrices import random_matrix
from tests.gpu_attention.products import DEVICE, seeded_and_poisoned  # noqa: F401

CLAMPED = Activation(limit=10)
ON_GPU = pytest.mark.gpu


def call(kernels, name, weight_format, count):
    x = torch.randn(count, 256, dtype=torch.bfloat16, device=DEVICE)
    indexes = torch.arange(count, dtype=torch.int32, device=DEVICE)
    if name == "look_up":
        kernels.look_up(indexes, random_matrix(weight_format, 16, 256))
    elif name == "linear":
        kernels.linear(x, random_matrix(weight_format, 64, 256))
    elif name == "gated_linear":
        kernels.gated_linear(x, random_matrix(weight_format, 512, 256), CLAMPED)
    else:
        memory = torch.cat([random_matrix(weight_format, 256, 256).memory for _ in range(3)])
        slots = ExpertSlots(memory[None], 256, (256,), CLAMPED, (weight_format,) * 3)
        weights = torch.ones(count, 1, device=DEVICE)
        if name == "mix_experts":
            kernels.mix_experts(x, 0 * indexes[:, None], weights, slots, torch.zeros_like(x, dtype=torch.float32))
        else:
            kernels.grouped_experts(x, indexes, indexes.new_tensor([[0, 0, count]]), weights, slots, 0 * x)


@pytest.mark.parametrize(
    ("name", "count", "long"),
    [
        ("look_up", 3, False),
        ("linear", 4, False),
        pytest.param("linear", 1, False, marks=ON_GPU),
        pytest.param("linear", 128, True, marks=ON_GPU),
        pytest.param("gated_linear", 1, False, marks=ON_GPU),
        pytest.param("gated_linear", 24, False, marks=ON_GPU),
        pytest.param("gated_linear", 128, True, marks=ON_GPU),
        pytest.param("mix_experts", 1, False, marks=ON_GPU),
        pytest.param("mix_experts", 4, False, marks=ON_GPU),
        pytest.param("grouped_experts", 4, False, marks=ON_GPU),
    ],
)
def test_codes_that_are_off_by_one_are_caught(monkeypatch, name, count, long):
    def check():
        checker = KernelChecker(Kernels.triton(), debug_numerics=False)
        with checker.comparing(long):
            call(checker.kernels, name, FORMATS["Q4_K"], count)

    check()
    # Within a process, Triton knows a compiled kernel by the format's name.
    monkeypatch.setitem(GPU_FORMATS, "Q4_K", replace(GPU_FORMATS["Q4_K"], name="faulty Q4_K", offset=1))
    with pytest.raises(KtliteError, match=f"kernel {name} fails"):
        check()
