"""The default model calls a tool and uses its result, on each API and through the real SDKs."""

import json

import anthropic
import openai
import pytest

pytestmark = pytest.mark.default_model

QUESTION = {"role": "user", "content": "Use the get_weather tool to find the temperature in Paris."}
TOOL = {"name": "get_weather", "description": "Get the current weather in a city"}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "The name of the city"}},
    "required": ["city"],
}
CALL = ("get_weather", {"city": "Paris"})
RESULT = "17 degrees"
SETTINGS = {"model": "any", "temperature": 0}


@pytest.fixture
def sdk(default_server):
    return openai.OpenAI(base_url=f"{default_server}/v1", api_key="test", max_retries=0)


def test_chat(sdk):
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    first = sdk.chat.completions.create(**SETTINGS, messages=[QUESTION], tools=tools, max_tokens=64)
    (call,) = first.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == CALL
    assert first.choices[0].finish_reason == "tool_calls"

    history = [QUESTION, first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    second = sdk.chat.completions.create(**SETTINGS, messages=history, tools=tools, max_tokens=64)
    assert "17" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.total_tokens - 128


def test_messages(default_server):
    sdk = anthropic.Anthropic(base_url=default_server, api_key="test", max_retries=0)
    request = {"model": "any", "max_tokens": 64, "tools": [TOOL | {"input_schema": SCHEMA}]}
    request["extra_body"] = {"temperature": 0}
    with sdk.messages.stream(**request, messages=[QUESTION]) as stream:
        first = stream.get_final_message()
    (call,) = (block for block in first.content if block.type == "tool_use")
    assert (call.name, call.input, first.stop_reason) == (*CALL, "tool_use")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    assert "17" in sdk.messages.create(**request, messages=history).content[-1].text


def test_responses_with_a_strict_tool(sdk):
    tools = [TOOL | {"type": "function", "parameters": SCHEMA, "strict": True}]
    first = sdk.responses.create(**SETTINGS, input=[QUESTION], tools=tools, max_output_tokens=64)
    (call,) = (item for item in first.output if item.type == "function_call")
    assert (call.name, json.loads(call.arguments)) == CALL

    history = [QUESTION, *first.output, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    assert "17" in sdk.responses.create(**SETTINGS, input=history, tools=tools, max_output_tokens=64).output_text


def test_a_response_format_is_enforced(sdk):
    schema = SCHEMA | {"additionalProperties": False}
    reply = sdk.chat.completions.create(
        **SETTINGS,
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        response_format={"type": "json_schema", "json_schema": {"name": "capital", "schema": schema}},
        max_tokens=32,
    )
    assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}
