import pytest
import torch
import triton
import triton.language as tl
from safetensors.torch import load_file

from gpu_attention.attention import cache_rows, row_codec
from gpu_attention.formats.numbers import pack_fp4, unpack_fp4
from tests.gpu_attention.batches import DEVICE, PACKED, normal


@pytest.fixture
def golden(shared_data):
    return load_file(shared_data / "deepseek-v4" / "ops.safetensors", device=DEVICE)


@triton.jit
def write_vectors(x, rows, stride):
    vector = tl.load(x + tl.program_id(0) * 256 + tl.arange(0, 256)[None, :])
    row_codec.write_vector(rows + tl.program_id(0) * stride, vector, 256, 64, 2)


@triton.jit
def write_and_read_keys(x, rows, stride, read, rounded):
    places, row = tl.program_id(0) * 128 + tl.arange(0, 128)[None, :], tl.program_id(0) * stride
    row_codec.write_key(rows + row, tl.load(x + places), 128)
    tl.debug_barrier()
    one = tl.arange(0, 1)
    tl.store(read + places, row_codec.read_keys(rows + row + one, one == 0, 128, 128).to(tl.float32))
    tl.store(rounded + places, row_codec.rounded_like_keys(tl.load(x + places), True))


def packed_by_kernel(x):
    rows = torch.zeros(len(x), cache_rows.vector_row(256, 64, True)[1], dtype=PACKED, device=DEVICE)
    write_vectors[(len(x),)](x.contiguous(), rows, rows.stride(0))
    return rows


def test_flash_takes_about_three_and_a_half_kilobytes_a_token():
    vector, key = cache_rows.vector_row(512, 64, True)[1], cache_rows.key_row(128, True)[1]
    assert 3500 < 21 * (vector + key) / 4 + 20 * vector / 128 < 3600


def test_widths_that_cannot_be_packed_are_refused():
    with pytest.raises(ValueError, match="multiple of 64"):
        cache_rows.vector_row(96, 16, True)
    with pytest.raises(ValueError, match="32, 64, 96 or 128"):
        cache_rows.key_row(80, True)


def test_vectors_are_packed_to_the_same_bytes():
    torch.manual_seed(0)
    x = normal(8, 256) * torch.logspace(-7, 3, 8, device=DEVICE)[:, None]
    assert torch.equal(packed_by_kernel(x), cache_rows.store_vectors(x, 64, PACKED))


def test_keys_are_packed_to_the_same_bytes():
    torch.manual_seed(0)
    # Whole numbers, so that the rotation is exact in any order.
    x = (normal(8, 128) * 9).round() * 2.0 ** torch.arange(-24, 24, 6, device=DEVICE)[:, None]
    x[0] = 0
    want = cache_rows.store_keys(x, PACKED)
    rows, read, rounded = torch.zeros_like(want), torch.empty_like(x), torch.empty_like(x)
    write_and_read_keys[(len(x),)](x, rows, rows.stride(0), read, rounded)
    assert torch.equal(rows, want)
    assert torch.equal(read, cache_rows.load_keys(want, 128))
    assert torch.equal(rounded, read)


def test_vectors_round_as_the_official_code_does(golden):
    for x, want in [(golden["fp8.x"].roll(by, 1), golden["fp8.block64"].roll(by, 1)) for by in (0, 64)]:
        for rows in cache_rows.store_vectors(x, 64, PACKED), packed_by_kernel(x):
            assert torch.equal(cache_rows.load_vectors(rows, 256, 64)[:, :192], want[:, :192])


def test_keys_round_as_the_official_code_does(golden):
    assert torch.equal(unpack_fp4(*pack_fp4(golden["fp4.x"])), golden["fp4.block32"])
    torch.testing.assert_close(cache_rows.hadamard(golden["hadamard.x"]), golden["hadamard.y"], atol=1e-5, rtol=0)
