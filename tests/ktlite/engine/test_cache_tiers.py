"""Prompts that leave the device come back from RAM or a folder as they were."""

import pytest
import torch

from ktlite.engine.scheduler import chunking
from ktlite.plan.machine import GB
from tests.checkpoints import random_ids
from tests.ktlite.engine.small_models import Model, cold_logits, resume

SMALL_CACHE = {"pages": 6, "snapshots": 3, "max_model_len": 768}


def take_turns(harness, texts, colds, lengths):
    """Each conversation in turn, whose reply crosses a page's end."""
    return [
        [resume(harness, text[: length + 2], length, cold=cold) for text, cold in zip(texts, colds, strict=True)]
        for length in lengths
    ]


@pytest.fixture(scope="module")
def texts():
    """Four conversations that fill 9 pages between them."""
    return [random_ids(140) + random_ids(262, seed=seed) for seed in range(1, 5)]


def test_conversations_interleave_through_ram_a_folder_and_a_restart(model, texts, tmp_path):
    with model.running(**SMALL_CACHE, cache_ram=0.05) as harness:
        colds = [cold_logits(harness, text) for text in texts]
        assert take_turns(harness, texts, colds, [255, 383, 400])[1:] == [[256] * 4, [384] * 4]
        state = harness.engine.runner.state
        little_ram = (2 * state.pages.shape[1] + state.snapshots.shape[1]) / GB
    settings = {**SMALL_CACHE, "cache_ram": little_ram, "cache_dir": str(tmp_path)}
    with model.running(**settings) as harness:
        assert take_turns(harness, texts, colds, [255, 383])[1:] == [[256] * 4]
    with model.running(**settings) as harness:
        assert take_turns(harness, texts, colds, [400]) == [[384] * 4]


def test_conversations_that_the_cache_loses_are_computed_again(cpu_model, texts):
    with cpu_model.running(**SMALL_CACHE) as harness:
        colds = [cold_logits(harness, text) for text in texts]
        last_turn = take_turns(harness, texts, colds, [255, 383, 400])[-1]
    assert 0 < sum(last_turn) < 4 * 384


def test_a_resume_from_each_tier_is_bit_identical_in_fast(model, tmp_path):
    text = random_ids(310)
    settings = {"precision": "fast", "placement": "static", "prefill_chunk": 128}

    def assert_resumes(harness):
        assert torch.equal(harness.logits_of(text, 300).cpu(), cold[256:])

    with model.running(**settings, cache_ram=0.05) as harness:
        cold = harness.logits_of(text, 300).cpu()
        assert len(cold) == len(text)
        assert_resumes(harness)
        harness.flush_device()
        assert_resumes(harness)
    with model.running(**settings, cache_dir=str(tmp_path)) as harness:
        harness.logits_of(text[:300])
        harness.flush_device()
        assert_resumes(harness)


def test_a_folder_is_a_miss_for_another_precision_other_weights_or_damaged_files(cpu_model, tmp_path):
    text, folder = random_ids(140), tmp_path / "cache"

    def cached(model, **settings):
        with model.running(cache_dir=str(folder), **settings) as harness:
            return resume(harness, text, cold=None if settings else cold_logits(harness, text))

    assert [cached(cpu_model), cached(cpu_model)] == [0, 128]
    assert cached(cpu_model, precision="fast") == 0
    assert cached(Model.write(cpu_model.family, "cpu", tmp_path / "other", seed=1)) == 0
    for file in folder.rglob("*"):
        if file.is_file() and (content := bytearray(file.read_bytes())):
            content[len(content) // 2] ^= 1
            file.write_bytes(content)
    assert [cached(cpu_model), cached(cpu_model)] == [0, 128]


def test_nothing_is_reused_without_the_prefix_cache(cpu_model):
    text = random_ids(260)
    with cpu_model.running(prefix_cache=False) as harness:
        cold = cold_logits(harness, text)
        assert [resume(harness, text, 250, cold=cold, cache_marks=[128]) for _ in range(2)] == [0, 0]


def test_side_requests_do_not_evict_a_long_conversation(cpu_model):
    text = random_ids(800)
    with cpu_model.running(pages=10, snapshots=3) as harness:
        cold = cold_logits(harness, text)
        resume(harness, text[:780])
        for seed in range(1, 13):
            resume(harness, random_ids(130, seed=seed))
        assert resume(harness, text, cold=cold) == 768


def test_a_prompt_edited_in_its_middle_resumes_at_an_interval(cpu_model, monkeypatch):
    monkeypatch.setattr(chunking, "SNAPSHOT_INTERVAL", 256)
    text = random_ids(700)
    with cpu_model.running(prefill_chunk=1024) as harness:
        resume(harness, text)
        for kept in (300, 600):
            edited = text[:kept] + random_ids(10, seed=kept)
            assert resume(harness, edited, cold=cold_logits(harness, edited)) == kept // 256 * 256
