"""When pages run out, requests wait or are set aside. None fails, and nothing leaks."""

import logging
import random

import pytest

from ktlite.messages import Sampling
from tests.checkpoints import random_ids
from tests.ktlite.engine.small_models import assert_logits, cold_logits, endings


def assert_nothing_leaked(harness):
    engine = harness.engine
    cache, state = engine.scheduler.cache, engine.runner.state
    cache.audit()
    assert (engine.status().running, engine.status().waiting) == (0, 0)
    assert cache.available_pages == len(state.pages) - 1
    assert len(list(iter(cache.reserve_snapshot, None))) == len(state.snapshots)
    lanes = len(state.page_table) - 1
    for _ in range(lanes):
        harness.add([5], use_cache=False)
    engine.scheduler.admit()
    assert len({sequence.lane for sequence in engine.scheduler.running}) == lanes


def test_a_request_waits_for_pages(cpu_model):
    texts = [random_ids(304, seed=seed) for seed in range(2)]
    with cpu_model.running(pages=4, max_model_len=512) as harness:
        colds = [cold_logits(harness, text) for text in texts]
        first, second = (harness.follow(text, 300) for text in texts)
        harness.run(until=lambda: harness.tokens(first))
        status = harness.engine.status()
        assert (status.running, status.waiting, status.cache_usage) == (1, 1, 0.75)
        harness.run()
        for name, cold in zip((first, second), colds, strict=True):
            assert endings(harness, name) == ["length"]
            assert_logits(harness, name, cold)


def test_a_reply_may_fill_the_whole_cache_and_context(cpu_model):
    text = random_ids(255)
    with cpu_model.running(pages=2, max_model_len=256) as harness:
        cold = cold_logits(harness, text)
        names = [harness.follow(text, 250) for _ in range(2)]
        harness.run()
        for name in names:
            assert harness.tokens(name) == [*text[250:], 0]
            assert_logits(harness, name, cold)


def test_requests_that_are_set_aside_resume_with_the_same_tokens(model, caplog):
    caplog.set_level(logging.INFO, "ktlite.engine.scheduler")
    requests = [
        {"prompt": random_ids(120 + seed, seed), "sampling": Sampling(seed=seed, frequency_penalty=1), "logprobs": 0}
        for seed in range(4)
    ]

    def reply(name):
        return harness.tokens(name), [each.chosen for output in harness.outputs[name] for each in output.logprobs]

    with model.running(pages=7, max_model_len=896) as harness:
        alone = []
        for request in requests:
            name = harness.add(**request, max_tokens=16, use_cache=False)
            harness.run()
            alone.append(reply(name))
        for use_cache in (True, False):
            caplog.clear()
            names = [harness.add(**request, max_tokens=16, use_cache=use_cache) for request in requests]
            harness.run()
            assert "set aside" in caplog.text
            for name, (tokens, logprobs) in zip(names, alone, strict=True):
                assert reply(name) == (tokens, pytest.approx(logprobs, abs=1e-4))
                assert endings(harness, name) == ["length"]
        assert_nothing_leaked(harness)


@pytest.mark.parametrize(("seed", "cache_ram"), [(0, 0), (1, 0.0005)])
def test_a_random_mix_of_requests_cancels_and_evictions(cpu_model, seed, cache_ram):
    chance = random.Random(seed)
    texts = [random_ids(140 * (branch % 3)) + random_ids(420 - 140 * (branch % 3), branch + 1) for branch in range(6)]
    with cpu_model.running(pages=8, snapshots=4, cache_ram=cache_ram, prefill_chunk=200) as harness:
        colds = [cold_logits(harness, text) for text in texts]
        expected, aborted = {}, {}
        while len(expected) < 32:
            branch = chance.randrange(len(texts))
            prompt = chance.choice([chance.randint(1, 400), 128 * chance.randint(1, 3) - chance.randint(0, 6)])
            text = texts[branch][: prompt + chance.randint(0, 12)]
            name = harness.follow(text, prompt, use_cache=chance.random() < 0.9, cache_marks=[140] * (branch % 2))
            expected[name] = [*text[prompt:], 0], colds[branch]
            for _ in range(chance.randint(0, 12)):
                harness.step()
                if chance.random() < 0.08 and (name := chance.choice(list(expected)[-6:])) not in aborted:
                    harness.engine.abort(name)
                    aborted[name] = len(harness.outputs[name])
        harness.run()

        cut_short = {name for name in aborted if not endings(harness, name)}
        for name, (tokens, cold) in expected.items():
            if name in cut_short:
                assert len(harness.outputs[name]) == aborted[name]
                assert harness.tokens(name) == tokens[: aborted[name]]
            else:
                assert (harness.tokens(name), endings(harness, name)) == (tokens, ["length"])
                assert_logits(harness, name, cold)
        assert len(cut_short) >= 2
        assert sum(harness.cached(name) > 0 for name in expected.keys() - cut_short) >= 5
        assert_nothing_leaked(harness)
