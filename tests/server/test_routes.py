import pytest

from ktlite.server.backend import Health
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
