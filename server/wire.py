"""JSON on the wire: bodies in, with their bounds checked before any object is built, and bodies out."""

import re
from typing import Any

import msgspec
import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from ktlite.server.backend import InvalidRequest
from ktlite.server.bodies import Body, OnIgnored, to_body
from ktlite.server.limits import MAX_BODY_BYTES, MAX_JSON_DEPTH, MAX_JSON_OBJECTS, MAX_JSON_VALUES

NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
HIGH_HALF = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
LOW_HALF = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b.{6})" % (HIGH_HALF, LOW_HALF, LOW_HALF, HIGH_HALF))


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


async def read_json(request: Request, max_bytes: int) -> bytes:
    # A web page can post a form or plain text to loopback without asking first, but not JSON.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json":
        raise HTTPException(415, "send the header `Content-Type: application/json`")
    return await _read_bytes(request, max_bytes)


def check_size_without_images(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB, not counting images")


def decode(raw: bytes, body_type: type[Body], on_ignored: OnIgnored = lambda path: None) -> Body:
    return to_body(parse(raw), body_type, on_ignored)


def parse(raw: bytes) -> Any:
    _check_structure(raw)
    try:
        return _parse_mending(raw)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None


def _parse_mending(raw: bytes) -> Any:
    """JavaScript clients leave half a character behind when they truncate a text, and resend it on every later turn."""
    try:
        return msgspec.json.decode(raw)
    except msgspec.DecodeError:
        # With escaped backslashes respelt, every backslash that is left begins an escape.
        mended, count = LONE_SURROGATE.subn(rb"\\ufffd", raw.replace(b"\\\\", b"\\u005c"))
        if not count:
            raise
    return msgspec.json.decode(mended)


async def _read_bytes(request: Request, max_bytes: int) -> bytes:
    too_large = HTTPException(413, f"the body is larger than {max_bytes >> 20} MiB")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > max_bytes:
        raise too_large
    chunks = []
    size = 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size > max_bytes:
                raise too_large
            chunks.append(chunk)
    except ClientDisconnect:
        raise InvalidRequest("the connection closed before the body's end") from None
    return b"".join(chunks)


def _check_structure(raw: bytes) -> None:
    """Bound the count and nesting of values with a few passes over bytes, so that a refusal costs little."""
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, NOT_STRUCTURE), np.uint8)
    check_size_without_images(len(marks))  # base64 has no marks, and the arrays below take several bytes for each
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside strings
    objects = marks == ord("{")
    opens = objects | (marks == ord("["))
    closes = (marks == ord("}")) | (marks == ord("]"))
    if objects.sum() > MAX_JSON_OBJECTS:
        raise InvalidRequest(f"the body holds more than {MAX_JSON_OBJECTS} JSON objects")
    if max(opens.sum(), closes.sum()) + (marks == ord(",")).sum() > MAX_JSON_VALUES:
        raise InvalidRequest(f"the body holds more than {MAX_JSON_VALUES} JSON values")
    if np.where(opens[opens | closes], 1, -1).cumsum().max(initial=0) > MAX_JSON_DEPTH:
        raise InvalidRequest(f"the body is nested more than {MAX_JSON_DEPTH} levels deep")
