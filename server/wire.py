"""JSON on the wire: bodies in, with their bounds checked before any object is built, and bodies out."""

import re
from typing import Any, TypeVar

import msgspec
import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from ktlite.server.backend import InvalidRequest
from ktlite.server.limits import MAX_BODY_BYTES, MAX_JSON_DEPTH, MAX_JSON_VALUES

Body = TypeVar("Body")

NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
HIGH_HALF = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
LOW_HALF = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b.{6})" % (HIGH_HALF, LOW_HALF, LOW_HALF, HIGH_HALF))
FIELD_AT_FAULT = re.compile(r"(?:missing required field `(?P<name>\w+)`)?(?: - at (?:`key` in )?`\$\.(?P<path>.+)`)?$")


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


async def read_body(request: Request, body_type: type[Body]) -> Body:
    # A web page can post a form or plain text to loopback without asking first, but not JSON.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json":
        raise HTTPException(415, "send the header `Content-Type: application/json`")
    return decode(await _read_bytes(request), body_type)


def decode(raw: bytes, body_type: type[Body]) -> Body:
    _check_structure(raw)
    try:
        return _parse(raw, body_type)
    except msgspec.ValidationError as error:
        raise InvalidRequest(str(error).replace("`$.", "`"), _field_at_fault(str(error))) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None


def _parse(raw: bytes, body_type: type[Body]) -> Body:
    """JavaScript clients leave half a character behind when they truncate a text, and resend it on every later turn."""
    try:
        return msgspec.json.decode(raw, type=body_type)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        # With escaped backslashes respelt, every backslash that is left begins an escape.
        mended, count = LONE_SURROGATE.subn(rb"\\ufffd", raw.replace(b"\\\\", b"\\u005c"))
        if not count:
            raise
    return msgspec.json.decode(mended, type=body_type)


async def _read_bytes(request: Request) -> bytes:
    too_large = HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
        raise too_large
    chunks = []
    size = 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size > MAX_BODY_BYTES:
                raise too_large
            chunks.append(chunk)
    except ClientDisconnect:
        raise InvalidRequest("the connection closed before the body's end") from None
    return b"".join(chunks)


def _check_structure(raw: bytes) -> None:
    """Bound the count and nesting of values with a few passes over bytes, so that a refusal costs little."""
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(BRACES_TO_BRACKETS, NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside strings
    opens = marks == ord("[")
    closes = marks == ord("]")
    if max(opens.sum(), closes.sum()) + (marks == ord(",")).sum() > MAX_JSON_VALUES:
        raise InvalidRequest(f"the body holds more than {MAX_JSON_VALUES} JSON values")
    if np.where(opens[opens | closes], 1, -1).cumsum().max(initial=0) > MAX_JSON_DEPTH:
        raise InvalidRequest(f"the body is nested more than {MAX_JSON_DEPTH} levels deep")


def _field_at_fault(message: str) -> str | None:
    found = FIELD_AT_FAULT.search(message)
    return (".".join(filter(None, found.group("path", "name"))) or None) if found else None
