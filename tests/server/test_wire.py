import json
from contextlib import closing
from http.client import HTTPConnection

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from ktlite.server.backend import InvalidRequest
from ktlite.server.limits import (
    MAX_BODY_BYTES,
    MAX_BODY_BYTES_WITH_IMAGES,
    MAX_JSON_DEPTH,
    MAX_JSON_OBJECTS,
    MAX_JSON_VALUES,
)
from ktlite.server.wire import decode
from tests.server.traffic import BODIES

JSON = {"content-type": "application/json; charset=utf-8"}
MALFORMED = {
    "empty": b"",
    "cut short": b'{"model": "a',
    "not an object": b"[]",
    "not UTF-8": b'{"model": "\xff"}',
    "short escape": rb'{"model": "\ud83d\ud8"}',
    "NaN": b'{"temperature": NaN}',
    "infinite": b'{"temperature": 1e999}',
    "long integer": b'{"seed": ' + b"9" * 5000 + b"}",
    "deep": b'{"unknown": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
    "deep and open": b'{"unknown": ' + b"[" * 100_000,
}


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("case", MALFORMED)
def test_malformed_bodies(http, path, case):
    body = MALFORMED[case].replace(b"{", json.dumps(BODIES[path])[:-1].encode() + b",", 1)
    response = http.post(path, content=body, headers=JSON)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.sampled_from(["\ud83d", "\ude42", "🙂", "\\", "ud83d", '"']), max_size=6).map("".join))
def test_half_a_surrogate_pair_becomes_a_replacement_character(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert decode(json.dumps([text]).encode(), list[str]) == [expected]


@pytest.mark.parametrize("headers", [{}, {"content-type": "text/plain"}])
def test_the_content_type_must_be_json(http, headers):
    assert http.post("/v1/completions", content=b'{"prompt": "Hi"}', headers=headers).status_code == 415


def test_the_size_limit_holds_with_or_without_a_declared_length(http):
    largest = b'{"prompt": "Hi"}'.ljust(MAX_BODY_BYTES)
    assert http.post("/v1/completions", content=largest, headers=JSON).status_code == 200
    for content in (largest + b" ", iter([largest, b" "])):
        assert http.post("/v1/completions", content=content, headers=JSON).status_code == 413


@pytest.mark.parametrize("value", [b"0,", b"[],", b'",",'])
def test_too_many_values(value):
    with pytest.raises(InvalidRequest, match="JSON values"):
        decode(b"[" + value * MAX_JSON_VALUES + b"0]", list)


def test_a_million_content_blocks_are_refused_unparsed(http):
    body = b'{"messages": [{"role": "user", "content": [' + b"{}," * 10**6 + b"not even JSON"
    response = http.post("/v1/messages", content=body, headers=JSON)
    assert f"more than {MAX_JSON_OBJECTS} JSON objects" in response.json()["error"]["message"]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text('"\\[]{},a', max_size=12), st.integers(MAX_JSON_DEPTH - 1, MAX_JSON_DEPTH + 2))
def test_depth_is_exact_whatever_the_strings_hold(text, depth):
    value = text
    for level in range(depth):
        value = {text: value} if level % 2 else [text, value, text]
    if depth <= MAX_JSON_DEPTH:
        assert decode(json.dumps(value).encode(), object) == value
    else:
        with pytest.raises(InvalidRequest, match="nested"):
            decode(json.dumps(value).encode(), object)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages/count_tokens", "/tokenize"])
def test_only_images_may_take_a_body_past_the_limit(http, path):
    def status(part):
        body = b'{"messages": [{"role": "user", "content": [%b]}]}' % (part % (b"A" * MAX_BODY_BYTES))
        return http.post(path, content=body, headers=JSON).status_code

    assert status(b'{"type": "image", "source": {"data": "%b"}}') == 200
    assert status(b'{"type": "text", "text": "%b"}') == 413


def test_a_body_with_images_has_a_limit_too(http):
    headers = JSON | {"content-length": str(MAX_BODY_BYTES_WITH_IMAGES + 1)}
    with closing(HTTPConnection(http.base_url.host, http.base_url.port, timeout=60)) as connection:
        connection.request("POST", "/v1/messages", headers=headers)
        assert connection.getresponse().status == 413
    with pytest.raises(HTTPException, match="not counting images"):
        decode(b"," * (MAX_BODY_BYTES + 1), list)
