"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ktlite.family.chat.json_text import to_json
from ktlite.server.backend import InvalidRequest

MAX_GRAMMAR_CHARACTERS = 4 << 20

# With free whitespace a model can pad a value for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    """Collects definitions. Each method returns the name by which another definition refers to its result."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._written = 0

    def rule(self, *sequence: str) -> str:
        return self._define("rule", " ".join(sequence))

    def any_text(self, ending: str = "") -> str:
        """Any ordinary tokens, the last of which spell `ending`."""
        return self._define("TEXT", f"/(?s:.*)/ {literal(ending)}")

    def text_until(self, ending: str) -> str:
        """Ends at the first `ending`, and there also stops any text that was being matched beside it."""
        return self._define("until", f"/(?s:.*)/ {literal(ending)}", "[lazy]")

    def json(self, schema: Mapping[str, Any]) -> str:
        return self._define("json", "%json " + to_json({**schema, "x-guidance": _JSON_STYLE}))

    def finish(self, *start: str) -> str:
        definitions = [f"{name}{options}: {body}" for (options, body), name in self._names.items()]
        return "\n".join(["%llguidance {}", f"start: {' '.join(start)}", *definitions])

    def _define(self, prefix: str, body: str, options: str = "") -> str:
        self._written += len(body)
        if self._written > MAX_GRAMMAR_CHARACTERS:
            raise InvalidRequest(f"The schemas to enforce need a grammar of over {MAX_GRAMMAR_CHARACTERS >> 20} MiB.")
        return self._names.setdefault((options, body), f"{prefix}_{len(self._names)}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def control(token: int) -> str:
    return f"<[{token}]>"


def one_of(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"
