import itertools
import json
import socket
import threading
from contextlib import contextmanager

import anthropic
import pytest

from tests.server.live_server import wait_until
from tests.server.scripted_backend import ANSWER, call, finish, say
from tests.server.traffic import BODIES, HELLO


@contextmanager
def unread_request(http, path, **fields):
    body = json.dumps(BODIES[path] | fields)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        yield


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens", [0, 2])
def test_hanging_up_aborts(http, backend, path, stream, tokens):
    backend.script = [*say(*"ab"[:tokens]), threading.Event()]
    with unread_request(http, path, stream=stream):
        wait_until(lambda: backend.open_streams == 1 and backend.played == tokens)
    wait_until(lambda: backend.open_streams == 0)


@pytest.mark.parametrize(
    ("path", "fields", "sign"),
    [
        ("/v1/chat/completions", {}, ": keep-alive"),
        ("/v1/completions", {}, ": keep-alive"),
        ("/v1/responses", {}, "event: response.in_progress"),
        ("/v1/messages", {"thinking": {"type": "adaptive"}}, '{"type":"thinking_delta","thinking":""}'),
        ("/v1/messages", {}, '{"type":"text_delta","text":""}'),
    ],
)
def test_each_dialect_has_its_keep_alive(serve, backend, path, fields, sign):
    prefill = threading.Event()
    backend.script = [prefill, *ANSWER]
    with serve(keep_alive_seconds=0.01).stream("POST", path, json=BODIES[path] | fields | {"stream": True}) as response:
        lines, early = response.iter_lines(), ""
        while early.count(sign) < 3:
            early += next(lines)
        assert "choices" not in early
        prefill.set()
        assert "is ✓" in "".join(lines)


def test_keep_alives_leave_a_message_intact(serve, backend):
    pauses = [threading.Event() for _ in range(3)]
    first, second = call("a", "f", '{"x": 1}'), call("b", "f", "{}")
    backend.script = [pauses[0], *say("Hi"), pauses[1], *first, pauses[2], *second, *finish("tool_calls")]
    with (
        anthropic.Anthropic(base_url=str(serve(keep_alive_seconds=0.01).base_url), api_key="any") as sdk,
        sdk.messages.stream(model="m", max_tokens=9, messages=HELLO) as stream,
    ):
        for event in stream:
            if event.type == "content_block_delta" and "" in event.delta.to_dict().values():
                pauses[{0: 0, 1: 1}.get(backend.played, 2)].set()
        text, *calls = stream.get_final_message().content
    assert (text.text, [call.input for call in calls]) == ("Hi", [{"x": 1}, {}])


def test_a_client_that_stops_reading_is_dropped_and_delays_nobody(serve, backend):
    http = serve(keep_alive_seconds=0.01, stall_seconds=0.5)
    backend.script = itertools.repeat(*say("a" * 2**16))
    with unread_request(http, "/v1/completions", stream=True):
        wait_until(lambda: backend.played > 0)
        backend.script = ANSWER
        assert http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 200
        wait_until(lambda: backend.open_streams == 0)
    assert backend.played < 1000  # what the socket's buffers hold


def test_the_queue_is_bounded_and_frees_its_places(serve, backend):
    http = serve(max_queue=2)
    backend.script = [threading.Event()]
    with unread_request(http, "/v1/chat/completions", n=2):
        wait_until(lambda: backend.open_streams == 2)
        refusal = http.post("/v1/messages", json={"messages": HELLO})
        assert (refusal.status_code, refusal.json()["error"]["type"]) == (429, "rate_limit_error")
        assert http.get("/health").status_code == 200
    backend.script = ANSWER
    wait_until(lambda: http.post("/v1/completions", json={"prompt": "Hi", "n": 2}).status_code == 200)
    assert http.post("/v1/completions", json={"prompt": "a" * 140000, "n": 2}).status_code == 400
    assert http.post("/v1/completions", json={"prompt": "Hi", "n": 2}).status_code == 200
    assert http.post("/v1/completions", json={"prompt": "Hi", "n": 3}).status_code == 400
