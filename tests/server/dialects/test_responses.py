import openai
import pytest

from ktlite.server.backend import Delta, Message, ResponseFormat, Tool, ToolCall
from tests.server.scripted_backend import TWO_CALLS, WEATHER, call, finish, say, scored
from tests.server.traffic import HELLO, frames

PATH = "/v1/responses"
FUNCTION = {"type": "function", "name": "weather", "parameters": WEATHER}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}


@pytest.fixture(params=["whole", "streamed"])
def create(request, openai_sdk):
    def send(**fields):
        fields = {"model": "any name", "input": "Hi", "store": False, **fields}
        if request.param == "whole":
            return openai_sdk.responses.create(**fields)
        with openai_sdk.responses.stream(**fields) as stream:
            return stream.get_final_response()

    return send


def test_answer_with_reasoning_and_usage(create):
    reply = create()
    reasoning, _ = reply.output
    assert (reasoning.content[0].text, reasoning.summary) == ("Hmm.", [])
    assert (reply.output_text, reply.status) == ("Paris ✓", "completed")
    usage = reply.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (100, 7, 107)
    assert (usage.input_tokens_details.cached_tokens, usage.output_tokens_details.reasoning_tokens) == (60, 2)


def test_adjacent_items_are_one_turn(create, backend):
    backend.script = TWO_CALLS
    reply = create(tools=[FUNCTION, {"type": "web_search"}])
    results = [
        {"type": "function_call_output", "call_id": "call_a", "output": "sunny"},
        {"type": "function_call_output", "call_id": "call_b", "output": [{"type": "input_text", "text": "wet"}]},
    ]
    create(tools=[FUNCTION, {"type": "web_search"}], input=[*HELLO, *reply.output, *results])
    calls = (
        ToolCall(id="call_a", name="weather", arguments='{"city": "Paris"}'),
        ToolCall(id="call_b", name="weather", arguments='{"city": "Rome"}'),
    )
    assert backend.prompt.messages[1:] == (
        Message(role="assistant", content="Checking.", reasoning="Look.", tool_calls=calls),
        Message(role="tool", content="sunny", tool_call_id="call_a"),
        Message(role="tool", content="wet", tool_call_id="call_b"),
    )
    assert backend.prompt.tools == (Tool(name="weather", parameters=WEATHER),)


def test_namespaced_custom_and_search_calls_keep_their_form(create, backend):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    group = {"type": "namespace", "name": "sky", "description": "Forecasts", "tools": [FUNCTION]}
    tools = [group, {"type": "custom", "name": "apply_patch", "format": grammar}, SEARCH]
    sampled = [("a", "sky__weather", "{}"), ("b", "apply_patch", '{"input":"a\\nb"}'), ("c", "tool_search", '{"q":1}')]
    backend.script = [*(event for parts in sampled for event in call(*parts)), *finish("tool_calls")]
    grouped, custom, search = output = create(tools=tools).output
    assert (grouped.type, grouped.namespace, grouped.name) == ("function_call", "sky", "weather")
    assert (custom.type, custom.input) == ("custom_tool_call", "a\nb")
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"q": 1})
    assert "start: PATCH" in backend.prompt.tools[1].parameters["properties"]["input"]["description"]

    create(tools=tools, input=[*HELLO, *output, {"type": "custom_tool_call_output", "call_id": "b", "output": "ok"}])
    _, assistant, result = backend.prompt.messages
    assert [(call.id, call.name, call.arguments) for call in assistant.tool_calls] == sampled
    assert result == Message(role="tool", content="ok", tool_call_id="b")


def test_a_reply_that_is_cut_short_still_completes_its_stream(create, backend):
    backend.script = [*say("a"), *finish("length")]
    reply = create(max_output_tokens=1)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reply.output_text, backend.requests[-1].max_tokens) == ("a", 1)


def test_logprobs_cover_the_tokens_of_a_split_character(create, backend):
    halves = Delta(token=1, logprobs=scored(b"\xc3", -1.0)), Delta(token=2, text="é", logprobs=scored(b"\xa9", -2.0))
    backend.script = [*halves, *finish()]
    (part,) = create(include=["message.output_text.logprobs"]).output[0].content
    assert [(entry.bytes, entry.logprob) for entry in part.logprobs] == [([0xC3], -1.0), ([0xA9], -2.0)]
    assert backend.requests[-1].logprobs == 0


def test_logprobs_are_those_of_the_answers_tokens_alone(create, backend):
    backend.script = [
        Delta(token=1, kind="reasoning", reasoning="Hm", logprobs=scored(b"Hm", -1.0)),
        Delta(token=2, kind="reasoning", logprobs=scored(b"</think>", -1.0)),
        Delta(token=3, text="Yes", logprobs=scored(b"Yes\n", -1.0)),
        Delta(token=4, kind="silent", logprobs=scored(b"<end>", -1.0)),
        Delta(text="\n"),
        *finish(),
    ]
    (part,) = create(top_logprobs=1).output[1].content
    assert [entry.token for entry in part.logprobs] == [part.text]


def test_order_of_events(http, backend):
    backend.script = TWO_CALLS
    events = frames(http, PATH, tools=[FUNCTION])

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def part(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    def arguments(pieces):
        return item(*["function_call_arguments.delta"] * pieces, "function_call_arguments.done")

    middle = part("reasoning_text") + part("output_text") + arguments(2) + arguments(1)
    names = [event["type"].removeprefix("response.") for event in events]
    assert names == ["created", "in_progress", *middle, "completed"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]


def test_leading_developer_messages_join_the_instructions(translate):
    def developer(words):
        return {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": words}]}

    prompt = translate(
        instructions="One", input=[developer("Two"), developer("Three"), *HELLO, developer("Later")]
    ).prompt
    assert [(message.role, message.content) for message in prompt.messages] == [
        ("system", "One\n\nTwo\n\nThree"),
        ("user", "Hi"),
        ("system", "Later"),
    ]


def test_tools_lead_the_prompt_only_if_they_come_before_the_first_turn(translate):
    late, found = (Tool(name=name, deferred=True) for name in ("late", "found"))
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [FUNCTION]},
        *HELLO,
        {"type": "tool_search_output", "call_id": "c", "tools": [{"type": "function", "name": "found"}]},
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "late"}]},
    ]
    prompt = translate(input=items).prompt
    assert prompt.tools == (Tool(name="weather", parameters=WEATHER), found, late)
    loaded = [(message.role, message.loaded_tools) for message in prompt.messages]
    assert loaded == [("user", ()), ("tool", (found,)), ("system", (late,))]


def test_a_tool_is_deferred_only_if_a_search_can_find_it(translate):
    hidden = FUNCTION | {"defer_loading": True}
    assert translate(tools=[hidden, SEARCH]).prompt.tools[0].deferred
    assert not translate(tools=[hidden, {"type": "tool_search"}]).prompt.tools[0].deferred


def test_items_of_other_tools_are_calls_and_results(translate):
    items = [
        {"type": "mcp_call", "id": "m", "name": "find", "arguments": "{}", "server_label": "wiki", "output": "Found"},
        {"type": "shell_call", "call_id": "s", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "s", "output": [{"stdout": "a.py", "stderr": "oops"}]},
        {"type": "file_search_call", "queries": ["q"], "results": [{"filename": "f", "text": "A passage"}]},
    ]
    messages = translate(input=items).prompt.messages
    assert [(call.name, call.arguments) for message in messages[::2] for call in message.tool_calls] == [
        ("find", "{}"),
        ("shell", '{"commands":["ls"]}'),
        ("file_search", '{"queries":["q"]}'),
    ]
    for message, words in zip(messages[1::2], (["Found"], ["a.py", "oops"], ["A passage"]), strict=True):
        assert message.role == "tool" and all(word in message.content for word in words)


def test_updates_change_the_tools_from_where_they_stand(translate):
    def after(*updates):
        items = [{"type": "configuration_update", "tools": update} for update in updates]
        return translate(tools=[FUNCTION], input=[*HELLO, *items]).prompt

    weather = {"type": "function", "name": "weather"}
    late = {"definition": {"type": "function", "name": "late"}}
    added = after({"add": [late]})
    assert added.messages[1] == Message(role="system", loaded_tools=(Tool(name="late", deferred=True),))
    assert [tool.name for tool in added.tools] == ["weather", "late"]
    assert [tool.name for tool in after({"replace": [late]}).tools] == ["late"]
    assert after({"remove": [weather]}).tools == after({"replace": []}).tools == ()
    assert after({"remove": [weather]}, {"add": [{"reference": weather}]}) == after()
    assert after({"add": [{"definition": weather | {"strict": True}}]}).tools == (Tool(name="weather", strict=True),)


def test_the_last_update_sets_the_effort_and_the_format(translate):
    updates = [
        {"type": "configuration_update", "reasoning": {"effort": "max"}, "text": {"format": {"type": "text"}}},
        {"type": "configuration_update", "reasoning": {"effort": "disabled"}},
    ]
    options = {"reasoning": {"effort": "low"}, "text": {"format": {"type": "json_object"}}}
    prompt = translate(input=[*HELLO, *updates], **options).prompt
    assert (prompt.messages, prompt.thinking, prompt.response_format) == (translate().prompt.messages, False, None)


def test_allowed_tools(create, backend):
    group = {"type": "namespace", "name": "sky", "description": "Forecasts", "tools": [FUNCTION]}
    allowed = [{"type": "namespace", "name": "sky"}, {"type": "web_search"}]
    reply = create(tools=[FUNCTION, group], tool_choice={"type": "allowed_tools", "mode": "auto", "tools": allowed})
    assert (backend.prompt.allowed_tools, len(backend.prompt.tools)) == (("sky__weather",), 2)
    assert reply.tool_choice.tools == allowed


def test_options(translate):
    prompt = translate(
        reasoning={"effort": "medium", "summary": "auto"},
        text={"verbosity": "low", "format": {"type": "json_schema", "name": "w", "schema": WEATHER}},
        tools=[FUNCTION],
        tool_choice={"type": "function", "name": "weather"},
    ).prompt
    assert (prompt.thinking, prompt.effort, prompt.response_format) == (True, "medium", ResponseFormat(WEATHER))
    assert (prompt.tool_choice, prompt.forced_tool) == ("required", "weather")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input"),
        ({"input": [{"content": "Hi"}]}, "input.role"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
    ],
)
def test_refusals(create, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        create(extra_body=fields)
    assert caught.value.param == param
