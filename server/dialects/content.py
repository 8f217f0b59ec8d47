"""The text of a message's content, in any dialect.

APIs keep adding kinds of part, and a refusal would recur on every later turn. So a part is read by the names of its
fields, whatever its kind, and a note stands for what is not text.
"""

import base64
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

import msgspec

Part = dict[str, Any]
Content = str | list[str | Part]

_PLAIN = ("text", "input_text", "output_text")
_LABELS = ("title", "filename", "source", "url", "uri", "context", "error_code", "return_code")
_BODIES = (
    *("text", "refusal", "thinking", "content", "source", "document", "file", "resource", "output", "results"),
    *("stdout", "stderr", "logs", "lines", "snippet", "value", "error_message"),
)
_FILE_DATA = ("file_data", "file_url", "data", "blob")
_MEDIA_WORDS = ("image", "audio", "video", "screenshot", "redacted", "encrypted")
_FERNET_START = "gAAAAA"  # of what OpenAI has really encrypted


def text_of(content: Any) -> str:
    match content:
        case None:
            return ""
        case str():
            return content
        case list():
            return join_texts(map(text_of, content))
        case {"type": str(kind)}:
            return _part_text(content, kind)
        case {"text": str(text)} if content.keys() <= {"text", "type", "cache_control"}:
            return text
    return msgspec.json.encode(content).decode()  # a tool's own data, and no part


def join_texts(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def omission(kind: str | None) -> str:
    return f"[{(kind or 'unknown')[:40]} content omitted: this model reads only text]"


def unless_encrypted(text: Any, kind: str | None) -> str:
    """Codex sends plain text as `encrypted_content` to any server but OpenAI's."""
    return text if isinstance(text, str) and not text.startswith(_FERNET_START) else omission(kind)


def _part_text(part: Part, kind: str) -> str:
    if kind in _PLAIN and isinstance(part.get("text"), str):
        return part["text"]
    if kind == "encrypted_content":
        return unless_encrypted(part.get("encrypted_content"), kind)
    if any(word in kind for word in _MEDIA_WORDS):
        return join_texts([text_of(part.get("text") or part.get("transcript")), omission(kind)])
    return _labelled(part, kind)


def _labelled(part: Part, kind: str) -> str:
    """A part's title and origin, and then its text. `kind` names it in a note if it has none."""
    labels = [key for key in _LABELS if isinstance(part.get(key), str | int) and part[key] != ""]
    texts = [_inner_text(part[key], kind) for key in _BODIES if key not in labels and part.get(key) is not None]
    if part.get("json") is not None:
        texts.append(msgspec.json.encode(part["json"]).decode())
    if (file_text := _file_text(part)) is not None:
        texts.append(file_text)
    heading = "\n".join(f"{key}: {part[key]}" for key in labels if not str(part[key]).startswith("data:"))
    return join_texts([heading, *(texts or [omission(kind)])])


def _inner_text(inner: Any, kind: str) -> str:
    """A document's source, a file or a resource goes by the kind of the part that holds it."""
    if isinstance(inner, dict) and inner.keys() & {"type", *_FILE_DATA, *_LABELS, "file_id"}:
        return _labelled(inner, kind)
    return text_of(inner)


def _file_text(part: Part) -> str | None:
    """None unless the part holds a file of text."""
    key = next((key for key in _FILE_DATA if isinstance(part.get(key), str)), None)
    if key is None:
        return None
    data = part[key]
    media_type = str(part.get("media_type") or part.get("mime_type") or part.get("mimeType"))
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
