"""The whole engine against the logits of DeepSeek's own code."""

import os

import pytest
import torch
from safetensors.torch import load_file

from gpu_attention.dense.tiles import MOST_UNROUNDED_TOKENS
from ktlite.family.contract import Numerics
from tests.checkpoints import random_ids
from tests.ktlite.engine.harness import DEVICES, largest_error, median_error, running


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def tiny(shared_data):
    return shared_data / "deepseek-v4/tiny"


@pytest.fixture(scope="module")
def golden(tiny):
    return load_file(tiny / "expected.safetensors")


@pytest.fixture(scope="module")
def ids(golden):
    return golden["input_ids"].tolist()


def same_argmax(logits, expected):
    return (logits.argmax(1).cpu() == expected).float().mean()


@pytest.mark.parametrize("chunk", [1, 3, 127, 128, 129, 512])
def test_prefill_in_chunks(shared_engine, tiny, golden, ids, device, chunk):
    # The least chunk has a start of its own, because buffers are sized by it.
    harness = shared_engine(running, tiny, device=device, prefill_chunk=1 if chunk == 1 else 512)
    harness.cut_chunks(chunk)
    length = 140 if chunk == 1 else len(ids)  # past the window and the first page
    logits = harness.logits_of(ids[:length])
    assert largest_error(logits, golden["logits.f32"][:length]) < 1e-4
    assert (logits.logsumexp(1).cpu() - golden["logsumexp.f32"][:length]).abs().max() < 1e-4


def test_greedy_tokens(shared_engine, tiny, golden, ids, device):
    harness = shared_engine(running, tiny, device=device, prefill_chunk=512)
    assert harness.generate(ids[: int(golden["greedy.prompt_length"])], 32) == golden["greedy.ids"].tolist()


@pytest.mark.parametrize(("hot", "pools"), [(0, 1), (1, 2), (4, 1), (8, 1)])
def test_batched_decode_while_promotion_runs(shared_engine, tiny, golden, ids, device, hot, pools):
    cores = sorted(os.sched_getaffinity(0))
    layout = [{"cores": str(cores[-1 - pool % len(cores)]), "share": 1 + 2 * pool} for pool in range(pools)]
    settings = {"gpu_experts": hot, "pools": layout, "cpu_threads": None, "promotion": {"half_life": 2, "margin": 0}}
    harness = shared_engine(running, tiny, device=device, in_process=pools == 1, **settings)
    names = [harness.follow(ids, prefilled, use_cache=False) for prefilled in (250, 381)]
    names.append(harness.follow(ids[:140], 1))
    harness.add(random_ids(77), 60)
    harness.run()
    status = harness.engine.status()
    for name in names:
        logits = harness.logits(name)
        assert largest_error(logits, golden["logits.f32"][: len(logits)]) < 1e-4
    assert (status.promotions > 50) == (0 < hot < 8)
    assert (status.expert_hits > 0, status.expert_hits < status.expert_uses) == (hot > 0, hot < 8)


@pytest.mark.parametrize(("dispatch", "pcie_share"), [("doorbell", 0), ("doorbell", 0.5), ("zmq", 0.5), ("zmq", 1)])
def test_every_way_to_a_missed_expert(shared_engine, tiny, golden, ids, device, dispatch, pcie_share):
    harness = shared_engine(running, tiny, device=device, dispatch=dispatch, pcie_share=pcie_share)
    assert largest_error(harness.logits_of(ids, 370), golden["logits.f32"]) < 1e-4


def test_draft_blocks_do_not_change_the_main_logits(shared_engine, shared_data, device):
    folder = shared_data / "deepseek-v4/tiny-dspark"
    expected = load_file(folder / "expected.safetensors")
    harness = shared_engine(running, folder, device=device)
    assert largest_error(harness.logits_of(expected["input_ids"].tolist(), 140), expected["logits.f32"]) < 1e-4


def test_packed_cache_under_float32(shared_engine, tiny, golden, ids, device):
    harness = shared_engine(running, tiny, Numerics(torch.float32, rounded_cache=True), device=device)
    assert median_error(harness.logits_of(ids, 350), golden["logits.f32_cache"]) < 0.005


def test_plain_bfloat16(shared_engine, tiny, golden, ids, device):
    harness = shared_engine(running, tiny, Numerics(torch.bfloat16, rounded_cache=False), device=device)
    harness.cut_chunks(MOST_UNROUNDED_TOKENS)
    logits = harness.logits_of(ids, 350)
    assert median_error(logits, golden["logits.f32"]) < 0.04
    assert same_argmax(logits, golden["argmax.f32"]) >= 0.9


@pytest.mark.parametrize("prefilled", [403, 37])
def test_fast(shared_engine, tiny, golden, ids, device, prefilled):
    harness = shared_engine(running, tiny, device=device, precision="fast", gpu_experts=4)
    logits = harness.logits_of(ids, prefilled)
    for mode in ("f32", "official"):
        assert median_error(logits, golden[f"logits.{mode}"]) < 0.18
        assert same_argmax(logits, golden[f"argmax.{mode}"]) >= 0.7
