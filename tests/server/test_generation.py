"""What a reply says of its own speed, to its client and in the log."""

import logging
import re
import threading

import pytest

from ktlite.server.backend import BackendError, Finish, Timing
from tests.server.live_server import wait_until
from tests.server.scripted_backend import USAGE, finish, say
from tests.server.test_exchange import unread_request
from tests.server.test_metrics import samples
from tests.server.traffic import BODIES, frames

TIMED = [*say("a"), Finish(reason="stop", usage=USAGE, timing=Timing(queue_s=1.5, prefill_s=0.5, decode_s=0.25))]
TIMINGS = {
    "cache_n": 60,
    "prompt_n": 40,
    "prompt_ms": 500,
    "prompt_per_token_ms": 12.5,
    "prompt_per_second": 80,
    "predicted_n": 7,
    "predicted_ms": 250,
    "predicted_per_token_ms": 1000 / 24,
    "predicted_per_second": 24,
}


@pytest.mark.parametrize("path", BODIES)
def test_timings_come_whole_and_streamed(http, backend, path):
    backend.script = TIMED
    assert http.post(path, json=BODIES[path]).json()["timings"] == TIMINGS
    streamed = [frame.get("response", frame).get("timings") for frame in frames(http, path) if frame != "[DONE]"]
    assert list(filter(None, streamed)) == [TIMINGS]


def test_one_line_in_the_log(http, backend, caplog):
    backend.script = TIMED
    with caplog.at_level(logging.INFO, "ktlite"):
        http.post("/v1/completions", json={"prompt": "Hi"})
    (line,) = caplog.messages
    for part in ("queued 1.50 s", "100 prompt tokens (60 cached) at 80 tok/s", "first token after", "7 new at 24.0"):
        assert part in line


UNFINISHED = {  # by the tokens sent
    0: "100 prompt tokens, no first token",
    3: r"queued 1.50 s, 100 prompt tokens \(60 cached\) at 80 tok/s, first token after \S+ s, 3 new at \S+ tok/s",
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens", UNFINISHED)
def test_an_aborted_reply_logs_its_timings(http, backend, caplog, stream, tokens):
    backend.script = [*say(*"a" * tokens), threading.Event()]
    with caplog.at_level(logging.INFO, "ktlite"):
        with unread_request(http, "/v1/messages", stream=stream):
            wait_until(lambda: backend.open_streams == 1 and backend.played == tokens)
        wait_until(lambda: caplog.messages)
    (line,) = caplog.messages
    assert re.fullmatch(rf"msg_\w+: {UNFINISHED[tokens]}, aborted after \S+ s", line)


@pytest.mark.parametrize("tokens", UNFINISHED)
def test_a_failed_reply_logs_its_timings(http, backend, caplog, tokens):
    backend.script = [*say(*"a" * tokens), BackendError("no logits")]
    http.post("/v1/messages", json=BODIES["/v1/messages"])
    assert re.fullmatch(rf"msg_\w+: {UNFINISHED[tokens]}, failed after \S+ s: no logits", caplog.messages[0])


def test_a_loop_is_logged_and_counted_and_goes_on(serve, backend, caplog):
    http = serve()
    backend.script = [*say(*"a" * 700), *finish()]
    reply = http.post("/v1/completions", json={"prompt": "Hi"}).json()
    assert reply["choices"][0]["text"] == "a" * 700
    assert f"{reply['id']} is in a loop" in caplog.text
    assert samples(http)["ktlite_looping_replies_total",] == 1


def test_refusals_are_logged_on_one_line_and_counted(serve, caplog):
    http = serve(api_key="key")
    assert http.post("/v1/messages", json={}).status_code == 401
    assert http.post("/v1/completions", json={"prompt": 1}, headers={"x-api-key": "key"}).status_code == 400
    assert http.get("/a%0Aforged line", headers={"x-api-key": "key"}).status_code == 404
    assert len(caplog.messages) == 3 and not any("\n" in line for line in caplog.messages)
    assert "'/v1/completions' with 400" in caplog.messages[1] and "prompt" in caplog.messages[1]
    assert [samples(http)["ktlite_refused_requests_total", status] for status in ("400", "401", "404")] == [1, 1, 1]
