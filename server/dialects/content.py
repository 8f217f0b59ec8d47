"""The text and images of a message's content, in any dialect.

APIs keep adding kinds of part, and a refusal would recur on every later turn. So a part is read by the names of its
fields, whatever its kind, and a note stands for what is neither text nor an image.
"""

import base64
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal
from urllib.parse import unquote

import msgspec

from ktlite.server.backend import ImagePart, Message, Tool

Part = dict[str, Any]
Content = str | list[str | Part]
Shown = str | ImagePart

_PLAIN = ("text", "input_text", "output_text")
_LABELS = ("title", "filename", "source", "url", "uri", "context", "error_code", "return_code")
_BODIES = (
    *("text", "refusal", "thinking", "content", "source", "document", "file", "resource", "output", "results"),
    *("stdout", "stderr", "logs", "lines", "snippet", "value", "error_message"),
)
_FILE_DATA = ("file_data", "file_url", "data", "blob")
_IMAGES = ("image", "image_url", "input_image", "output_image", "image_file", "computer_screenshot")
_IMAGE_DATA = ("image_url", "source", "image", "data", "base64", "url")
_UNTYPED_IMAGE = {"image_url", "image", "detail", "uuid", "cache_control"}  # the keys of a part that has no `type`
_MEDIA_WORDS = ("image", "audio", "video", "screenshot", "redacted", "encrypted")
_FERNET_START = "gAAAAA"  # of what OpenAI has really encrypted

_can_see = ContextVar("can_see", default=False)


def parts_of(content: Any, place: str) -> Iterator[Shown]:
    """`place` is the path of `content` in the body."""
    match content:
        case None:
            pass
        case str():
            yield content
        case list():
            for index, each in enumerate(content):
                yield from parts_of(each, f"{place}[{index}]")
        case {"type": str(kind)}:
            yield from _typed(content, kind, place)
        case {"text": str(text)} if content.keys() <= {"text", "type", "cache_control"}:
            yield text
        case dict() if content.keys() <= _UNTYPED_IMAGE and (data := image_data(content)).startswith("data:image/"):
            yield ImagePart(data, place, omission("image"))
        case _:
            yield msgspec.json.encode(content).decode()  # a tool's own data, and no part


def text_of(content: Any) -> str:
    return with_notes(parts_of(content, ""))


def with_notes(parts: Iterable[Shown]) -> str:
    return join_texts(part if isinstance(part, str) else part.note for part in parts)


def input_message(
    role: Literal["system", "user", "tool"],
    parts: Iterable[Shown],
    call_id: str = "",
    loaded_tools: tuple[Tool, ...] = (),
    lead: str = "",
) -> Message:
    """`lead` goes before the first part. No model has learnt to see an image in a system message."""
    shown = list(filter(None, parts))
    content = lead + with_notes(shown)
    if role == "system" or all(isinstance(part, str) for part in shown):
        shown = []
    elif isinstance(shown[0], str):
        shown[0] = lead + shown[0]
    elif lead:
        shown.insert(0, lead)
    return Message(role=role, content=content, parts=tuple(shown), tool_call_id=call_id, loaded_tools=loaded_tools)


def is_image(part: Part) -> bool:
    return part.get("type") in _IMAGES


def image_data(holder: Any) -> str:
    """Whatever stands where an image's data belongs, though it be a link."""
    if isinstance(holder, dict):
        return next(filter(None, (image_data(holder.get(key)) for key in _IMAGE_DATA)), "")
    return holder if isinstance(holder, str) else ""


def join_texts(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


@contextmanager
def notes_for(can_see: bool) -> Iterator[None]:
    """Words the notes in the bodies that the calling thread translates meanwhile."""
    token = _can_see.set(can_see)
    try:
        yield
    finally:
        _can_see.reset(token)


def omission(kind: str | None) -> str:
    readable = "text, and images sent by the user or a tool" if _can_see.get() else "only text"
    return f"[{(kind or 'unknown')[:40]} content omitted: this model reads {readable}]"


def unless_encrypted(text: Any, kind: str | None) -> str:
    """Codex sends plain text as `encrypted_content` to any server but OpenAI's."""
    return text if isinstance(text, str) and not text.startswith(_FERNET_START) else omission(kind)


def _typed(part: Part, kind: str, place: str) -> Iterator[Shown]:
    if kind in _PLAIN and isinstance(part.get("text"), str):
        yield part["text"]
    elif kind == "encrypted_content":
        yield unless_encrypted(part.get("encrypted_content"), kind)
    elif any(word in kind for word in _MEDIA_WORDS):
        yield text_of(part.get("text") or part.get("transcript"))
        yield ImagePart(image_data(part), place, omission(kind)) if is_image(part) else omission(kind)
    else:
        yield from _labelled(part, kind, place)


def _labelled(part: Part, kind: str, place: str) -> Iterator[Shown]:
    """A part's title and origin, and then what it holds. `kind` names it in a note if that is nothing readable."""
    labels = [key for key in _LABELS if isinstance(part.get(key), str | int) and part[key] != ""]
    yield "\n".join(f"{key}: {part[key]}" for key in labels if not str(part[key]).startswith("data:"))
    bodies = [key for key in _BODIES if key not in labels and part.get(key) is not None]
    for key in bodies:
        yield from _inner(part[key], kind, f"{place}.{key}")
    if part.get("json") is not None:
        yield msgspec.json.encode(part["json"]).decode()
    if (file_text := _file_text(part)) is not None:
        yield file_text
    elif not bodies and part.get("json") is None:
        data = image_data(part) if is_image(part) else _file_image(part)
        yield ImagePart(data, place, omission(kind)) if data else omission(kind)


def _inner(inner: Any, kind: str, place: str) -> Iterator[Shown]:
    """A document's source, a file or a resource goes by the kind of the part that holds it."""
    if isinstance(inner, dict) and inner.keys() & {"type", *_FILE_DATA, *_LABELS, "file_id"}:
        return _labelled(inner, kind, place)
    return parts_of(inner, place)


def _media_type(part: Part) -> str:
    return str(part.get("media_type") or part.get("mime_type") or part.get("mimeType"))


def _file_image(part: Part) -> str:
    """Empty unless the part holds a file that is said to be an image."""
    data = next((part[key] for key in _FILE_DATA if isinstance(part.get(key), str)), "")
    return data if data.startswith("data:image/") or _media_type(part).startswith("image/") else ""


def _file_text(part: Part) -> str | None:
    """None unless the part holds a file of text."""
    key = next((key for key in _FILE_DATA if isinstance(part.get(key), str)), None)
    if key is None:
        return None
    data = part[key]
    media_type = _media_type(part)
    if part.get("type") == "text":
        return data
    if data.startswith("data:"):
        media_type, _, data = data.removeprefix("data:").partition(",")
        if not media_type.endswith(";base64"):
            return unquote(data)
    elif key == "file_url":
        return None
    try:
        text = base64.b64decode(data).decode(errors="replace" if media_type.startswith("text/") else "strict")
    except ValueError:
        return None
    return None if text.startswith("%PDF") else text
