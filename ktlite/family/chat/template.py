"""A checkpoint's own Jinja chat template, run in a sandbox that offers what transformers' does.

A template returns one string, in which its own control tokens look like a user's spelling of them. So a user's
spelling goes in with a gap inside it, and whatever is not text goes in as a numbered slot. Both are taken out again
when the result is cut into segments.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ktlite.checkpoint.checkpoint import Template
from ktlite.errors import CheckpointError
from ktlite.family.chat.chat_format import Segment
from ktlite.family.chat.plain_tags import PlainTags
from ktlite.server.backend import InvalidRequest


class ChatTemplate:
    def __init__(self, stored: Template | None, controls: Mapping[str, int]) -> None:
        if stored is None:
            raise CheckpointError("it has no chat template")
        self.source = stored.source
        self.controls = controls
        self.spelling = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        self._defaults = {"tools": None, "documents": None, "add_generation_prompt": False, **stored.tokens}
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        sandbox.filters["tojson"] = _tojson
        sandbox.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            self._template = sandbox.from_string(self.source)
            self._with_tools = sandbox.from_string(stored.tool_use) if stored.tool_use else self._template
        except jinja2.TemplateError as error:
            raise CheckpointError(f"its chat template does not compile ({error})") from None

    def render(self, **variables: Any) -> str:
        template = self._template if variables.get("tools") is None else self._with_tools
        try:
            return template.render(self._defaults | variables)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise InvalidRequest(f"The model's chat template refused this conversation: {error}", "messages") from None


class Slots:
    """The slots and gaps of one prompt.

    Each is spelt with a random number, which no user can guess, in characters that `tojson` and `upper` leave alone.
    """

    def __init__(self, template: ChatTemplate, plain_tags: PlainTags | None = None) -> None:
        self._controls = template.controls
        self._spelling = template.spelling
        self._plain_tags = plain_tags
        self._key = f"@{secrets.randbits(64)}"
        self._gap = f"{self._key}@"
        self._contents: list[Segment] = []

    def hold(self, segment: Segment) -> str:
        self._contents.append(segment)
        return f"{self._key}:{len(self._contents) - 1}@"

    def shield(self, value: Any) -> Any:
        """A text or any JSON value, in which nothing will be read as a control token, or as one of the plain tags."""
        return _map_strings(self._shield_text, value)

    def isolate(self, value: Any) -> Any:
        """As `shield`, for texts that stand next to the template's own: no control token can be made of the two."""
        return _map_strings(self._isolate_text, value)

    def shield_segments(self, segments: Iterable[Segment]) -> str:
        return "".join(self._with_gaps(each) if isinstance(each, str) else self.hold(each) for each in segments)

    def segments(self, rendered: str) -> list[Segment]:
        segments: list[Segment] = []
        position = 0
        for match in re.finditer(f"{self._spelling.pattern}|{self._key}:([0-9]+)@", rendered):
            segments.append(rendered[position : match.start()].replace(self._gap, ""))
            segments.append(self._contents[int(match[1])] if match[1] else self._controls[match[0]])
            position = match.end()
        segments.append(rendered[position:].replace(self._gap, ""))
        return segments

    def _shield_text(self, text: str) -> str:
        return self.shield_segments(self._plain_tags.shield(text) if self._plain_tags else [text])

    def _isolate_text(self, text: str) -> str:
        """The white space at its ends stays outside the gaps, where a template can trim it."""
        words = text.strip()
        if not words:
            return text
        start = len(text) - len(text.lstrip())
        return f"{text[:start]}{self._gap}{self._shield_text(words)}{self._gap}{text[start + len(words) :]}"

    def _with_gaps(self, text: str) -> str:
        """One spelling at a time, in all its places. Another may begin inside it, so the search does not skip it."""
        position = 0
        while found := self._spelling.search(text, position):
            spelling = found[0]
            stand_in = self.hold(spelling) if len(spelling) == 1 else spelling[0] + self._gap + spelling[1:]
            text = text.replace(spelling, stand_in)
            position = found.start()
        return text


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_strings(change, member) for key, member in value.items()}
    if isinstance(value, list):
        return [_map_strings(change, member) for member in value]
    return change(value) if isinstance(value, str) else value


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_render"), [], [], body, lineno=line)

    def _render(self, caller: Callable[[], str]) -> str:
        return caller()


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
