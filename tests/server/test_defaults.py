import pytest

from ktlite.config import load_config
from ktlite.launch.defaults import request_defaults
from ktlite.server.backend import Sampling
from tests.server.traffic import BODIES

CHATS = [path for path in BODIES if path != "/v1/completions"]


@pytest.fixture
def serve_with(serve):
    return lambda **flags: serve(defaults=request_defaults(load_config(None, **flags)))


@pytest.mark.parametrize("path", BODIES)
def test_a_request_overrides_each_default_by_itself(serve_with, backend, path):
    http = serve_with(temperature="0.6", top_p="50%", top_k="-1", presence_penalty="1.5", max_tokens="2K")
    http.post(path, json=BODIES[path]).raise_for_status()
    http.post(path, json=BODIES[path] | {"temperature": 0, "presence_penalty": 0, "max_tokens": 5}).raise_for_status()
    assert [(request.sampling, request.max_tokens) for request in backend.requests] == [
        (Sampling(temperature=0.6, top_p=0.5, top_k=0, presence_penalty=1.5), 2048),
        (Sampling(temperature=0, top_p=0.5, top_k=0, presence_penalty=0), 5),
    ]


def test_min_tokens_outranks_a_default_length_but_not_the_requests_own(serve_with, backend):
    path = "/v1/completions"
    http = serve_with(max_tokens=20)
    for fields in ({"min_tokens": 5}, {"min_tokens": 40}, {"min_tokens": 40, "max_tokens": 30}):
        http.post(path, json={"prompt": "Hi", **fields}).raise_for_status()
    serve_with().post(path, json={"prompt": "Hi", "min_tokens": 40}).raise_for_status()  # the API's default is 16
    assert [request.max_tokens for request in backend.requests] == [20, 40, 30, 40]


@pytest.mark.parametrize("path", CHATS)
def test_reasoning(serve_with, backend, path):
    def outcome(http, **fields):
        http.post(path, json=BODIES[path] | fields).raise_for_status()
        return backend.prompt.thinking, backend.prompt.effort, backend.prompt.reasoning_budget

    off = serve_with(reasoning=False, reasoning_effort="xhigh")
    assert outcome(off) == (False, "high", 0)
    assert outcome(off, thinking={"type": "enabled"}) == (True, "high", None)
    on = serve_with(reasoning="on", reasoning_effort="60")
    assert outcome(on) == (True, 60, None)
    assert outcome(on, reasoning_effort="low") == (True, "low", None)
    assert outcome(on, reasoning_effort="none")[0] is False
    assert outcome(serve_with(reasoning_effort="max")) == (False if path == "/v1/messages" else None, "max", None)


@pytest.mark.parametrize("path", ["/v1/messages/count_tokens", "/tokenize"])
def test_a_count_is_of_the_prompt_that_would_run(serve_with, backend, monkeypatch, path):
    async def tokenize(prompt):
        return [7] * (prompt.effort if prompt.thinking else 1)

    monkeypatch.setattr(backend, "tokenize", tokenize)
    counted = serve_with(reasoning="on", reasoning_effort=9).post(path, json=BODIES["/v1/messages"]).json()
    assert counted.get("input_tokens", counted.get("count")) == 9
