"""The twin against the recurrence as the paper has it, and the kernels against the twin."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import conv1d, normalize, silu, softplus

from gpu_attention.checks.comparison import compare_examples
from gpu_attention.kernels import declared_kernels
from gpu_attention.linear_attention.delta_net import gated_delta_net
from gpu_attention.linear_attention.memory import DeltaMemory, DeltaWeights
from gpu_attention.linear_attention.twin import gated_delta_net_twin
from tests.gpu_attention.batches import BF16, DEVICE, F32, assert_near, make_tokens, normal, on_gpu
from tests.gpu_attention.compilation import assert_fits_blackwell

# Key heads and their channels, and the same for values.
SMALL, ODD, TRUE = (1, 32, 2, 16), (2, 48, 4, 96), (16, 128, 64, 128)


def layer(sizes, dtype, lanes=2, device=DEVICE):
    """Whatever has not been written is NaN, and the lanes seem to be far into other sequences."""
    key_heads, key_dim, heads, value_dim = sizes
    keys, values = key_heads * key_dim, heads * value_dim
    torch.manual_seed(1)
    with torch.device(device):
        vectors = torch.logspace(-2, 1, heads), torch.randn(heads), 0.5 + torch.rand(value_dim)
        weights = DeltaWeights(torch.randn(4, 2 * keys + values) / 2, *vectors, 1e-6, *sizes[:2], heads // key_heads)
        memory = DeltaMemory(
            torch.full((lanes, values, key_dim), torch.nan),
            torch.full((lanes, 1, heads), 77, dtype=torch.int32),
            torch.full((lanes, 19, 2 * keys + values), torch.nan, dtype=dtype),
            torch.full((lanes, 32, keys + values), torch.nan, dtype=dtype),
            torch.full((lanes, 32, heads), torch.nan),
        )
    return weights, memory, 2 * (keys + values + heads)


def recurrence(projected, weights):
    heads, keys = weights.heads, weights.key_heads * weights.key_dim
    inputs, gates, b, a = projected.double().split([weights.channels, heads * weights.value_dim, heads, heads], 1)
    mixed = conv1d(inputs.T, weights.convolution.double().T[:, None], padding=3, groups=weights.channels)
    mixed = silu(mixed.T[: len(inputs)])
    own = [head // weights.group % weights.key_heads for head in range(heads)]
    q, k = normalize(mixed[:, : 2 * keys].unflatten(1, (2, weights.key_heads, -1)), dim=-1)[:, :, own].unbind(1)
    v = mixed[:, 2 * keys :].unflatten(1, (heads, -1))
    alpha = torch.exp(-weights.decay_rates * softplus(a + weights.decay_bias))
    state, outputs = v.new_zeros(heads, weights.value_dim, weights.key_dim), []
    for t in range(len(inputs)):
        state = state * alpha[t, :, None, None]
        update = b[t].sigmoid()[:, None] * (v[t] - (state * k[t, :, None]).sum(2))
        state = state + update[:, :, None] * k[t, :, None]
        outputs.append((state * q[t, :, None]).sum(2) / weights.key_dim**0.5)
    o = torch.stack(outputs)
    o = o * torch.rsqrt(o.square().mean(2, keepdim=True) + weights.eps) * weights.norm
    return (o.flatten(1) * silu(gates)).to(projected.dtype)


def follow(operation, projected, weights, memory, lengths):
    """Each length is a run. Before a negative one, two steps of nonsense are run and taken back."""
    outputs, start = [], 0
    for length in lengths:
        for first in (start, start + 6) if length < 0 else ():
            operation(3 * torch.randn_like(projected[:6]), weights, memory, make_tokens([(first, first + 6)]))
        end = start + abs(length)
        outputs.append(operation(projected[start:end], weights, memory, make_tokens([(start, end)])))
        start = end
    return torch.cat(outputs)


LONG = [1, -1, 2, *[1] * 20, -6, -1, 6, 6, 5, 150, -3, 4, 6, -2, 16, 7, -1, *[-1] * 12, 17, 64, 1]
SHORT = [1, 6, 6, -2, 70, 3, 14, 1]


@pytest.mark.parametrize("group", [1, 2])
def test_the_twin_is_the_recurrence_however_it_is_cut_and_whatever_is_taken_back(group):
    weights, memory, width = layer(ODD, F32)
    weights, projected = replace(weights, group=group), normal(sum(map(abs, LONG)), width)
    assert_near(follow(gated_delta_net_twin, projected, weights, memory, LONG), recurrence(projected, weights), 1e-4)


@pytest.mark.parametrize(
    ("sizes", "dtype", "lengths"),
    [
        (SMALL, F32, SHORT),
        (SMALL, BF16, SHORT),
        on_gpu(TRUE, BF16, [*LONG, 2048, 1]),
        on_gpu(TRUE, F32, LONG),
        on_gpu(ODD, BF16, LONG),
        on_gpu(ODD, F32, LONG),
    ],
)
def test_the_kernels_are_the_recurrence_too(sizes, dtype, lengths):
    weights, memory, width = layer(sizes, dtype)
    projected = normal(sum(map(abs, lengths)), width, dtype=dtype)
    got = follow(gated_delta_net, projected, weights, memory, lengths)
    assert_near(got, recurrence(projected, weights), 1e-4 if dtype == F32 else 0.04)


@pytest.mark.parametrize(("sizes", "dtype"), [(SMALL, F32), on_gpu(TRUE, BF16)])
def test_keys_that_are_all_alike(sizes, dtype):
    """At full strength and without decay the chunk's system is all ones, whose powers grow beyond any precision."""
    weights, memory, width = layer(sizes, dtype)
    projected = normal(64, width, dtype=dtype)
    projected[:, : 2 * sizes[0] * sizes[1]] = projected[0, : 2 * sizes[0] * sizes[1]].clone()
    projected[:, -2 * sizes[2] : -sizes[2]], projected[:, -sizes[2] :] = 9, -20
    got = follow(gated_delta_net, projected, weights, memory, [64])
    assert_near(got, recurrence(projected, weights), 1e-4 if dtype == F32 else 0.04)


@pytest.mark.parametrize(
    ("sizes", "dtype", "count"),
    [((2, 24, 4, 8), F32, 4), *(on_gpu(TRUE, BF16, count) for count in (1, 8, 16, 17)), on_gpu(ODD, F32, 16)],
)
def test_several_sequences_leave_the_state_that_the_twin_does(sizes, dtype, count):
    weights, memory, width = layer(sizes, dtype)
    call = normal(count, width, dtype=dtype), replace(weights, group=1), memory, make_tokens([(0, count)])
    declared = declared_kernels()["gated_delta_net"]
    pairs = list(compare_examples(declared, gated_delta_net, call))
    assert len(pairs) >= 8
    assert max(declared.check.difference(*pair) for pair in pairs) < (1e-4 if dtype == F32 else 0.02)


def test_the_matrices_are_written_once_in_ten_tokens():
    weights, memory, width = layer(SMALL, F32)
    folded = set()
    for position in range(100):
        gated_delta_net_twin(normal(1, width), weights, memory, make_tokens([(position, position + 1)]))
        folded.add(int(memory.folded[1, 0, 0]))
    assert sorted(folded) == list(range(0, 100, 10))


def launch(dtype):
    weights, memory, width = layer(TRUE, dtype, device="meta")
    for count in 1, 17:
        tokens = replace(make_tokens([(0, count)]), page_table=None)
        gated_delta_net(torch.empty(count, width, dtype=dtype, device="meta"), weights, memory, tokens)


def launch_both_precisions():
    launch(BF16)
    launch(F32)


def test_the_kernels_fit_blackwell():
    assert_fits_blackwell(launch_both_precisions)
