from unittest import mock

import numpy as np
import pytest
import torch

from cpu_experts.activation import Activation
from cpu_experts.formats import FORMATS
from cpu_experts.layout import ExpertFormats
from gpu_attention.dense.activation import swiglu
from gpu_attention.experts import tiles
from gpu_attention.experts.products import ExpertSlots, grouped_experts, grouped_experts_twin, pair_blocks
from tests.gpu_attention.compilation import assert_fits_blackwell
from tests.gpu_attention.experts.test_products import (
    ALL_MXFP4,
    BF16,
    FP8_TOLERANCE,
    launch_grouped,
    meta_slots,
    random_expert,
    random_tokens,
    slot_bytes,
)
from tests.gpu_attention.formats.matrices import dequantized
from tests.gpu_attention.products import (
    DEVICE,
    assert_rows_close,
    fp8_cores,  # noqa: F401
    in_e4m3,
    seeded_and_poisoned,  # noqa: F401
)

pytestmark = pytest.mark.usefixtures("fp8_cores")
CLAMPED = Activation(4.0, 1.702, 1.0)


def all_in(name):
    return ExpertFormats(*[FORMATS[name]] * 3)


def as_slots(experts):
    hidden = experts[0][0].shape[1]
    widths = tuple(gate.shape[0] for gate in experts[0][::3])
    formats = ExpertFormats(*(matrix.format for matrix in experts[0][:3]))
    return ExpertSlots(torch.stack([slot_bytes(each) for each in experts]), hidden, widths, CLAMPED, formats)


def plain_expert(x, weights, expert):
    matrices = [dequantized(matrix) for matrix in expert]
    gate, up, down = torch.cat(matrices[0::3]), torch.cat(matrices[1::3]), torch.cat(matrices[2::3], 1)
    activations = weights[:, None] * swiglu(in_e4m3(x) @ gate.T, in_e4m3(x) @ up.T, CLAMPED)
    return (in_e4m3(activations.to(BF16)) @ down.T).to(BF16)


def check(experts, counts, products=(grouped_experts,)):
    """Some pairs belong to no expert."""
    slots = as_slots(experts)
    x, weights = random_tokens(sum(counts) // 2 + 2, 2, slots.hidden, BF16)
    pairs = torch.randperm(weights.numel(), device=DEVICE)[: sum(counts)]
    blocks = torch.tensor(pair_blocks(np.arange(len(counts)), np.array(counts)), device=DEVICE)
    want = torch.ones(weights.numel(), slots.hidden, dtype=BF16, device=DEVICE)
    for expert, own in zip(experts, pairs.split(counts), strict=True):
        want[own] = plain_expert(x[own // 2], weights.flatten()[own], expert)
    for product in products:
        got = torch.ones_like(want)
        product(x, pairs.int(), blocks, weights, slots, got)
        assert_rows_close(got, want, FP8_TOLERANCE)


def planes_of(matrix):
    """Of MXFP4: views of its codes [rows, blocks, 16] and its exponents [rows, blocks]."""
    rows, width = matrix.shape
    codes, exponents = matrix.memory.tensor_split([rows * width // 2])
    return codes.view(rows, -1, 16), exponents.view(rows, -1)


@pytest.mark.parametrize("name", ["MXFP4", "FP8_BLOCK", "FP8_ROW"])
def test_each_tile_and_slice_meets_the_weights_that_gguf_reads(name):
    experts = [random_expert(256, (128, 256), all_in(name)) for _ in range(2)]
    check(experts, [33, 5], (grouped_experts, grouped_experts_twin))


def test_a_block_of_zeros_may_have_any_scale():
    expert = random_expert(128, (128, 128), ALL_MXFP4)
    for matrix in expert:
        codes, exponents = planes_of(matrix)
        codes[::3, 1:3] &= 0x88
        exponents[::3, 1] = 200
        exponents[::3, 2] = 0
    codes, exponents = planes_of(expert[5])  # and so may a whole slice of them
    codes[:] = 0
    exponents[:] = 150
    check([expert], [4])


def with_small_blocks(span):
    """Down's largest block meets zeros, so those 2^span times smaller make the whole result."""
    expert = random_expert(128, (128,), ALL_MXFP4)
    planes_of(expert[0])[0][:32] = 0
    exponents = planes_of(expert[2])[1]
    exponents[:, 0] = 130
    exponents[:, 1:] = 130 - span
    return expert


def test_small_blocks_are_exact():
    check([with_small_blocks(14)], [4])


@pytest.mark.parametrize("span", [15, 40])
def test_the_error_of_tiny_blocks_is_negligible(span):
    expert = with_small_blocks(span)
    x = torch.randn(1, 128, device=DEVICE).to(BF16)
    zero = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    got = torch.ones_like(x)
    weights = torch.ones(1, 1, device=DEVICE)
    grouped_experts(x, zero, zero.new_tensor([[0, 0, 1]]), weights, as_slots([expert]), got)
    errors = got.double() - plain_expert(x, weights[0], expert).double()
    largest_terms = CLAMPED.limit * (CLAMPED.limit + 1) * dequantized(expert[2]).abs().amax(1)
    assert (errors.abs() < 2**-12 * largest_terms).all()


def launch_largest_tile():
    """In the format that needs the most memory."""
    with mock.patch.object(tiles, "fp8_tiles", return_value=tiles.fp8_tiles()[-1:]):
        launch_grouped(meta_slots(all_in("FP8_BLOCK")))


def test_they_fit_blackwell():
    names = {variant.name for variant in assert_fits_blackwell(launch_largest_tile)}
    assert names == {"round_pairs", "fp8_gate_up", "fp8_down"}
