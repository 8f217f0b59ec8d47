"""No false alarm: Triton's kernels pass on their examples, with room to spare."""

from dataclasses import replace
from itertools import islice

import pytest
import torch

from gpu_attention.attention.compressor import Compressor
from gpu_attention.attention.kv_cache import RopeLags
from gpu_attention.attention.sparse_attention import Memory
from gpu_attention.checks.comparison import compare, compare_examples, variant_of
from gpu_attention.dense.hyper_connection import HyperConnection, Streams
from gpu_attention.experts.doorbell import Fetches
from gpu_attention.experts.router import Router, Routing
from gpu_attention.kernels import declared_kernels
from ktlite.tools.bench.kernels.attention import Layer
from tests.gpu_attention.attention import test_indexer, test_kv_cache, test_paged_attention, test_sparse_attention
from tests.gpu_attention.batches import BF16, DEVICE, F32, PACKED, frequencies_for, gains, make_tokens, normal
from tests.gpu_attention.experts.test_doorbell import HIDDEN, doorbell

KERNELS = declared_kernels()
RUN = [(7, 9)]


def assert_passes(name, *arguments, examples=None):
    declared = KERNELS[name]
    pairs = compare_examples(declared, declared.launcher, declared.positional(arguments, {}))
    differences = [declared.check.difference(*pair) for pair in islice(pairs, examples)]
    assert differences
    assert all(difference <= declared.check.tolerance / 2 for difference in differences), (name, differences)


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32, device=DEVICE)


def test_the_indexer_passes():
    """The long contexts would take the interpreter half a minute."""
    assert_passes("select_entries", *test_indexer.make_case((4, 64, 16, 16), RUN, BF16, PACKED), examples=1)


def test_lags_of_rope_are_checked_although_a_model_starts_with_none():
    declared = KERNELS["store_heads"]
    case = test_kv_cache.make_case((2, 1, 16), 8, BF16, BF16, "head", runs=[(7, 8)])
    arguments = *case, RopeLags(integers(3, 4), integers(1))
    assert_passes("store_heads", *arguments)
    ignoring_them = compare_examples(declared, lambda *example: declared.launcher(*example[:-1]), arguments)
    assert max(declared.check.difference(*pair) for pair in ignoring_them) > declared.check.tolerance


def test_attention_passes():
    assert_passes("store_heads", *test_kv_cache.make_case((2, 1, 16), 8, BF16, PACKED, "head", runs=[(7, 8)]))
    assert_passes("paged_attention", *test_paged_attention.make_case((2, 1, 16), [(7, 8)], BF16))
    shape = test_sparse_attention.Shape(heads=4, width=128, rotary=64, window=24, selected=16)
    assert_passes("sparse_attention", *test_sparse_attention.make_case(shape, RUN, 4, BF16, PACKED))


def test_stored_rows_pass():
    tokens = make_tokens(RUN)
    frequencies = frequencies_for(64)
    assert_passes("window_rows", normal(2, 128, dtype=BF16), gains(128), 1e-6, frequencies, tokens, PACKED)
    assert_passes("remember", normal(2, 20, 48), normal(2, 48), tokens)
    weights = Compressor(normal(4, 256).contiguous(), gains(128), 1e-6, makes_keys=True)
    keys = integers(1, 32, 17).view(PACKED)
    assert_passes("compress", normal(2, 512), normal(2, 20, 512), weights, frequencies, tokens, keys)


def test_the_hyper_connection_passes():
    weights = HyperConnection(
        *(normal(*shape).contiguous() for shape in ((24, 256), (1, 24))), gains(3), gains(64), 1e-6, 1e-6, 3
    )
    streams = Streams(normal(2, 4, 64, dtype=BF16), normal(2, 20).contiguous())
    assert_passes("hyper_connect", streams, normal(2, 64), replace(weights, base=weights.base[0]))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
def test_the_router_passes(scoring):
    out = Routing(integers(3, 6), integers(3, 6), integers(3, 6).float())
    assert_passes(
        "route", normal(3, 256), Router(scoring, bias=gains(256)), integers(3), integers(3), integers(256), out
    )


def test_the_hand_off_passes():
    bell = doorbell(DEVICE)
    if DEVICE == "cpu":  # the interpreter cannot ring
        bell = replace(bell, request=None, done=None)
    routing = Routing(integers(4, 3), integers(4, 3), integers(4, 3).float())
    x = normal(4, HIDDEN).contiguous()
    assert_passes("post_misses", x.bfloat16(), routing, integers(20), Fetches(integers(13), integers(5), 40), bell)
    assert_passes("collect_answers", bell, x)


def test_copies_and_drafts_pass():
    assert_passes("copy_words", integers(3), integers(3))
    assert_passes(
        "fetch_experts", integers(4).view(PACKED), integers(2, 2).long(), integers(3), integers(2, 4).view(PACKED)
    )
    assert_passes("follow_draws", integers(5, 16), integers(16, 2)[:, 0], integers(5, 16))
    table = normal(100, 32, dtype=BF16).contiguous()
    assert_passes("chain_drafts", normal(1, 5, 100), integers(1), table, table)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("count", [1, 2, 4, 8, 16, 24])
def test_flash_and_granite_pass_within_the_plans_reserve(count, dtype):
    for call in Layer(count, 300, dtype).operations().values():
        if KERNELS[call.func.__name__].check.examples:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            assert_passes(call.func.__name__, *call.args)
            assert torch.cuda.max_memory_allocated() - before < 500 << 20, call.func.__name__


def test_a_write_that_the_twin_does_not_make_is_compared():
    def writes_a_stray_row(ring, fresh, tokens):
        KERNELS["remember"].twin(ring, fresh, tokens)
        ring[0, 3] = 1

    _, [(got, want)] = compare(
        KERNELS["remember"], writes_a_stray_row, (normal(2, 20, 8), normal(2, 8), make_tokens(RUN))
    )
    assert (got != want).any(1).tolist() == [True, False, False]


def test_variants_differ_by_what_their_dataclasses_hold():
    x = normal(2, 8)
    window = Memory(128, x, x)
    memories = [
        window,
        replace(window, entries=x),
        replace(window, entries=x, selected=x),
        replace(window, sees_ahead=True),
    ]
    assert len({variant_of((x, memory)) for memory in memories}) == len(memories)
    assert variant_of((x, window, x)) == variant_of((x + 1, Memory(128, x + 1, x), normal(5, 8)))
