"""Weighing each token's row by a gate of one output, as Qwen's shared expert has. Torch would take three launches."""

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from gpu_attention.card import await_inputs, starts_early
from gpu_attention.checks.inputs import RandomInputs
from gpu_attention.kernels import ROUNDING, Arguments, Check, kernel
from gpu_attention.sizes import next_power_of_2


def apply_gate_twin(out: Tensor, x: Tensor, weights: Tensor) -> None:
    """Multiply `out` [T, D] by the sigmoid of x [T, D] times `weights` [D]. Only x need not be float32."""
    out *= (x.float() @ weights).sigmoid()[:, None]


def _examples(random: RandomInputs, out: Tensor, x: Tensor, weights: Tensor) -> Iterator[Arguments]:
    """Gates that are neither shut nor open, whatever the model's are."""
    yield random.like(out), random.like(x), random.like(weights) / len(weights) ** 0.5


@kernel(apply_gate_twin, Check(writes="out", examples=_examples, tolerance=ROUNDING), adds_to="out")
def apply_gate(out: Tensor, x: Tensor, weights: Tensor) -> None:
    block = next_power_of_2(len(weights))
    _gate_kernel[(len(x),)](
        out, out.stride(0), x, x.stride(0), weights, len(weights), block, num_warps=min(max(block // 256, 1), 8),
        launch_pdl=starts_early(),
    )  # fmt: skip


@triton.jit
def _gate_kernel(
    out: tl.tensor, out_stride: int, x: tl.tensor, x_stride: int, weights: tl.tensor, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row = tl.load(out + token * out_stride + columns, inside)
    inputs = tl.load(x + token * x_stride + columns, inside, 0.0).to(tl.float32)
    gate = tl.sigmoid(tl.sum(inputs * tl.load(weights + columns, inside, 0.0)))
    tl.store(out + token * out_stride + columns, row * gate, inside)
