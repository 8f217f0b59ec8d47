"""Where a prompt resumes, and that its logits are then those of a cold run."""

import random

import pytest

from tests.checkpoints import random_ids
from tests.ktlite.engine.small_models import assert_logits, cold_logits, computed, endings, resume


@pytest.fixture
def harness(shared_engine, model):
    return shared_engine(model.running, prefill_chunk=384)


def changed_at(ids, position):
    return [*ids[:position], 2 + (ids[position] - 1) % 298, *ids[position + 1 :]]


def test_prompts_that_diverge_at_every_place_in_a_page(harness):
    text = random_ids(258)
    resume(harness, text, cache_marks=[128])
    for position in range(128, 256):
        other = changed_at(text, position)[: position + 3]
        assert resume(harness, other, cold=cold_logits(harness, other)) == 128


def test_one_changed_token_ends_the_match_at_its_page(harness):
    text = random_ids(258)
    resume(harness, text, cache_marks=[128])
    for position in (0, 127, 128, 255, 256):
        other = changed_at(text, position)
        assert resume(harness, other, cold=cold_logits(harness, other)) == position // 128 * 128
    assert resume(harness, text, cold=cold_logits(harness, text)) == 256


@pytest.mark.parametrize(("length", "cached"), [(128, 0), (129, 128), (256, 128), (257, 256)])
def test_a_repeated_prompt_resumes_at_its_last_page_and_decodes_on(harness, length, cached):
    text = random_ids(length + 6)
    cold = cold_logits(harness, text)
    assert resume(harness, text[:length], cold=cold) == 0
    assert resume(harness, text, length, cold=cold) == cached


@pytest.mark.parametrize(("reply_end", "cached"), [(255, 128), (256, 256), (257, 256), (275, 256)])
def test_the_next_turn_resumes_in_the_reply(harness, reply_end, cached):
    text = random_ids(300)
    resume(harness, text[:reply_end], 250)
    assert resume(harness, text, 295, cold=cold_logits(harness, text)) == cached


def test_a_reply_that_ends_by_a_stop_token_on_a_boundary(harness):
    text = random_ids(300)
    name = harness.add(text[:252], forced=[*text[252:256], 1, 5, 6], stop_tokens=[1])
    harness.run()
    assert endings(harness, name) == ["stop"]
    assert resume(harness, text, cold=cold_logits(harness, text)) == 256


def test_a_reply_that_is_not_sent_back_leaves_the_prompt(harness):
    text = random_ids(260)
    resume(harness, text, 250)
    other = text[:250] + random_ids(40, seed=4)
    assert resume(harness, other, cold=cold_logits(harness, other)) == 128


def test_conversations_share_the_text_before_a_mark(harness):
    system = random_ids(150, seed=5)
    resume(harness, system + random_ids(200, seed=6), cache_marks=[len(system)])
    other = system + random_ids(20, seed=7)
    assert resume(harness, other, cold=cold_logits(harness, other)) == 128


def test_a_fork_without_a_mark_is_learnt_from_the_second_branch(harness, model):
    branches = [random_ids(150, seed=8) + random_ids(130, seed=seed) for seed in (9, 10, 11)]
    cached = [resume(harness, ids, cold=cold_logits(harness, ids)) for ids in branches]
    assert cached == [0, 0 if model.family == "v4" else 128, 128]


def test_salts_keep_prompts_apart(harness):
    text = random_ids(130)
    assert [resume(harness, text, cache_salt=salt) for salt in ("a", "b", "", "a", "")] == [0, 0, 0, 128, 128]


def test_a_request_without_the_cache_neither_fills_nor_reads_it(harness):
    text = random_ids(132)
    assert [resume(harness, text, 130, use_cache=use) for use in (False, True, False, True)] == [0, 0, 0, 128]


def test_a_request_dropped_in_prefill_keeps_its_finished_chunks(harness):
    text = random_ids(500)
    name = harness.add(text)
    harness.run(until=lambda: computed(harness, name))
    harness.step()  # into the second chunk
    harness.engine.abort(name)
    harness.run()
    assert not harness.outputs[name]
    assert resume(harness, text, cold=cold_logits(harness, text)) == 384


@pytest.mark.parametrize("length", [200, 450])
def test_identical_prompts_that_arrive_together_are_prefilled_once(harness, length):
    text = random_ids(length + 3)
    cold = cold_logits(harness, text)
    names = [harness.follow(text, length) for _ in range(3)]
    harness.run()
    assert [harness.cached(name) for name in names] == [0, *[length // 128 * 128] * 2]
    for name in names:
        assert_logits(harness, name, cold)


def test_a_request_that_waits_for_its_twin_takes_over_when_that_is_dropped(harness):
    text = random_ids(200)
    cold = cold_logits(harness, text)
    first, second = harness.add(text), harness.add(text)
    harness.step()
    harness.engine.abort(first)
    harness.run()
    assert harness.cached(second) == 0
    assert_logits(harness, second, cold)


def test_twenty_agent_turns_prefill_little_more_than_what_is_new(harness):
    chance, text = random.Random(0), random_ids(1023)
    cold, known = cold_logits(harness, text), 0
    for turn in range(20):
        new = chance.randint(5, 60) if turn else 200
        prompt, reply = known + new, chance.randint(1, 8)
        cached = resume(harness, text[: prompt + reply - 1], prompt, cold=cold, cache_marks=[150])
        assert prompt - cached <= new + 256
        resume(harness, random_ids(20, seed=turn))  # such as a request for a title
        known = prompt + reply
    assert known > 800
