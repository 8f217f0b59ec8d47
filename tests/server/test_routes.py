import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ktlite.server.backend import Health
from ktlite.server.dialects.messages_request import MessagesPrompt
from tests.server.live_server import wait_until
from tests.server.traffic import BODIES, HELLO


def test_models(openai_sdk):
    (model,) = openai_sdk.models.list().data
    assert (model.id, model.owned_by, model.root, model.max_model_len) == ("tiny", "ktlite", "org/tiny", 131072)
    assert openai_sdk.models.retrieve("org/other") == model


def test_tokenize_and_back(http):
    assert http.post("/tokenize", json={"prompt": "é"}).json()["tokens"] == [0, 195, 169]
    reply = http.post("/tokenize", json={"prompt": "é", "add_special_tokens": False}).json()
    assert (reply["tokens"], reply["count"]) == ([195, 169], 2)
    assert http.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {"prompt": "é"}
    assert http.post("/tokenize", json={"messages": HELLO}).json()["tokens"] == list(b"Hi")


@pytest.mark.parametrize(
    ("path", "body"),
    [("/tokenize", {}), ("/tokenize", {"prompt": "a", "messages": HELLO}), ("/detokenize", {"tokens": [256]})],
)
def test_token_refusals(http, path, body):
    assert http.post(path, json=body).status_code == 400


def test_counting_takes_a_place_in_the_queue(serve, backend, monkeypatch):
    counting = threading.Event()
    release = threading.Event()

    async def tokenize(prompt):
        counting.set()
        await asyncio.to_thread(release.wait, 20)
        return []

    monkeypatch.setattr(backend, "tokenize", tokenize)
    http = serve(max_queue=1)
    others = {"/tokenize": {"prompt": "a"}, "/detokenize": {"tokens": []}}
    with ThreadPoolExecutor() as threads:
        first = threads.submit(http.post, "/tokenize", json={"prompt": "a"})
        wait_until(counting.is_set)
        for path, body in (BODIES | others | {"/v1/messages/count_tokens": {"messages": HELLO}}).items():
            assert http.post(path, json=body).status_code == 429
        release.set()
    assert first.result().status_code == http.post("/tokenize", json={"prompt": "a"}).status_code == 200


def test_the_server_answers_while_a_body_is_being_read(http, monkeypatch):
    health = []
    translate = MessagesPrompt.conversation

    def slowly(body):
        health.append(http.get("/health").status_code)
        return translate(body)

    monkeypatch.setattr(MessagesPrompt, "conversation", slowly)
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        assert http.post(path, json={"messages": HELLO}).status_code == 200
    assert health == [200, 200]


@pytest.mark.parametrize("state", ["loading", "dead"])
def test_only_status_routes_answer_without_an_engine(http, backend, state):
    assert http.get("/health").status_code == 200
    backend.state = Health(state, "the reason")
    health = http.get("/health")
    assert (health.status_code, health.json()) == (503, {"status": state, "detail": "the reason"})
    assert http.get("/v1/models").status_code == http.get("/metrics").status_code == 200
    others = {"/tokenize": {"prompt": "a"}, "/detokenize": {"tokens": []}}
    for path, body in (BODIES | others | {"/v1/messages/count_tokens": {"messages": HELLO}}).items():
        response = http.post(path, json=body | {"stream": True})
        assert (response.status_code, "retry-after" in response.headers) == (503, True)
        assert "the reason" in response.json()["error"]["message"]
