"""The real SDKs, server and front end, with calls that are streamed, cut or broken."""

import json

import anthropic
import openai
import pytest
from anthropic import beta_tool

from ktlite.messages import Output, Outputs
from ktlite.server import ServerSettings
from tests.ktlite.family.chat.checkpoints import small_v4, spelt_out, tokenizer_of, vocab_size
from tests.ktlite.frontend.conversations import schema
from tests.ktlite.frontend.scripted_engine import Unfinished, scripted_server
from tests.ktlite.models.deepseek_v4.test_dsml_reader import CLOSE, OPEN, invoke, parameter

STRING = {"type": "string"}
SAVE = schema(["path"], path=STRING, text=STRING)
ARGUMENTS = {"path": "a.py", "text": 'say("é")\nThe end.'}
CALL = invoke("save", *map(parameter, ARGUMENTS, ARGUMENTS.values()))
HALF = CALL[: CALL.index(" end.")]  # a lenient parser finds all that the tool requires in it
REST = CALL.removeprefix(HALF) + CLOSE
ASK = [{"role": "user", "content": "Save it."}]
CHAT = {
    "model": "m",
    "messages": ASK,
    "tools": [{"type": "function", "function": {"name": "save", "parameters": SAVE}}],
}
MESSAGES = {"model": "m", "messages": ASK, "max_tokens": 999, "tools": [{"name": "save", "input_schema": SAVE}]}
RESPONSES = {"model": "m", "input": ASK, "tools": [{"type": "function", "name": "save", "parameters": SAVE}]}


class Model:
    def __init__(self, folder, url, engine):
        self.tokenizer = tokenizer_of(folder)
        self.engine = engine
        options = {"api_key": "any", "max_retries": 0, "timeout": 30, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=url, **options)

    def says(self, markup, finish="stop"):
        """With no `finish`, the reply waits for `goes_on`."""
        tokens = self.tokenizer.encode_raw(f"</think>Sure.{OPEN}{markup}")
        self.engine.script = lambda request: tokens if finish == "stop" else Unfinished(tokens, finish)

    def goes_on(self, markup):
        request = self.engine.requests[-1]
        tokens = [*spelt_out(self.tokenizer, markup), request.stop_tokens[0]]
        self.engine.send(Outputs([Output(id=request.id, tokens=tokens, finish="stop")]))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = small_v4(tmp_path_factory.mktemp("v4"))
    with scripted_server(folder, None, vocab_size(folder), ServerSettings(keep_alive_seconds=0.01)) as (url, engine):
        model = Model(folder, url, engine)
        with model.openai, model.anthropic:
            yield model


def read_while_sampled(model, pieces, rest=REST):
    """The model goes on only when the client has seen its last word."""
    seen = ""
    for piece in pieces:
        seen += piece
        if rest and seen.endswith("The"):
            model.goes_on(rest)
            rest = ""
    return seen


def test_arguments_arrive_while_they_are_sampled(model):
    model.says(invoke("save", parameter("path", "b")) + HALF, finish=None)
    calls = [{"path": "b"}, ARGUMENTS]
    texts = [json.dumps(call, ensure_ascii=False) for call in calls]

    with model.openai.chat.completions.stream(**CHAT) as stream:
        pieces = (event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta")
        assert read_while_sampled(model, pieces) == "".join(texts)
        (choice,) = stream.get_final_completion().choices
    assert ([call.function.arguments for call in choice.message.tool_calls], choice.finish_reason) == (
        texts,
        "tool_calls",
    )

    with model.anthropic.messages.stream(**MESSAGES) as stream:
        pieces = (event.partial_json for event in stream if event.type == "input_json")
        assert read_while_sampled(model, pieces) == "".join(texts)
        message = stream.get_final_message()
    assert ([block.input for block in message.content[-2:]], message.stop_reason) == (calls, "tool_use")

    with model.openai.responses.stream(**RESPONSES) as stream:
        pieces = (event.delta for event in stream if event.type == "response.function_call_arguments.delta")
        assert read_while_sampled(model, pieces) == "".join(texts)
        assert [item.arguments for item in stream.get_final_response().output[-2:]] == texts


def test_a_custom_tools_input_arrives_as_plain_text(model):
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "patch"}]}]
    call = invoke("files__patch", parameter("input", ARGUMENTS["text"] + "\n"))
    half, _, rest = call.partition(" end.")
    model.says(half, finish=None)
    with model.openai.responses.stream(**RESPONSES | {"tools": tools}) as stream:
        pieces = (event.delta for event in stream if event.type == "response.custom_tool_call_input.delta")
        assert read_while_sampled(model, pieces, f" end.{rest}{CLOSE}") == ARGUMENTS["text"] + "\n"
        item = stream.get_final_response().output[-1]
    assert (item.namespace, item.name, item.input) == ("files", "patch", ARGUMENTS["text"] + "\n")

    model.says(half, finish="length")
    with model.openai.responses.stream(**RESPONSES | {"tools": tools}) as stream:
        item = stream.get_final_response().output[-2]
    assert (item.type, item.status, item.input) == ("custom_tool_call", "incomplete", "")


def test_the_next_turn_extends_a_reply_with_text_on_both_sides_of_its_call(model):
    model.says(f"{CALL}{CLOSE}\nDone.")
    with model.anthropic.messages.stream(**MESSAGES) as stream:
        blocks = [block.model_dump(exclude_none=True) for block in stream.get_final_message().content]
    first = model.engine.requests[-1]
    result = {"type": "tool_result", "tool_use_id": blocks[-2]["id"], "content": "Saved."}
    turns = [*ASK, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    model.anthropic.messages.create(**MESSAGES | {"messages": turns})
    history = first.prompt + model.engine.replies[first.id]
    assert model.engine.requests[-1].prompt[: len(history)] == history


BROKEN = CALL.replace('"text"', '"path"')
UNRUNNABLE = {
    "output limit": (HALF, "length", {}),
    "stop token": (HALF, "stop", {}),
    "stop string": (f"{CALL}{CLOSE}\nDone.", "stop", {"stop": ["Done"]}),
    "broken": (BROKEN + CLOSE, "stop", {}),
    "broken, then whole": (BROKEN + invoke("save", parameter("path", "b")) + CLOSE, "stop", {}),
}
each_unrunnable = pytest.mark.parametrize(("markup", "finish", "fields"), UNRUNNABLE.values(), ids=UNRUNNABLE)


def assert_spoilt(arguments):
    """Also for a client that closes the JSON itself."""
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)
    closed = json.loads(arguments + "}")
    assert closed.pop("incomplete_call") and set(closed.values()) == {None}


@each_unrunnable
def test_half_a_call_in_chat_completions(model, markup, finish, fields):
    model.says(markup, finish)
    (whole,) = model.openai.chat.completions.create(**CHAT, **fields).choices
    with model.openai.chat.completions.stream(**CHAT, **fields) as stream:
        (streamed,) = stream.until_done().current_completion_snapshot.choices
    half, *others = [call.function.arguments for call in streamed.message.tool_calls]
    assert_spoilt(half)
    assert others == [call.function.arguments for call in whole.message.tool_calls or ()]
    assert (streamed.message.content, streamed.finish_reason) == (whole.message.content, whole.finish_reason)


@each_unrunnable
def test_half_a_call_in_messages(model, markup, finish, fields):
    ran = []

    @beta_tool
    def save(path: str | None = None, text: str | None = None, incomplete_call: str = "") -> str:
        """Takes anything."""
        ran.append(incomplete_call or path)
        return "Saved."

    model.says(markup, finish)
    asked = MESSAGES | {"tools": [save], "stop_sequences": fields.get("stop", [])}
    for stream in model.anthropic.beta.messages.tool_runner(
        **asked, stream=True, run_tools_eagerly=True, max_iterations=2
    ):
        stopped = [event.content_block for event in stream if event.type == "content_block_stop"]
        message = stream.get_final_message()
    half = next(block for block in message.content if block.type == "tool_use")
    assert (ran, half.input["path"]) == ([], None)
    assert half.id not in [block.id for block in stopped if block.type == "tool_use"]
    assert (message.stop_reason == "max_tokens") == (finish == "length")


@each_unrunnable
def test_half_a_call_in_responses(model, markup, finish, fields):
    model.says(markup, finish)
    with model.openai.responses.stream(**RESPONSES, extra_body=fields) as stream:
        done = [event.item.id for event in stream if event.type == "response.output_item.done"]
        response = stream.get_final_response()
    half = next(item for item in response.output if item.type == "function_call")
    assert_spoilt(half.arguments)
    assert half.status == "incomplete" and half.id not in done
    assert response.output_text == model.openai.responses.create(**RESPONSES, extra_body=fields).output_text


def test_an_engine_error_spoils_the_call_and_raises(model):
    model.says(HALF, finish="error")
    with model.openai.chat.completions.stream(**CHAT) as stream:
        with pytest.raises(openai.APIError):
            stream.until_done()
        assert_spoilt(stream.current_completion_snapshot.choices[0].message.tool_calls[0].function.arguments)
    with model.anthropic.messages.stream(**MESSAGES) as stream:
        with pytest.raises(anthropic.APIError):
            stream.until_done()
        assert stream.current_message_snapshot.content[-1].input["path"] is None
    with model.openai.responses.stream(**RESPONSES) as stream, pytest.raises(openai.APIError):
        stream.until_done()
