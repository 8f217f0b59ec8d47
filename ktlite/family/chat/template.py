"""A checkpoint's own Jinja chat template, run in a sandbox that offers what transformers' does.

A template returns one string, in which its own control tokens look like a user's spelling of them. So a text that
holds a spelling goes in between brackets, with a gap in each spelling, and whatever is not text goes in as a numbered
slot. All are taken out again when the result is cut into segments.
"""

import json
import re
import secrets
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from itertools import chain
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

# Between brackets only
_GAP = "@@"
_ESCAPED_AT = "@-"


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
    """The slots, brackets and seals of one prompt.

    Each is spelt with a random number, which no user can guess, in characters that `tojson` and `upper` leave alone.
    They are long, so they go around a text and not around each spelling in it.
    """

    def __init__(self, template: ChatTemplate, plain_tags: PlainTags | None = None) -> None:
        """`plain_tags` are kept out of all texts."""
        self._controls = template.controls
        self._spelling = template.spelling
        self._plain_tags = plain_tags
        self._key = f"@{secrets.randbits(64)}"
        self._seal = f"{self._key}@"
        self._closing_bracket = f"{self._key})"
        self._contents: list[Segment] = []
        self._tags_in_brackets: list[PlainTags | None] = []

    def hold(self, segment: Segment) -> str:
        self._contents.append(segment)
        return f"{self._key}:{len(self._contents) - 1}@"

    def shield(self, value: Any, plain_tags: PlainTags | None = None) -> Any:
        """A text or any JSON value, in which nothing will be read as a control token, or as one of the plain tags."""
        return _map_strings(partial(self._shield_text, plain_tags=plain_tags or self._plain_tags), value)

    def isolate(self, value: Any) -> Any:
        """As `shield`, for texts that stand next to the template's own: no control token can be made of the two."""
        return _map_strings(self._isolate_text, value)

    def segments(self, rendered: str) -> list[Segment]:
        segments: list[Segment] = []
        position = 0
        special = re.compile(rf"{self._spelling.pattern}|{self._key}(?::(?P<slot>[0-9]+)@|\((?P<bracket>[0-9]+)@)")
        while found := special.search(rendered, position):
            segments.append(rendered[position : found.start()].replace(self._seal, ""))
            position = found.end()
            if found["slot"]:
                segments.append(self._contents[int(found["slot"])])
            elif found["bracket"]:
                end = rendered.find(self._key, position)
                if not rendered.startswith(self._closing_bracket, end):
                    raise InvalidRequest("The model's chat template cuts a text that quotes its tags.", "messages")
                text = rendered[position:end].replace(_GAP, "").replace(_ESCAPED_AT, "@")
                plain_tags = self._tags_in_brackets[int(found["bracket"])]
                segments += plain_tags.shield(text) if plain_tags else [text]
                position = end + len(self._closing_bracket)
            else:
                segments.append(self._controls[found[0]])
        segments.append(rendered[position:].replace(self._seal, ""))
        return segments

    def _shield_text(self, text: str, plain_tags: PlainTags | None) -> str:
        """The brackets reach from the first spelling or tag to the last."""
        start = len(text)
        end = 0
        for found in chain(self._spelling.finditer(text), plain_tags.find(text) if plain_tags else ()):
            start = min(start, found.start())
            end = max(end, found.end())
        if not end:
            return text
        self._tags_in_brackets.append(plain_tags)
        opening_bracket = f"{self._key}({len(self._tags_in_brackets) - 1}@"
        return f"{text[:start]}{opening_bracket}{self._with_gaps(text[start:end])}{self._closing_bracket}{text[end:]}"

    def _isolate_text(self, text: str) -> str:
        """The white space at its ends stays outside the seals, where a template can trim it."""
        words = text.strip()
        if not words:
            return text
        start = len(text) - len(text.lstrip())
        shielded = self._shield_text(words, self._plain_tags)
        return f"{text[:start]}{self._seal}{shielded}{self._seal}{text[start + len(words) :]}"

    def _with_gaps(self, text: str) -> str:
        """So that the template finds no spelling either."""
        text = text.replace("@", _ESCAPED_AT)
        for spelling in self._controls:
            if len(spelling) > 1:
                text = text.replace(spelling, spelling[0] + _GAP + spelling[1:])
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
