"""A newcomer's first question, through the real SDK."""

import openai
import pytest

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
