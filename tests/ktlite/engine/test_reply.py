"""A request's sampling settings, from the request to its tokens and scores."""

from collections import Counter

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from ktlite.engine.reply import ReplyState
from ktlite.messages import MAX_LOGPROBS, Generate, ReasoningBudget, Sampling
from tests.checkpoints import random_ids, transformers_logits
from tests.ktlite.engine.small_models import endings

PROMPT = random_ids(12)


@pytest.fixture(scope="module")
def harness(quickest_model):
    with quickest_model.running(max_num_seqs=20, prefill_chunk=200) as harness:
        yield harness


def greedy(**settings):
    return Sampling(temperature=0, **settings)


def assert_scores(scores, logits, tokens, alternatives):
    assert len(scores) == len(tokens)
    for score, row, token in zip(scores, logits.log_softmax(1), tokens, strict=False):
        values, best = row.topk(alternatives)
        assert score.chosen == pytest.approx(row[token].item(), abs=1e-4)
        assert [token for token, _ in score.top] == best.tolist()
        assert [value for _, value in score.top] == pytest.approx(values.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.6},
        {"repetition_penalty": 0.3},
        {"presence_penalty": 0.8},
        {"frequency_penalty": 0.3},
        {"presence_penalty": -2, "frequency_penalty": 0.6},
        {"logit_bias": {7: 2.5, PROMPT[-1]: -100}},
        {"repetition_penalty": 1.2, "frequency_penalty": 0.2, "logit_bias": {9: 3}},
    ],
)
def test_penalties_and_bias_follow_their_formulas(harness, settings):
    sampling = greedy(**settings)
    name, plain = harness.add(PROMPT, 25, sampling=sampling), harness.add(PROMPT, 25)
    harness.run()
    reply, repetition = harness.tokens(name), RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
    for index, row in enumerate(harness.logits(name)[len(PROMPT) - 1 :]):
        scores = repetition(torch.tensor([PROMPT + reply[:index]]), row[None].clone())[0]
        for token, count in Counter(reply[:index]).items():
            scores[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
        for token, bias in sampling.logit_bias.items():
            scores[token] += bias
        assert reply[index] == scores.argmax()
    assert harness.tokens(plain) == harness.logits(plain)[len(PROMPT) - 1 :].argmax(1).tolist()
    assert reply != harness.tokens(plain)


def test_more_requests_than_a_step_holds_get_the_tokens_that_they_get_alone(harness):
    kinds = [{}, {"top_k": 5}, {"top_p": 0.7, "repetition_penalty": 1.3}, {"temperature": 0}, {"presence_penalty": 1}]
    requests = [
        {"prompt": random_ids(1 + seed, seed), "max_tokens": 6 + seed % 4, "sampling": Sampling(seed=seed, **kind)}
        for seed, kind in enumerate(kinds * 5)
    ]
    alone = [harness.generate(**request) for request in requests]
    names = [harness.add(**request) for request in requests]
    harness.run(until=lambda: endings(harness, names[0]))
    assert sum(bool(harness.tokens(name)) for name in names) == 20
    harness.run()
    assert [harness.tokens(name) for name in names] == alone


def test_replies_differ_between_seeds_and_without_one(harness):
    names = [harness.add(PROMPT, 12, sampling=Sampling(seed=seed)) for seed in (0, 1, -1, 2**64, None, None)]
    harness.run()
    assert len({tuple(harness.tokens(name)) for name in names}) == len(names)


def test_draws_follow_the_distribution_and_are_independent(harness):
    """A bias of 100 and a high temperature make a fair coin of tokens 3 and 4."""
    coin = {"logit_bias": {3: 100, 4: 100}, "top_k": 2, "temperature": 100}
    names = [harness.add(PROMPT, 60, sampling=Sampling(seed=seed, **coin)) for seed in range(16)]
    harness.run()
    tosses = torch.tensor([harness.tokens(name) for name in names])
    assert set(tosses.flatten().tolist()) == {3, 4}
    for events in (tosses == 3, tosses[:, 1:] == tosses[:, :-1], tosses[1:] == tosses[:-1]):
        assert events.float().mean() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("place", [0, 1, 7])
def test_a_stop_token_is_the_last(harness, place):
    sampling = Sampling(seed=1, presence_penalty=100)
    reply = harness.generate(PROMPT, 8, sampling=sampling)
    name = harness.add(PROMPT, 8, sampling=sampling, stop_tokens=[reply[7], reply[place]])
    harness.run()
    assert (harness.tokens(name), endings(harness, name)) == (reply[: place + 1], ["stop"])


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("least", [0, 1, 5, 8])
def test_min_tokens_holds_a_stop_back(harness, least, temperature):
    sampling = Sampling(temperature=temperature, logit_bias={1: 100}, seed=0)
    name = harness.add(PROMPT, 8, sampling=sampling, stop_tokens=[1], min_tokens=least)
    harness.run()
    assert [token == 1 for token in harness.tokens(name)] == ([False] * least + [True])[:8]
    assert endings(harness, name) == ["stop" if least < 8 else "length"]


@pytest.mark.parametrize("temperature", [0, 1])
def test_reasoning_ends_at_its_budget_and_the_reply_goes_on(harness, temperature):
    sampling = Sampling(temperature=temperature, seed=0, logit_bias={7: -100})
    free = harness.generate(PROMPT, 12, sampling=sampling)
    cut = harness.generate(PROMPT, 12, sampling=sampling, reasoning_budget=ReasoningBudget(5, 7))
    assert (cut[:6], len(cut), cut.count(7)) == ([*free[:5], 7], 12, 1)
    assert harness.generate(PROMPT, 12, sampling=sampling, reasoning_budget=ReasoningBudget(5, free[2])) == free


def test_a_budget_waits_until_the_grammar_allows_the_end(harness):
    assert harness.generate(PROMPT, 0, forced=[3, 4, 7, 5], reasoning_budget=ReasoningBudget(1, 7)) == [3, 4, 7, 5]


def test_no_draft_is_drawn_past_the_budget_before_the_tokens_up_to_it_are_known():
    reply = ReplyState(Generate(id="", prompt=[1], max_tokens=9, reasoning_budget=ReasoningBudget(2, 7)), 10, None)
    counts = []
    for token in (3, 3, 7, 3):
        counts.append(len(reply.draws(0, 6)))
        reply.accept(token)
    assert counts == [2, 1, 1, 6]


def test_logprobs_are_those_of_the_model_whatever_the_settings(harness, quickest_model):
    sampling = Sampling(temperature=0.5, top_k=3, repetition_penalty=2, logit_bias={7: 2}, seed=0)
    names = {count: harness.add(PROMPT, 6, sampling=sampling, logprobs=count) for count in (0, 3, MAX_LOGPROBS, None)}
    harness.run()
    reply = harness.tokens(names[0])
    logits = transformers_logits(quickest_model.folder, PROMPT + reply)[len(PROMPT) - 1 :]
    for count, name in names.items():
        scores = [score for output in harness.outputs[name] for score in output.logprobs]
        assert_scores(scores, logits, [] if count is None else reply, count)


@pytest.mark.parametrize(("length", "max_tokens"), [(1, 0), (201, 0), (450, 0), (450, 3)])
def test_prompt_logprobs_cover_a_cached_prompt_of_several_chunks(harness, quickest_model, length, max_tokens):
    prompt = random_ids(length)
    harness.generate(prompt, 1)
    name = harness.add(prompt, max_tokens, prompt_logprobs=True, logprobs=1)
    harness.run()
    first, *rest = harness.outputs[name]
    assert_scores(first.prompt_logprobs, transformers_logits(quickest_model.folder, prompt), prompt[1:], 1)
    assert not any(output.prompt_logprobs for output in rest)
    assert (len(harness.tokens(name)), endings(harness, name)) == (max_tokens, ["length"])


def test_a_request_for_no_tokens_fills_the_cache(harness):
    prompt = random_ids(140, seed=9)
    assert harness.generate(prompt, 0) == []
    name = harness.add(prompt)
    harness.run()
    assert harness.cached(name) == 128


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [5] * 1000, "max_tokens": 25}, "1024"),
        ({"prompt": [301]}, "between 0 and 300"),
        ({"prompt": [5, -1]}, "between 0 and 300"),
        ({"prompt": [5], "stop_tokens": [301]}, "between 0 and 300"),
        ({"prompt": [5], "sampling": greedy(logit_bias={301: 1})}, "between 0 and 300"),
    ],
)
def test_a_bad_request_gets_one_error(harness, fields, cause):
    name = harness.add(**fields)
    harness.run()
    (output,) = harness.outputs[name]
    assert output.finish == "error"
    assert cause in output.error
