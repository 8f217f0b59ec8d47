"""A checkpoint's own Jinja chat template, run in a sandbox.

A template returns one string, in which its own control tokens look like a user's spelling of them. So whatever must
not be read as a control token goes in as a numbered slot, and is put back when the result is cut into pieces.
"""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ktlite.checkpoint.checkpoint import Template
from ktlite.errors import CheckpointError
from ktlite.family.chat.chat_format import Piece
from ktlite.server.backend import InvalidRequest

_EDGE = "\ufdd0"  # a noncharacter, on both sides of a slot's number


class ChatTemplate:
    def __init__(self, stored: Template | None, controls: Mapping[str, int]) -> None:
        if stored is None:
            raise CheckpointError("it has no chat template")
        self.source = stored.source
        self.tokens = stored.tokens
        self.controls = controls
        self.spellings = "|".join(map(re.escape, sorted(controls, key=len, reverse=True)))
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _tojson
        try:
            self._template = sandbox.from_string(
                self.source, {"raise_exception": _refuse, "strftime_now": _strftime_now}
            )
        except jinja2.TemplateError as error:
            raise CheckpointError(f"its chat template does not compile ({error})") from None

    def render(self, **variables: Any) -> str:
        try:
            return self._template.render(**self.tokens, **variables)
        except (jinja2.TemplateError, TypeError, ArithmeticError) as error:
            raise InvalidRequest(f"The model's chat template refused this conversation: {error}", "messages") from None


class Slots:
    """The slots of one prompt."""

    def __init__(self, template: ChatTemplate) -> None:
        self._controls = template.controls
        self._hazard = re.compile(f"{template.spellings}|{_EDGE}")
        self._cut = re.compile(f"{template.spellings}|{_EDGE}[0-9]+{_EDGE}")
        self._contents: list[Piece] = []

    def hold(self, piece: Piece) -> str:
        self._contents.append(piece)
        return f"{_EDGE}{len(self._contents) - 1}{_EDGE}"

    def shield(self, text: str) -> str:
        return self._hazard.sub(lambda match: self.hold(match[0]), text)

    def pieces(self, rendered: str) -> list[Piece]:
        pieces: list[Piece] = []
        position = 0
        for match in self._cut.finditer(rendered):
            piece = self._controls[match[0]] if match[0] in self._controls else self._contents[int(match[0][1:-1])]
            pieces += [rendered[position : match.start()], piece]
            position = match.end()
        return [*pieces, rendered[position:]]


def _tojson(value: Any, indent: int | None = None) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=False, indent=indent)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
