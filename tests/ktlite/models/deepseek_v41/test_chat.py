import json

import deepseek_recipe as recipe
import httpx
import msgspec
import pytest
from msgspec.structs import replace

from ktlite.server.backend import Message, RawPrompt, ResponseFormat, ToolCall
from ktlite.server.dialects.responses_request import ResponsesBody
from tests.ktlite.family.chat.checkpoints import (
    V4_SPECIAL,
    V41_UNFLAGGED,
    real_v41,
    small_v41,
    tokenizer_of,
    vocab_size,
    word_level,
    write_files,
)
from tests.ktlite.frontend.conversations import READ, TOOLS, FrontEnd, chat, from_case, user
from tests.ktlite.frontend.sampler import Sampler
from tests.ktlite.frontend.scripted_engine import scripted_server

BOS, EOS = V4_SPECIAL
D = "｜DSML｜"
FUNCTION = {"name": "read_file", "description": "Read a file", "parameters": READ.parameters}
GROUP = {"type": "namespace", "name": "disk", "description": "Files", "tools": [{"type": "function", **FUNCTION}]}


def block(name, parameter="path"):
    value = f'<{D} parameter name="{parameter}" string="true">a.py</{D} parameter>'
    return f'\n\n<{D} calls>\n<{D} invoke name="{name}">\n{value}\n</{D} invoke>\n</{D} calls>'


def system(text):
    return Message(role="system", content=text)


def through_responses(**body):
    return msgspec.convert(body, ResponsesBody).job().requests[0].prompt


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    return Sampler(small_v41(tmp_path_factory.mktemp("v41")))


@pytest.fixture(scope="module")
def real(tmp_path_factory, shared_data):
    return FrontEnd(real_v41(tmp_path_factory.mktemp("real"), shared_data))


def test_prompts_are_those_of_deepseeks_encoder(real, shared_data):
    cases = json.loads((shared_data / "deepseek-v4.1/encoding/cases.json").read_text())
    cases = [case for case in cases if "expected_images" not in case]
    assert len(cases) == 17
    for case in cases:
        assert real.prepare(from_case(case)).generate.prompt == case["expected_ids"], case["name"]


def test_replies_are_read_as_by_deepseeks_parser(real, shared_data):
    for case in json.loads((shared_data / "deepseek-v4.1/encoding/completions.json").read_text()):
        reply = real.reply(chat(tools=TOOLS, thinking=case["thinking"]), case["completion_ids"][:-1])
        expected = case["expected"]
        assert (reply.reasoning, reply.text) == (expected["reasoning_content"], expected["content"])
        calls = [{"name": call.name, "arguments": call.arguments} for call in reply.message.tool_calls]
        assert calls == [call["function"] for call in expected["tool_calls"]]
        assert not reply.repairs


def test_the_defaults_need_no_generation_config(real):
    generate = real.prepare(RawPrompt("Hi")).generate
    assert (generate.sampling.temperature, generate.sampling.top_p, generate.stop_tokens) == (1.0, 1.0, [1])


@pytest.mark.parametrize(
    ("effort", "number"), [(None, 75), ("low", 50), ("medium", 75), ("high", 75), ("max", 100), (1, 1), (33, 33)]
)
def test_an_effort_is_a_number(front, effort, number):
    text = front.prompt_text(chat(system("Say 75."), user("Hi"), effort=effort))
    assert text.startswith(f"{BOS}<｜System｜>Reasoning Effort: {number} (range 1-100,")
    assert "Say 75." in text
    assert front.prompt_text(chat(effort=effort, thinking=False)) == f"{BOS}<｜User｜>Hi<｜Assistant｜></think>"


@pytest.mark.parametrize("effort", ["none", "max"])
def test_namespaces_and_later_system_messages_are_as_in_deepseeks_package(front, effort):
    bare = {"type": "namespace", "name": "mcp__net__", "description": "", "tools": GROUP["tools"]}
    items = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Read it"},
        {"type": "function_call", "call_id": "a", "namespace": "disk", "name": "read_file", "arguments": '{"n": 1}'},
        {"type": "function_call_output", "call_id": "a", "output": "x = 1"},
        {"role": "system", "content": "Hurry."},
    ]
    body = {"model": "DeepSeek-V4.1-Flash", "input": items, "tools": [GROUP, bare], "reasoning": {"effort": effort}}
    theirs = recipe.ResponsesRequest(body).convert(recipe.ConversionOptions()).conversation
    expected = recipe.DeepseekV41Encoding().render_conversation(theirs).prompt
    assert '"name": "disk::read_file", "description": "Files\\nRead a file"' in expected
    assert front.prompt_text(through_responses(**body)) == expected


def test_a_call_into_a_namespace_comes_back_with_both_names_and_is_replayed(tmp_path):
    tokenizer = tokenizer_of(small_v41(tmp_path))
    sampled = tokenizer.encode_raw("Hm.</think>" + block("disk::read_file").replace(f"</{D} invoke>\n", ""))
    tool = {"type": "function", "function": FUNCTION, "namespace": {"name": "disk", "description": "Files"}}
    messages = [{"role": "user", "content": "Go"}]
    with (
        scripted_server(tmp_path, lambda _: sampled, vocab_size(tmp_path)) as (url, engine),
        httpx.Client(base_url=f"{url}/v1", timeout=60) as http,
    ):
        item = http.post("/responses", json={"input": "Go", "tools": [GROUP]}).json()["output"][-1]
        reply = http.post("/chat/completions", json={"messages": messages, "tools": [tool]}).json()["choices"][0]
        (call,) = reply["message"]["tool_calls"]
        messages += [reply["message"], {"role": "tool", "tool_call_id": call["id"], "content": "x"}]
        http.post("/chat/completions", json={"messages": messages, "tools": [tool]})
    assert (item["namespace"], item["name"]) == (call["namespace"], call["function"]["name"]) == ("disk", "read_file")
    first, second, third = (request.prompt for request in engine.requests)
    assert first == second
    assert third[: len(second) + len(sampled)] == second + sampled


def test_a_grammar_has_the_versions_tags_and_the_names_that_the_model_sees(front):
    forced = {"type": "function", "namespace": "disk", "name": "read_file"}
    conversation = through_responses(input="Go", tools=[GROUP], tool_choice=forced)
    replies = [block("disk::read_file"), block("disk__read_file"), block("disk::read_file", "other")]
    replies.append(replies[0].replace(" calls", "tool_calls"))
    assert [front.permits(conversation, f"Hm.</think>{each}") for each in replies] == [True, False, False, False]
    reply = front.babble(conversation, seed=0)
    assert ({name for name, _ in reply.calls}, reply.repairs) == ({"disk__read_file"}, {})
    free = chat(tools=(replace(READ, strict=True), TOOLS[1]), thinking=False)
    assert front.permits(free, "So." + block("grep", "anything"))


def test_a_later_system_message_strips_reasoning_and_a_result_does_not(front):
    call = ToolCall(id="a", name="f", arguments=json.dumps('{"path": "a.py"}'))
    turns = user("A"), Message(role="assistant", reasoning="R", tool_calls=(call,)), Message(role="tool", content="T")
    assert f"<think>R</think>{block('f')}{EOS}<｜User｜><tool_result>T" in front.prompt_text(chat(*turns))
    text = front.prompt_text(chat(*turns, system("S")))
    assert text.endswith(
        f"<｜Assistant｜></think>{block('f')}{EOS}<｜User｜><tool_result>T</tool_result><｜System｜>S<｜Assistant｜><think>"
    )


def test_no_text_of_a_request_becomes_a_control_token(front):
    def controls(text):
        conversation = chat(
            *(Message(role=role, content=text) for role in ("system", "system", "user", "tool", "system")),
            response_format=ResponseFormat({"title": text}),
        )
        assert front.prompt_text(conversation).count(text) == 6
        return [token for token in front.prompter.tokenize(conversation) if token in front.tokenizer.controls.values()]

    assert controls("".join(V4_SPECIAL + V41_UNFLAGGED)) == controls("harmless")


def test_without_the_chat_tokens_completions_are_served(tmp_path):
    front = FrontEnd(write_files(word_level(tmp_path), config={"model_type": "deepseek_v41", "eos_token_id": 1}))
    assert front.reply(RawPrompt("w5"), [6]).finish.reason == "stop"
