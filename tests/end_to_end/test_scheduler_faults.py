"""Without its scheduler the server says so to everyone, and exits."""

import os
import re
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.end_to_end.replies import APIS, CHAT, MESSAGES, RESPONSES, conversation, ending_of, events_in
from tests.end_to_end.servers import serving


@pytest.mark.parametrize(
    ("fault", "cause"), [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "frozen")], ids=["killed", "frozen"]
)
def test_open_requests_get_an_error_in_their_dialect(tiny_flags, fault, cause):
    with serving(*tiny_flags) as server, server.http() as http, ExitStack() as requests, server.leaving_nothing():
        bodies = {api: conversation(api, "Hi", 999, stream=True, ignore_eos=True) for api in APIS}
        streams = {api: requests.enter_context(http.stream("POST", api, json=body)) for api, body in bodies.items()}
        for stream in streams.values():
            server.wait_for(f"scheduler: {stream.headers['x-request-id']}")
        server.scheduler.send_signal(fault)

        last = {}
        for api, stream in streams.items():
            *before, last[api] = events_in(stream.iter_lines())
            assert not any(map(ending_of, before))
        assert cause in last[CHAT]["error"]["message"] and last[CHAT]["error"]["type"] == "server_error"
        assert cause in last[MESSAGES]["error"]["message"] and last[MESSAGES]["type"] == "error"
        assert cause in last[RESPONSES]["response"]["error"]["message"] and last[RESPONSES]["type"] == "response.failed"
        health = http.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "dead") and cause in health.json()["detail"]
        assert http.post(MESSAGES, json=bodies[MESSAGES]).status_code == 503

        assert server.process.wait(30) == 1
        assert re.search(f"^Error: The scheduler was {cause}", server.log, re.MULTILINE)
        assert ("in run_engine" in server.log) == (fault == signal.SIGSTOP)  # its stack


def test_the_watchdog_names_a_stuck_stage_and_lets_a_slow_one_be(tiny_flags):
    path = os.pathsep.join([str(Path(__file__).parent / "stalls"), *sys.path])
    with serving(*tiny_flags, PYTHONPATH=path) as server, server.http() as http, server.leaving_nothing():
        request = {"max_tokens": 4, "ignore_eos": True}
        assert http.post("/v1/completions", json=request | {"prompt": [5] * 100}).status_code == 200
        stuck = http.post("/v1/completions", json=request | {"prompt": [5] * 199})
        assert stuck.status_code == 503
        assert re.fullmatch(r"The scheduler was stuck for \d+ s \(stage: decode\)\.", stuck.json()["error"]["message"])
        assert "in hanging_step" in server.log
        server.process.terminate()
        assert server.process.wait(30) == 1
