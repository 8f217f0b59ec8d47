"""The requests in cases/, each modelled on a public report, through the real front end with V4's chat format."""

import json
import socket
from pathlib import Path

import httpx
import pytest

from ktlite.launch.http import HttpServer
from tests.ktlite.family.chat.checkpoints import small_v4, vocab_size
from tests.ktlite.frontend.sampler import Sampler
from tests.ktlite.frontend.scripted_engine import scripted_server

CASES = Path(__file__).parent / "cases"
ROUTES = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
CONTEXT = 4096


class Served:
    def __init__(self, folder, http, engine):
        self.sampler = Sampler(folder)
        self.http = http
        self.engine = engine

    def post(self, case, **changes):
        body = json.loads((CASES / f"{case}.json").read_text())
        return self.http.post(ROUTES[case.partition("-")[0]], json=body | changes)

    def generate(self, case, **changes):
        response = self.post(case, **changes)
        assert response.status_code == 200, response.text
        return self.engine.requests[-1]

    def prompt(self, case, **changes):
        return self.sampler.tokenizer.decode(self.generate(case, **changes).prompt)

    def permitted(self, case, *answers):
        generate = self.generate(case)
        return [answer for answer in answers if self.sampler.follows(generate, f"Hm.</think>{answer}")]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = small_v4(tmp_path_factory.mktemp("model"))
    with (
        scripted_server(folder, lambda generate: [], vocab_size(folder), max_model_len=CONTEXT) as (url, engine),
        httpx.Client(base_url=url, trust_env=False, timeout=120) as http,
    ):
        yield Served(folder, http, engine)


def test_an_agents_task_is_in_the_prompt(served):
    prompt = served.prompt("responses-agent-message")
    assert "Count the files under docs/." in prompt and "omitted" not in prompt


def test_a_prefix_is_continued(served):
    assert served.prompt("chat-prefix").endswith("rivers.<｜Assistant｜><think></think>1. The")


@pytest.mark.parametrize("case", ["chat-thinking-part", "chat-think-tags"])
def test_returned_reasoning_is_the_turns_reasoning(served, case):
    assert "<｜Assistant｜></think>Pear.<" in served.prompt(case)  # V4 is shown old reasoning only with tools
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert "<｜Assistant｜><think>A common one.</think>Pear.<" in served.prompt(case, tools=tools)


def test_a_request_for_only_a_hosted_search_is_refused(served):
    response = served.post("messages-hosted-search")
    assert response.status_code == 400 and "cannot search" in response.json()["error"]["message"]


def test_a_json_objects_schema_is_shown_and_enforced(served):
    assert '"city"' in served.prompt("chat-json-object-schema")
    assert served.permitted("chat-json-object-schema", '{"city": "Ulm"}', '{"town": "Ulm"}') == ['{"city": "Ulm"}']


def test_a_choice_is_enforced(served):
    assert served.permitted("chat-guided-choice", "yes", "no", "Yes", "no.") == ["yes", "no"]


def test_thinking_is_switched_off(served):
    assert served.prompt("chat-enable-thinking").endswith("<｜Assistant｜></think>")


def test_minus_one_is_no_limit(served):
    generate = served.generate("chat-no-limit")
    assert len(generate.prompt) + generate.max_tokens == CONTEXT


def test_a_whole_float_is_an_integer(served):
    assert served.generate("chat-whole-float").sampling.top_k == 20
    assert served.post("chat-whole-float", top_k=20.5).status_code == 400


def test_a_records_schema_is_enforced(served):
    good = '{"rivers": {"Ulm": "Danube"}}'
    assert served.permitted("chat-record-schema", good, '{"rivers": {"Ulm": 1}}') == [good]


def test_the_rest_of_a_schema_with_a_lookahead_is_enforced(served):
    good = '{"email": "a@b.org"}'
    assert served.permitted("chat-lookahead-schema", good, '{"email": "nobody"}', "{}") == [good]


def test_an_offer_of_http2_keeps_the_body(http):
    with socket.create_connection((http.base_url.host, http.base_url.port), timeout=20) as connection:
        connection.sendall((CASES / "h2c-upgrade.http").read_bytes())
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")
    assert HttpServer(None).config.http == "h11"  # and not httptools, were that installed
