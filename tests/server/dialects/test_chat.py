import openai
import pytest

from ktlite.server.backend import Delta, ImagePart, Message, ResponseFormat, Sampling, Tool, ToolCall
from tests.server.scripted_backend import TWO_CALLS, WEATHER, finish, scored
from tests.server.traffic import HELLO, frames

PATH = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER, "strict": True}}]


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.fixture(params=["whole", "streamed"])
def chat(request, openai_sdk):
    def create(**fields):
        fields = {"model": "any name", "messages": HELLO, **fields}
        if request.param == "whole":
            return openai_sdk.chat.completions.create(**fields)
        with openai_sdk.chat.completions.stream(stream_options={"include_usage": True}, **fields) as stream:
            return stream.get_final_completion()

    return create


def test_answer_with_reasoning_and_usage(chat):
    reply = chat()
    (choice,) = reply.choices
    assert (choice.message.content, choice.message.reasoning_content) == ("Paris ✓", "Hmm.")
    assert (reply.model, choice.finish_reason, choice.message.tool_calls) == ("tiny", "stop", None)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (100, 7, 107)
    assert reply.usage.prompt_tokens_details.cached_tokens == 60
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2


def test_calls_come_back_as_they_were_sampled(chat, backend):
    backend.script = TWO_CALLS
    (choice,) = chat(tools=TOOLS).choices
    assert choice.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": "call_b", "content": [{"type": "text", "text": "sunny"}]}
    chat(tools=TOOLS, messages=[*HELLO, choice.message, result])
    calls = (
        ToolCall(id="call_a", name="weather", arguments='{"city": "Paris"}'),
        ToolCall(id="call_b", name="weather", arguments='{"city": "Rome"}'),
    )
    assert backend.prompt.messages[1:] == (
        Message(role="assistant", content="Checking.", reasoning="Look.", tool_calls=calls),
        Message(role="tool", content="sunny", tool_call_id="call_b"),
    )
    assert backend.prompt.tools == (Tool(name="weather", parameters=WEATHER, strict=True),)


def test_choices_share_one_prompt_and_get_distinct_seeds(chat, backend):
    reply = chat(n=3, seed=5)
    assert [(choice.index, choice.message.content) for choice in reply.choices] == [(i, "Paris ✓") for i in range(3)]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (100, 21)
    assert len(backend.requests) == 1
    assert len(set(backend.seeds.values())) == 3 and backend.seeds[f"{reply.id}-0"] == 5


def test_each_of_several_choices_has_its_role_and_logprobs_once(chat, backend):
    backend.script = [Delta(token=1, text="a", logprobs=scored(b"a", -0.5)), *finish()]
    choices = chat(n=3, logprobs=True).choices
    assert [(choice.message.role, len(choice.logprobs.content)) for choice in choices] == [("assistant", 1)] * 3


def test_logprobs_keep_partial_characters_and_stay_finite(chat, backend):
    backend.script = [
        Delta(token=1, logprobs=scored(b"\xc3", -0.5, (b"\xc3", -0.5), (b"a", float("-inf")))),
        Delta(token=2, text="é", logprobs=scored(b"\xa9", -0.25)),
        *finish(),
    ]
    first, second = chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert backend.requests[-1].logprobs == 2
    assert bytes(first.bytes + second.bytes).decode() == "é"
    assert [(top.token, top.logprob) for top in first.top_logprobs] == [("\\xc3", -0.5), ("a", -9999)]


def test_a_chunk_for_each_token_then_the_finish_then_usage(http):
    *tokens, last, usage, done = frames(http, PATH, stream_options={"include_usage": True}, return_token_ids=True)
    assert [chunk["choices"][0]["token_ids"] for chunk in tokens] == [[1], [1], [2], [2], [2], [2]]
    assert tokens[0]["choices"][0]["delta"] == {"role": "assistant", "content": "", "reasoning_content": "Hm"}
    assert not any("role" in chunk["choices"][0]["delta"] for chunk in tokens[1:])
    assert last["choices"][0]["finish_reason"] == "stop"
    assert (usage["choices"], usage["usage"]["total_tokens"], done) == ([], 107, "[DONE]")
    assert all(chunk["choices"] for chunk in frames(http, PATH)[:-1])


def test_null_and_unknown_fields_change_nothing(translate):
    names = "temperature top_p n stop tools tool_choice max_tokens seed logprobs response_format thinking stream"
    assert translate(**dict.fromkeys(names.split()), novelty={"a": [1]}) == translate()
    assert (translate().sampling, translate().max_tokens) == (Sampling(), None)


def test_sampling_fields(translate):
    plain = {"temperature": 0, "top_p": 0.5, "min_p": 0.1, "presence_penalty": -1, "repetition_penalty": 1.1}
    request = translate(**plain, top_k=-1, logit_bias={"7": -100}, stop=["a", "", "a"], max_completion_tokens=10**30)
    assert request.sampling == Sampling(**plain, top_k=0, logit_bias={7: -100})
    assert (request.stop, request.max_tokens) == (("a",), 2**31 - 1)
    request = translate(top_p=0, stop="end", min_tokens=3, ignore_eos=True, cache_prompt=False, cache_salt="s")
    assert (request.sampling, request.stop) == (Sampling(top_k=1), ("end",))
    assert (request.min_tokens, request.ignore_eos, request.cache_prompt, request.cache_salt) == (3, True, False, "s")


@pytest.mark.parametrize(
    ("fields", "thinking", "effort"),
    [
        ({}, None, None),
        ({"reasoning_effort": "none"}, False, None),
        ({"reasoning_effort": "minimal"}, True, "low"),
        ({"reasoning_effort": "xhigh"}, True, "high"),
        ({"reasoning_effort": 30}, True, 30),
        ({"chat_template_kwargs": {"reasoning_effort": 100, "thinking_mode": "enabled"}}, True, 100),
        ({"chat_template_kwargs": {"thinking_mode": "disabled"}}, False, None),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "max"}, False, "max"),
        ({"chat_template_kwargs": {"thinking": True}}, True, None),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False, None),
    ],
)
def test_thinking_switches(translate, fields, thinking, effort):
    prompt = translate(**fields).prompt
    assert (prompt.thinking, prompt.effort) == (thinking, effort)


@pytest.mark.parametrize("effort", [0, 101, 7.5, True])
def test_an_effort_outside_the_scale_is_refused(http, effort):
    response = http.post(PATH, json={"messages": HELLO, "reasoning_effort": effort})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "reasoning_effort")


def test_roles_and_parts(translate):
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "reasoning": "Hm."},
    ]
    note = "[image_url content omitted: this model reads only text]"
    image = ImagePart("data:,", "messages[1].content[1]", note)
    assert translate(messages=messages).prompt.messages == (
        Message(role="system", content="Be brief."),
        Message(role="user", content=f"See\n\n{note}", parts=("See", image)),
        Message(role="assistant", reasoning="Hm."),
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "<think>Hm.</think>Pear."},
        {"content": "<think>\nHm.\n</think>\n\nPear."},
        {"content": "<mm:think>Hm.</mm:think>Pear."},
        {"content": "\n<think>Hm.</think>\n\nPear.", "reasoning_content": ""},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "Pear."]},
        {"content": [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "Pear."}]},
        {"content": "Pear.", "thinking": "Hm."},
        {"content": "Pear.", "reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"refusal": "Pear.", "reasoning": "Hm."},
    ],
)
def test_reasoning_comes_back_in_any_form(translate, fields):
    (message,) = translate(messages=[{"role": "assistant", **fields}]).prompt.messages
    assert message == Message(role="assistant", content="Pear.", reasoning="Hm.")


@pytest.mark.parametrize(
    ("role", "text"), [("user", "<think>a</think>b"), ("assistant", "Use <think>a</think>"), ("assistant", "<think>a")]
)
def test_quoted_think_tags_stay_text(translate, role, text):
    assert translate(messages=[{"role": role, "content": text}]).prompt.messages == (Message(role=role, content=text),)


def test_a_legacy_call_and_its_result(translate):
    called = {"role": "assistant", "function_call": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    assert translate(messages=[called, {"role": "function", "name": "weather", "content": "wet"}]).prompt.messages == (
        Message(role="assistant", tool_calls=(ToolCall(id="", name="weather", arguments='{"city": "Rome"}'),)),
        Message(role="tool", content="wet"),
    )


def test_allowed_tools_leave_all_tools_in_the_prompt(translate):
    tools = [*TOOLS, {"function": {"name": "other"}}]
    prompt = translate(tools=tools, tool_choice=allowed("required", "other")).prompt
    assert (len(prompt.tools), prompt.tool_choice, prompt.allowed_tools) == (2, "required", ("other",))
    assert translate(tools=tools, tool_choice=allowed("auto")).prompt.tool_choice == "none"


def test_a_tool_that_is_not_strict_may_have_a_schema_of_any_size(translate):
    huge = {"enum": ["x" * 300_000]}
    assert translate(tools=[{"function": {"name": "f", "parameters": huge}}]).prompt.tools[0].parameters == huge


def test_constraints(translate):
    forced = {"type": "function", "function": {"name": "weather"}}
    prompt = translate(tools=TOOLS, tool_choice=forced, parallel_tool_calls=False).prompt
    assert (prompt.tool_choice, prompt.forced_tool, prompt.parallel_tool_calls) == ("required", "weather", False)
    schema = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}}
    assert translate(response_format=schema).prompt.response_format == ResponseFormat(WEATHER)
    assert translate(response_format={"type": "json_object"}).prompt.response_format == ResponseFormat()
    assert translate(response_format={"type": "text"}).prompt.response_format is None


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"temperature": -1}, "temperature"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 129}, "n"),
        ({"stop": ["a"] * 257}, "stop"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [{"function": {"name": "f", "strict": True, "parameters": {"enum": ["x" * 300_000]}}}]}, "tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"messages": [{**HELLO[0], "prefix": True}]}, "prefix"),
        ({"messages": [{**HELLO[0], "tools": TOOLS}]}, "messages.tools"),
        ({"tools": TOOLS, "tool_choice": allowed("auto", "other")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": allowed("required")}, "tool_choice"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"continue_final_message": True}, "continue_final_message"),
    ],
)
def test_a_refusal_names_its_field(openai_sdk, backend, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        openai_sdk.chat.completions.create(model="m", messages=HELLO, stream=True, extra_body=fields)
    assert (caught.value.param, caught.value.type, backend.requests) == (param, "invalid_request_error", [])
