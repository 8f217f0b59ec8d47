"""A checkpoint's own Jinja chat template, run in a sandbox that offers what transformers' does.

A template returns one string, in which its own control tokens look like a user's spelling of them. So a user's
spelling goes in with a gap inside it, and whatever is not text goes in as a numbered slot. Both are taken out again
when the result is cut into segments.
"""

import json
import re
import secrets
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ktlite.checkpoint.checkpoint import Template
from ktlite.errors import CheckpointError
from ktlite.family.chat.chat_format import Segment
from ktlite.server.backend import InvalidRequest


class ChatTemplate:
    def __init__(self, stored: Template | None, controls: Mapping[str, int]) -> None:
        if stored is None:
            raise CheckpointError("it has no chat template")
        self.source = stored.source
        self.controls = controls
        self.spellings = "|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)"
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

    def __init__(self, template: ChatTemplate) -> None:
        self._controls = template.controls
        self._spellings = template.spellings
        # Only the first character is taken, since another spelling may begin inside this one.
        self._start_of_spelling = re.compile(f"(?={template.spellings}).", re.DOTALL)
        self._key = f"@{secrets.randbits(64)}"
        self._gap = f"{self._key}@"
        self._contents: list[Segment] = []

    def hold(self, segment: Segment) -> str:
        self._contents.append(segment)
        return f"{self._key}:{len(self._contents) - 1}@"

    def shield(self, value: Any) -> Any:
        """A text or any JSON value, in which nothing will be read as a control token."""
        if isinstance(value, dict):
            return {self.shield(key): self.shield(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self.shield(member) for member in value]
        return self._start_of_spelling.sub(self._with_gap, value) if isinstance(value, str) else value

    def segments(self, rendered: str) -> list[Segment]:
        segments: list[Segment] = []
        position = 0
        for match in re.finditer(f"({self._spellings})|{self._key}:([0-9]+)@", rendered):
            spelling, slot = match.groups()
            segments.append(rendered[position : match.start()].replace(self._gap, ""))
            segments.append(self._controls[spelling] if spelling else self._contents[int(slot)])
            position = match.end()
        segments.append(rendered[position:].replace(self._gap, ""))
        return segments

    def _with_gap(self, match: re.Match[str]) -> str:
        first = match[0]
        return self.hold(first) if first in self._controls else first + self._gap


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
