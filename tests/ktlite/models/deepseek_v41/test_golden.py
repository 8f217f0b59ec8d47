"""The whole engine against the logits and drafts of DeepSeek's own code."""

import pytest
import torch
from safetensors.torch import load_file

from ktlite.family.contract import Numerics
from tests.checkpoints import random_ids
from tests.ktlite.engine.harness import DEVICES, SharedEngine, largest_error, median_error, running
from tests.ktlite.engine.test_golden import same_argmax
from tests.ktlite.models.deepseek_v4.test_drafts import drafts_after

SETTINGS = {
    "speculate": "auto",
    "prefill_chunk": 512,
    "pcie_share": 0.5,
    "promotion": {"half_life": 2, "margin": 0},
}


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module", params=["tiny", "tiny-dspark"])
def folder(request, shared_data):
    return shared_data / "deepseek-v4.1" / request.param


@pytest.fixture(scope="module")
def golden(folder):
    return load_file(folder / "expected.safetensors")


@pytest.fixture(scope="module")
def ids(golden):
    return golden["input_ids"].tolist()


@pytest.fixture(scope="module")
def start(folder, device):
    with SharedEngine() as shared:
        yield lambda *numerics, **settings: shared(running, folder, *numerics, device=device, **SETTINGS | settings)


def assert_golden(harness, name, golden, first):
    """From position `first` on."""
    logits = harness.logits(name)
    assert largest_error(logits, golden["logits.f32"][first : first + len(logits)]) < 1e-4
    assert (logits.logsumexp(1).cpu() - golden["logsumexp.f32"][first : first + len(logits)]).abs().max() < 1e-4


@pytest.mark.parametrize("chunk", [37, 512])
def test_a_scored_prompt_runs_every_layer(start, golden, ids, chunk):
    harness = start()
    harness.cut_chunks(chunk)
    assert len(harness.logits_of(ids, prompt_logprobs=True)) == len(ids)
    assert_golden(harness, "r0", golden, 0)


@pytest.mark.parametrize("chunk", [37, 512])
def test_the_short_prefill_cold_and_resumed(start, golden, ids, chunk):
    harness = start()
    harness.cut_chunks(chunk)
    for number, (prefilled, cached) in enumerate([(150, 0), (291, 128), (258, 256)]):
        harness.logits_of(ids[: prefilled + 3], prefilled)
        assert harness.cached(f"r{number}") == cached
        assert_golden(harness, f"r{number}", golden, prefilled - 1)


def test_greedy_tokens_with_drafts(start, golden, ids):
    harness = start()
    assert harness.generate(ids[: int(golden["greedy.prompt_length"])], 32) == golden["greedy.ids"].tolist()


def test_batched_decode_while_promotion_runs(start, golden, ids):
    harness = start()
    before = harness.engine.status().promotions
    names = {first: harness.follow(ids[: first + 20], first + 1, use_cache=False) for first in (0, 120, 265)}
    harness.add(random_ids(77), 10)
    harness.run()
    for first, name in names.items():
        assert_golden(harness, name, golden, first)
    assert harness.engine.status().promotions > before + 10


def test_drafts(start, golden, ids, head_keeps_up):
    if "draft.ids" not in golden:
        pytest.skip("this checkpoint has no draft head")
    harness = start()
    drafter = harness.engine.speculation.drafter
    # Each prompt is prefilled, and from 128 tokens on it resumes from a snapshot.
    for index, position in enumerate(golden["draft.positions"].tolist()):
        ((tokens, confidence, logits),) = drafts_after(harness, [*ids, 5][: position + 3], [position], max(position, 1))
        assert tokens.tolist() == golden["draft.ids"][index].tolist()
        assert largest_error(logits, golden["draft.logits"][index]) < 1e-4
        assert confidence == pytest.approx(golden["draft.confidence"][index].numpy(), abs=1e-4)
    del drafter.may_propose


def test_packed_cache_under_float32(start, golden, ids):
    harness = start(Numerics(torch.float32, rounded_cache=True), speculate="off")
    assert median_error(harness.logits_of(ids, 290, prompt_logprobs=True), golden["logits.f32_cache"]) < 0.015


def test_fast(start, golden, ids):
    logits = start(precision="fast").logits_of(ids, 280, prompt_logprobs=True)
    assert median_error(logits, golden["logits.f32"]) < 0.18
    assert same_argmax(logits, golden["argmax.f32"]) >= 0.65
