import pytest

from ktlite.server.backend import Message, ResponseFormat, Tool, ToolCall
from tests.server.scripted_backend import TWO_CALLS, WEATHER, finish, say
from tests.server.traffic import HELLO, frames

PATH = "/v1/messages"
TOOLS = [{"name": "weather", "input_schema": WEATHER}]


@pytest.fixture(params=["whole", "streamed"])
def create(request, anthropic_sdk):
    def send(**fields):
        fields = {"model": "any name", "max_tokens": 100, "messages": HELLO, **fields}
        if request.param == "whole":
            return anthropic_sdk.messages.create(**fields)
        with anthropic_sdk.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return send


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def test_answer_with_thinking_and_usage(create):
    reply = create(thinking={"type": "adaptive", "display": "omitted"})
    thought, answer = reply.content
    assert (thought.thinking, answer.text, reply.stop_reason) == ("Hmm.", "Paris ✓", "end_turn")
    assert thought.signature and reply.model == "any name"
    assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens, reply.usage.output_tokens) == (40, 60, 7)


def test_tool_round_trip(create, backend):
    backend.script = TWO_CALLS
    reply = create(tools=TOOLS)
    assert reply.stop_reason == "tool_use"
    results = [
        {"type": "tool_result", "tool_use_id": "call_a", "content": [text("sunny")]},
        {"type": "tool_result", "tool_use_id": "call_b", "content": "no such city", "is_error": True},
        text("Thanks"),
    ]
    turns = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    create(tools=TOOLS, messages=HELLO + turns)
    calls = (
        ToolCall(id="call_a", name="weather", arguments='{"city":"Paris"}'),
        ToolCall(id="call_b", name="weather", arguments='{"city":"Rome"}'),
    )
    assert backend.prompt.messages[1:] == (
        Message(role="assistant", content="Checking.", reasoning="Look.", tool_calls=calls),
        Message(role="tool", content="sunny", tool_call_id="call_a"),
        Message(role="tool", content="Error: no such city", tool_call_id="call_b"),
        Message(role="user", content="Thanks", is_aside=True),
    )


@pytest.mark.parametrize(
    ("ending", "expected"), [(("length",), ("max_tokens", None)), (("stop", "END"), ("stop_sequence", "END"))]
)
def test_stop_reasons(create, backend, ending, expected):
    backend.script = [*say("a"), *finish(*ending)]
    reply = create(stop_sequences=["END"])
    assert ((reply.stop_reason, reply.stop_sequence), backend.requests[-1].stop) == (expected, ("END",))


def test_order_of_events(http):
    events = [event.get("delta", {}).get("type", event["type"]) for event in frames(http, PATH)]
    assert events == [
        "message_start",
        *["content_block_start", "thinking_delta", "thinking_delta", "signature_delta", "content_block_stop"],
        *["content_block_start", "text_delta", "text_delta", "content_block_stop"],
        *["message_delta", "message_stop"],
    ]


def test_counting_generates_nothing(anthropic_sdk, backend):
    assert anthropic_sdk.messages.count_tokens(model="m", system="abc", messages=HELLO).input_tokens == 5
    assert backend.requests == []


def test_the_billing_line_goes_and_later_system_text_stays_in_place(translate):
    billing = "x-anthropic-billing-header: cc_version=2.1; cch=1;"
    messages = [*HELLO, {"role": "system", "content": [text("Reminder")]}]
    expected = (
        Message(role="system", content="Be brief."),
        Message(role="user", content="Hi"),
        Message(role="system", content="Reminder"),
    )
    for system in ([text(billing), text("Be brief.")], f"{billing}\nBe brief.", "Be brief."):
        assert translate(system=system, messages=messages).prompt.messages == expected


def test_blocks_and_a_string_are_the_same_message(translate):
    assert translate(messages=[{"role": "user", "content": [text("Hi")]}]).prompt == translate().prompt


def test_other_blocks_become_text(translate):
    blocks = [
        {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
        {"type": "document", "source": {"type": "text", "data": "A page"}},
        {"type": "search_result", "source": "a book", "content": [text("A passage")]},
        {"type": "novelty", "content": {"type": "error"}},
    ]
    (message,) = translate(messages=[{"role": "user", "content": blocks}]).prompt.messages
    note = "[{} content omitted: this model reads only text]".format
    assert message.content.split("\n\n") == [note("image"), "A page", "source: a book", "A passage", note("novelty")]


def test_a_hosted_tools_result_stays_a_result(translate):
    blocks = [
        text("Looking."),
        {"type": "mcp_tool_use", "id": "m", "name": "find", "server_name": "wiki", "input": {"q": 1}},
        {"type": "mcp_tool_result", "tool_use_id": "m", "content": [text("Found")]},
        text("Here."),
    ]
    assert translate(messages=[{"role": "assistant", "content": blocks}]).prompt.messages == (
        Message(role="assistant", content="Looking.", tool_calls=(ToolCall(id="m", name="find", arguments='{"q":1}'),)),
        Message(role="tool", content="Found", tool_call_id="m"),
        Message(role="assistant", content="Here."),
    )


def test_system_messages_change_the_effort_and_the_tools_and_may_expire(translate):
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}}
    messages = [
        {"role": "system", "content": "Once", "clear_at": "next_user_message"},
        {"role": "system", "output_config": {"effort": "max"}},
        *HELLO,
        {"role": "system", "content": [text("Now"), removal], "clear_at": "next_user_message"},
    ]
    prompt = translate(messages=messages, tools=TOOLS, output_config={"effort": "low"}).prompt
    assert [message.content for message in prompt.messages] == ["Hi", "Now"]
    assert (prompt.effort, prompt.tools, prompt.thinking) == ("max", (), False)
    assert not translate(thinking={"type": "adaptive"}, output_config={"effort": "disabled"}).prompt.thinking


def test_deferred_tools_are_shown_once_where_they_are_named(translate):
    late, added, defined = (Tool(name=name, parameters={}, deferred=True) for name in ("late", "added", "defined"))
    tools = [{"name": name, "input_schema": {}, "defer_loading": True} for name in ("late", "added")]
    found = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "tool_reference", "tool_name": "late"}]}
    definition = {"type": "tool_definition", "definition": {"name": "defined", "input_schema": {}}}
    additions = [{"type": "tool_addition", "tool": tool} for tool in ({"name": "added"}, definition)]
    messages = [{"role": "user", "content": [found, found]}, {"role": "system", "content": additions}]
    prompt = translate(tools=[*tools, {"type": "web_search_20250305", "name": "web_search"}], messages=messages).prompt
    assert prompt.tools == (late, added, defined)
    assert [(message.content, message.loaded_tools) for message in prompt.messages] == [
        ("", (late,)),
        ("late", ()),
        ("", (added, defined)),
    ]


def test_nothing_is_deferred_to_a_search_that_cannot_run(translate):
    tools = [{"type": "tool_search_tool_regex_20251119", "name": "search"}, TOOLS[0] | {"defer_loading": True}]
    assert translate(tools=tools).prompt.tools == (Tool(name="weather", parameters=WEATHER),)


def test_options(translate):
    assert (translate().prompt.thinking, translate(thinking={"type": "disabled"}).prompt.thinking) == (False, False)
    prompt = translate(
        thinking={"type": "enabled", "budget_tokens": 1024},
        output_config={"effort": "max", "format": {"type": "json_schema", "schema": WEATHER}},
        tools=TOOLS,
        tool_choice={"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
    ).prompt
    assert (prompt.thinking, prompt.effort, prompt.response_format) == (True, "max", ResponseFormat(WEATHER))
    assert (prompt.tool_choice, prompt.forced_tool, prompt.parallel_tool_calls) == ("required", "weather", False)
    assert translate(tools=TOOLS, tool_choice={"type": "any"}).prompt.tool_choice == "required"


def test_a_last_assistant_turn_is_continued(translate):
    assert translate(messages=[*HELLO, {"role": "assistant", "content": "The answer is"}]).prompt.continue_final_message
    assert not translate().prompt.continue_final_message
