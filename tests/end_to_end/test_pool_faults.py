"""A pool that dies or freezes is replaced, and no request notices."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints import random_ids
from tests.end_to_end.replies import events_in
from tests.end_to_end.servers import serving

REQUEST = {"prompt": random_ids(200), "max_tokens": 20, "temperature": 1, "seed": 1, "ignore_eos": True}
REQUEST |= {"cache_prompt": False, "stream": True, "return_token_ids": True}
NOTICED_WITHIN_S = 5
# Only decode depends on the dispatch.
PHASES = [("zmq", "decode"), ("doorbell", "decode"), ("doorbell", "prefill"), ("doorbell", "idle")]


@pytest.fixture(scope="module")
def server(request, tiny_flags):
    with serving(*tiny_flags, "--dispatch", request.param, "--prefill-chunk", 32) as server:
        yield server


@pytest.fixture(scope="module")
def quiet_tokens(server):
    with server.http() as http:
        return http.post("/v1/completions", json=REQUEST | {"stream": False}).json()["choices"][0]["token_ids"]


@pytest.mark.parametrize(("server", "phase"), PHASES, indirect=["server"], scope="module")
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_requests_finish_with_the_right_tokens(server, quiet_tokens, phase, fault):
    (pool,) = server.pools
    replaced, tokens, notices = rf"pool 0 \(pid {pool.pid}\) .*; starting another", [], []

    def strike(when):
        if when == phase:
            pool.send_signal(fault)
            notices.append(watcher.submit(server.wait_for, replaced, NOTICED_WITHIN_S))

    with ThreadPoolExecutor(1) as watcher, server.http() as http:
        strike("idle")
        if notices:
            notices[0].result()  # with no request to prompt it
        with http.stream("POST", "/v1/completions", json=REQUEST) as response:
            server.wait_for(f"{response.headers['x-request-id']}: 200 prompt tokens, 0 cached")
            strike("prefill")
            for event in events_in(response.iter_lines()):
                for token in [] if event == "[DONE]" else event["choices"][0].get("token_ids") or []:
                    tokens.append(token)
                    if len(tokens) == 3:
                        strike("decode")
        assert not pool.is_running()  # so the request did run into the fault
        assert tokens == quiet_tokens and notices[0].result()
        assert http.get("/health").status_code == 200
    assert server.log.count("Loading experts") == 1 and "Traceback" not in server.log
