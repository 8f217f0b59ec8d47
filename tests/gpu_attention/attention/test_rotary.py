import torch
import triton
import triton.language as tl

from gpu_attention.attention.rotary import rotate_tail, rotated_pairs
from tests.gpu_attention.batches import DEVICE, assert_near, frequencies_for, normal


@triton.jit
def rotate_unit_vectors(angles, cosines, sines):
    places = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    cos, sin = rotated_pairs(1.0, 0.0, tl.load(angles + places))
    tl.store(cosines + places, cos)
    tl.store(sines + places, sin)


def test_sines_are_accurate_for_millions_of_positions():
    angles = torch.logspace(-4, 6.45, 8192, device=DEVICE)
    angles = torch.cat([angles, -angles])
    cosines, sines = torch.empty_like(angles), torch.empty_like(angles)
    rotate_unit_vectors[(16,)](angles, cosines, sines)
    assert (cosines - angles.double().cos()).abs().max() < 1e-6
    assert (sines - angles.double().sin()).abs().max() < 1e-6


def test_the_tail_rotates_as_complex_numbers_do():
    torch.manual_seed(0)
    x, positions, frequencies = normal(3, 24), torch.tensor([0, 5, 99], device=DEVICE), frequencies_for(8)
    tail = torch.view_as_complex(x[:, 16:].reshape(3, 4, 2)) * torch.exp(1j * positions[:, None] * frequencies)
    assert_near(rotate_tail(x, positions, frequencies), torch.cat([x[:, :16], torch.view_as_real(tail).flatten(1)], 1))
