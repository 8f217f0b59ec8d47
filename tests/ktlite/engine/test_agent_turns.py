"""Agents' tool loops through the HTTP server, with a real engine made to sample the scripted replies."""

import itertools

import pytest

from tests.ktlite.engine.small_models import Model
from tests.ktlite.family.chat.checkpoints import small_granite, spelt_out, tokenizer_of, vocab_size
from tests.ktlite.frontend import test_agent_turns as agents
from tests.ktlite.frontend.scripted_engine import scripted_server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_granite(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def model(folder):
    """Granite is quickest. V4's snapshots have the same proof in `test_prefix_reuse`, without HTTP."""
    return Model.write("granite", "cpu", folder / "weights", vocab_size=vocab_size(folder), num_hidden_layers=1)


@pytest.mark.parametrize("agent", [agents.chat_agent, agents.messages_agent, agents.responses_agent])
def test_a_turn_prefills_at_most_its_new_tokens_and_256_more(shared_engine, folder, model, agent):
    tokenizer, turns, prefilled = tokenizer_of(folder), itertools.count(), []
    harness = shared_engine(model.running, max_model_len=8192, gpu_experts=10)

    def sample(request):
        turn = next(turns)
        tokens = spelt_out(tokenizer, agents.granite_reply(turn, agents.paths_of(turn)))
        name = harness.add(request.prompt, forced=tokens, cache_marks=request.cache_marks)
        harness.run()
        prefilled.append(len(request.prompt) - harness.cached(name))
        return tokens

    with scripted_server(folder, sample, vocab_size(folder)) as (url, engine):
        list(itertools.islice(agent(url), agents.TURNS))

    assert len(prefilled) == agents.TURNS
    for (before, request), computed in zip(itertools.pairwise(engine.requests), prefilled[1:], strict=True):
        new = len(request.prompt) - len(before.prompt) - len(engine.replies[before.id])
        assert 0 < new <= computed <= new + 256
