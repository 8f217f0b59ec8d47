"""V4.1's three roundings, in torch and in the kernels, against the golden data."""

import pytest
import torch
from safetensors.torch import load_file

from gpu_attention.attention.cache_rows import key_row, load_keys, store_keys
from gpu_attention.attention.compressor import window_rows, window_rows_twin
from gpu_attention.attention.scaled_rows import fp4_row, fp8_row, load_fp4_rows, load_fp8_rows, store_fp8_rows
from gpu_attention.attention.shared_entries import Norm, store_entries, store_entries_twin
from tests.gpu_attention.attention.test_compressor import assert_same_rows
from tests.gpu_attention.batches import BF16, DEVICE, F32, PACKED, frequencies_for, gains, make_tokens, normal, pages_of


@pytest.fixture(scope="module")
def golden(shared_data):
    return load_file(shared_data / "deepseek-v4.1/ops.safetensors")


def test_a_token_of_the_real_model_takes_890_bytes():
    assert fp8_row(512, packed=True) == (PACKED, 528)
    assert 2.5 * (fp4_row(512, packed=True)[1] + key_row(128, packed=True)[1]) == 890


def test_window_rows_and_keys_are_rounded_as_in_training(golden):
    x = golden["round.x"].float().reshape(-1, 128)
    assert torch.equal(load_fp8_rows(store_fp8_rows(x, PACKED), 128), golden["round.q8_32"].float().view_as(x))
    assert torch.equal(
        load_keys(store_keys(x, PACKED, with_hadamard=False), 128), golden["round.q4"].float().view_as(x)
    )


@pytest.mark.parametrize("operation", [store_entries_twin, store_entries])
def test_entries_are_rounded_as_in_training(golden, operation):
    x = golden["round.x"].float().reshape(-1, 128).to(DEVICE)
    tokens = make_tokens([(0, len(x))])
    entries, keys = pages_of(tokens, 1, fp4_row(128, True)), pages_of(tokens, 1, key_row(32, True))
    operation(x, normal(len(x), 32), Norm(gains(32), 1e-6), torch.zeros(1, device=DEVICE), tokens, entries, keys)
    got = load_fp4_rows(entries[1, : len(x)], 128).cpu()
    assert torch.equal(got, golden["round.q4e"].float().view_as(got))


@pytest.mark.parametrize(("width", "activations", "dtype"), [(96, F32, F32), (512, BF16, PACKED), (160, F32, PACKED)])
def test_window_rows_match_their_twin(width, activations, dtype):
    tokens = make_tokens([(0, 2), (1_000_000, 1_000_002)])
    arguments = normal(4, width, dtype=activations), gains(width), 1e-20, frequencies_for(48), tokens, dtype, True
    got, want = (load_fp8_rows(operation(*arguments), width) for operation in (window_rows, window_rows_twin))
    assert_same_rows(got, want, dtype)
