"""The default model: a newcomer's first question, through the real SDK, and what its conversion costs."""

import openai
import pytest
import torch
from tokenizers import Tokenizer

from ktlite.checkpoint.locate import locate
from ktlite.config import Config
from ktlite.llm.remote import Remote
from ktlite.tools.bench.perplexity import perplexity, score, windows
from tests.checkpoints import transformers_model

pytestmark = pytest.mark.default_model


@pytest.fixture
def ask(default_server):
    sdk = openai.OpenAI(base_url=f"{default_server}/v1", api_key="test", max_retries=0)
    model, messages = sdk.models.list().data[0].id, [{"role": "user", "content": "What is the capital of France?"}]
    return lambda **more: sdk.chat.completions.create(
        model=model, messages=messages, temperature=0, max_tokens=200, **more
    )


def test_the_capital_of_france(ask):
    whole = ask().choices[0]
    assert "Paris" in whole.message.content
    assert whole.finish_reason == "stop"


def test_the_capital_of_france_streamed(ask):
    choices = [chunk.choices[0] for chunk in ask(stream=True) if chunk.choices]
    pieces = [choice.delta.content for choice in choices if choice.delta.content]
    assert "Paris" in "".join(pieces)
    assert len(pieces) > 1
    assert choices[-1].finish_reason == "stop"


def test_q8_0_experts_keep_the_perplexity(default_server):
    """One window of each text. docs/models.md has the figures of all windows."""
    folder = locate(Config().model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    model, server = transformers_model(folder), Remote(default_server)
    ours, theirs = [], []
    for _, (window, *_) in windows(lambda text: tokenizer.encode(text).ids):
        ours += score(server, server.first_model(), window)
        ids = torch.tensor(window)
        theirs += model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None]).flatten().tolist()
    assert perplexity(ours) == pytest.approx(perplexity(theirs), rel=0.005)
