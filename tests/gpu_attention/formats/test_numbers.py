import pytest
import torch
from safetensors.torch import load_file

from gpu_attention.formats.numbers import FP4_VALUES, pack_fp4, pack_fp8, unpack_fp4, unpack_fp8


@pytest.fixture(scope="module")
def golden(shared_data):
    return load_file(shared_data / "deepseek-v4" / "ops.safetensors")


def test_the_low_nibble_is_the_even_channel():
    codes = torch.tensor([0x21, 0xF8, *[0] * 14], dtype=torch.uint8)
    assert unpack_fp4(codes, torch.tensor([0x80], dtype=torch.uint8))[:4].tolist() == [1, 2, 0, -12]


def test_fp4_rounds_to_the_nearest_value():
    x = torch.cat([torch.linspace(-5.99, 5.97, 31 * 40).view(40, 31), torch.full((40, 1), 6.0)], 1)
    grid = torch.tensor([*FP4_VALUES, *(-value for value in FP4_VALUES)])
    nearest = grid[(x[..., None] - grid).abs().argmin(-1)]
    assert torch.equal(unpack_fp4(*pack_fp4(x * 2.0**-9)), nearest * 2.0**-9)


def test_fp4_ties_go_to_even_codes():
    x = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6] * 4)
    assert unpack_fp4(*pack_fp4(x))[:8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


def test_a_scale_is_the_smallest_power_of_two_that_fits():
    x = torch.tensor([[448.0], [449.0], [224.0]]).expand(3, 64)
    assert pack_fp8(x, 64)[1].flatten().tolist() == [127, 128, 126]


@pytest.mark.parametrize("block", [64, 128])
def test_fp8_rounds_as_the_official_code(golden, block):
    assert torch.equal(unpack_fp8(*pack_fp8(golden["fp8.x"], block)), golden[f"fp8.block{block}"])


def test_fp4_rounds_as_the_official_code(golden):
    assert torch.equal(unpack_fp4(*pack_fp4(golden["fp4.x"])), golden["fp4.block32"])
