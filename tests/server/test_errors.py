import anthropic
import openai
import pytest

from ktlite.server.backend import BackendError
from tests.server.scripted_backend import say
from tests.server.traffic import BODIES, HELLO, frames

TOO_LONG = [{"role": "user", "content": "a" * 140000}]

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of /v1/completions


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_is_worded_so_that_agents_compact(http, stream):
    response = http.post("/v1/messages", json={"messages": TOO_LONG, "stream": stream})
    error = {"type": "invalid_request_error", "message": "prompt is too long: 140000 tokens > 131072 maximum"}
    assert (response.status_code, response.json()) == (400, {"type": "error", "error": error})
    message = "This model's maximum context length is 131072 tokens. However, your messages resulted in 140000 tokens."
    error = {"type": "invalid_request_error", "code": "context_length_exceeded", "message": message, "param": None}
    for path, field in (("/v1/chat/completions", "messages"), ("/v1/responses", "input")):
        response = http.post(path, json={field: TOO_LONG, "stream": stream})
        assert (response.status_code, response.json()) == (400, {"error": error})


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_raise_when_the_engine_fails_midway(openai_sdk, anthropic_sdk, backend, stream):
    backend.script = [*say(""), BackendError("the logits are not finite")]
    lenient = openai_sdk.copy(_extra_kwargs={"_strict_response_validation": False})
    for create, fields in (
        (openai_sdk.chat.completions.create, {"messages": HELLO, "n": 2}),
        (lenient.completions.create, {"prompt": "Hi"}),
        (openai_sdk.responses.create, {"input": "Hi"}),
        (anthropic_sdk.messages.create, {"messages": HELLO, "max_tokens": 9}),
    ):
        with pytest.raises((openai.APIError, anthropic.APIError), match="the logits are not finite"):
            list(create(model="m", stream=stream, **fields))


def test_a_late_failure_is_the_only_ending(http, backend):
    backend.script = [*say("a"), BackendError("broken")]
    _, error, done = frames(http, "/v1/chat/completions")
    assert (error["error"]["type"], done) == ("server_error", "[DONE]")
    assert frames(http, "/v1/messages")[-1] == {"type": "error", "error": {"type": "api_error", "message": "broken"}}
    last = frames(http, "/v1/responses")[-1]
    assert (last["type"], last["response"]["error"]["message"]) == ("response.failed", "broken")


@pytest.mark.parametrize("path", BODIES)
def test_a_stream_that_stops_without_a_finish_is_an_error(http, backend, path):
    backend.script = say("a")
    assert http.post(path, json=BODIES[path]).status_code == 500
    assert any("error" in frame for frame in frames(http, path)[-2:])


def test_a_bug_is_logged_and_not_shown(serve, backend, caplog):
    backend.script = [KeyError("private")]
    response = serve().post("/v1/messages", json={"messages": HELLO})
    assert (response.status_code, response.json()["error"]["type"]) == (500, "api_error")
    assert "private" in caplog.text and "private" not in response.text


def test_routing_errors_use_the_dialect(http):
    assert http.get("/v1/embeddings").json()["error"]["type"] == "not_found_error"
    response = http.get("/v1/messages")
    assert (response.status_code, response.headers["allow"], response.json()["type"]) == (405, "POST", "error")
