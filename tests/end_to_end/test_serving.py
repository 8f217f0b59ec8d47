"""Two servers on one machine: a plain one behind a key, and one with a single lane and a single process."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error

from tests.checkpoints import random_ids
from tests.end_to_end.replies import APIS, conversation
from tests.end_to_end.servers import serving

KEY = {"Authorization": "Bearer sesame"}
BOUNDED = settings(
    max_examples=5,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(scope="module")
def servers(tiny_flags, tmp_path_factory):
    (key := tmp_path_factory.mktemp("key") / "key").write_text("sesame\n")
    deep = tmp_path_factory.mktemp("too-long-for-a-socket" * 5)
    with (
        serving(*tiny_flags, "--api-key-file", key, "--max-model-len", 128, TMPDIR=deep) as plain,
        serving(*tiny_flags, "--in-process", "--max-num-seqs", 1) as single,
    ):
        assert plain.url != single.url
        yield plain, single
    assert (plain.process.returncode, single.process.returncode) == (0, 0)


def complete(server, seed):
    request = {"prompt": random_ids(20, seed), "max_tokens": 6, "temperature": 0, "return_token_ids": True}
    with server.http(headers=KEY) as http:
        return http.post("/v1/completions", json=request | {"ignore_eos": True}).json()["choices"][0]["token_ids"]


def test_a_single_lane_serves_a_queue_with_the_same_answers(servers):
    with ThreadPoolExecutor(12) as clients:
        batched, queued = [clients.map(complete, [server] * 6, range(6)) for server in servers]
        answers = list(batched)
        assert answers == list(queued) and len({tuple(answer) for answer in answers}) == 6


def test_in_process_starts_no_other_python(servers):
    assert [sum("python" in each.exe() for each in server.family()) for server in servers] == [3, 1]


def test_sleep_is_behind_the_key_and_any_request_ends_it(servers):
    def state():
        health = http.get("/health")
        assert (health.status_code, health.json()["status"]) == (200, "ready")
        return "asleep" in health.json()["detail"], "ktlite_asleep 1.0" in http.get("/metrics").text

    answer = complete(servers[0], 0)
    with servers[0].http() as http:
        assert [http.post(path).status_code for path in ("/sleep", "/wake_up")] == [401, 401]
        assert http.post("/sleep", headers=KEY).json() == {"asleep": True} and state() == (True, True)
        assert http.post("/wake_up", headers=KEY).json() == {"asleep": False} and state() == (False, False)
        assert http.post("/sleep", headers=KEY).status_code == 200
        assert complete(servers[0], 0) == answer and state() == (False, False)


def test_the_key_is_required(servers):
    with servers[0].http() as http:
        assert [http.get("/v1/models", headers=headers).status_code for headers in ({}, KEY)] == [401, 200]


def test_a_client_that_stops_reading_does_not_hold_the_only_lane(servers):
    single = servers[1]
    # Each choice echoes about 100 kB of alternatives before its tokens, and small segments keep the buffers small.
    request = {"prompt": random_ids(120), "max_tokens": 4, "echo": True, "logprobs": 20, "n": 4, "stream": True}
    body = json.dumps(request)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        stalled.connect(("127.0.0.1", int(single.url.rpartition(":")[2])))
        stalled.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        last = single.wait_for(r"scheduler: (\S+-3): 120 prompt tokens", 60)[1]
        assert len(complete(single, 0)) == 6
        assert f"server: {last}" not in single.log  # its reply is still waiting to be read
    single.wait_for(f"server: {last}", 30)


def test_the_log_has_names_and_request_ids_but_no_secret(servers):
    plain = servers[0]
    with plain.http(headers=KEY) as http:
        for api in APIS:
            name = http.post(api, json=conversation(api, "My diary", 2)).headers["x-request-id"]
            assert f"INFO scheduler: {name}: " in plain.log and f"INFO server: {name}: " in plain.log
            assert http.post(api, json=conversation(api, "My diary" * 99, 2)).status_code == 400
            assert http.post(api, json=conversation(api, "Hi", "My diary")).status_code == 400
    assert "diary" not in plain.log and "sesame" not in plain.log
    for line in plain.log.splitlines():
        assert re.match(r"[\d-]+ [\d:,]+ [A-Z]+ (server|scheduler|pool\d+): ", line)


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_schemathesis_finds_no_server_error(servers, mode):
    plain, statuses = servers[0], set()
    schema = schemathesis.openapi.from_url(f"{plain.url}/openapi.json", headers=KEY)
    for path in (path for path, each in schema.raw_schema["paths"].items() if "requestBody" in each.get("post", {})):

        @BOUNDED
        @given(schema[path]["POST"].as_strategy(generation_mode=mode))
        def check(case):
            if mode == schemathesis.GenerationMode.POSITIVE:  # or many choices would each fill the context
                case.body |= dict.fromkeys(["max_tokens", "max_completion_tokens", "max_output_tokens"], 1)
            statuses.add(case.call_and_validate(headers=KEY, checks=[not_a_server_error], timeout=120).status_code)

        check()
    assert 400 in statuses and 401 not in statuses and "Traceback" not in plain.log


def test_a_schema_that_admits_no_reply_is_refused(servers):
    looping = {"type": "json_schema", "json_schema": {"name": "loop", "schema": {"$ref": "#"}}}
    request = {"messages": [{"role": "user", "content": "hi"}], "reasoning_effort": "none", "response_format": looping}
    with servers[1].http() as http:
        response = http.post("/v1/chat/completions", json=request)
    assert response.status_code == 400 and "grammar cannot be followed" in response.json()["error"]["message"]


def test_a_sleep_lets_a_reply_finish(servers):
    """It comes last, so that the fixture sees a sleeping server end well."""
    request = {"prompt": random_ids(5), "max_tokens": 30, "ignore_eos": True, "stream": True}
    with servers[0].http(headers=KEY) as http, http.stream("POST", "/v1/completions", json=request) as stream:
        lines = stream.iter_lines()
        next(lines)
        assert http.post("/sleep").status_code == 200
        assert '"finish_reason":"length"' in "".join(lines)
