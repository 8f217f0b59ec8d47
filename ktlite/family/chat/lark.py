"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from ktlite.family.chat.json_text import to_json

MAX_GRAMMAR_CHARACTERS = 4 << 20
MAX_GBNF_RULES = 1_024  # converting them takes quadratic time

ANY_TEXT = "/(?s:.*)/"

# With free whitespace a model can pad a value for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    """Collects definitions. Each method returns the name by which another definition refers to its result.

    Any of them may raise ValueError.
    """

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._inner: list[str] = []  # clients' own grammars, which stay apart so that their text cannot change ours
        self._declared: dict[str, str] = {}
        self._written = 0

    def rule(self, *sequence: str) -> str:
        return self._define("rule", " ".join(sequence))

    def declare(self) -> str:
        """A rule that `define` will give its body, which may thus refer to it."""
        name = f"declared_{len(self._declared)}"
        self._declared[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._declared[name] = self.rule(body)

    def terminal(self, expression: str) -> str:
        """Of literals and regexes, which may also be joined by `&` and negated by `~`."""
        return self._define("TEXT", expression)

    def any_text(self, ending: str = "") -> str:
        """Any ordinary tokens, the last of which spell `ending`."""
        return self.terminal(f"{ANY_TEXT} {literal(ending)}")

    def text_until(self, ending: str) -> str:
        """Ends at the first `ending`, and there also stops any text that was being matched beside it."""
        return self._define("until", f"{ANY_TEXT} {literal(ending)}", "[lazy]")

    def json(self, schema: Mapping[str, Any]) -> str:
        return self._define("json", "%json " + to_json({**schema, "x-guidance": _JSON_STYLE}))

    def choice(self, texts: Iterable[str]) -> str:
        return self._define("CHOICE", " | ".join(literal(text) or '""' for text in texts))

    def regex(self, regex: str) -> str:
        return self.grammar(f"start: {regex_literal(regex)}")

    def grammar(self, source: str) -> str:
        """A whole grammar in GBNF or Lark."""
        if source.count("::=") > MAX_GBNF_RULES:
            raise ValueError(f"it has more than {MAX_GBNF_RULES} rules")
        try:
            self._inner.append(any_to_lark(source))
        except Exception as error:  # the converter has no type of its own for most errors
            raise ValueError(f"it is neither GBNF nor Lark ({str(error)[:300]})") from None
        return f"@inner_{len(self._inner) - 1}"

    def finish(self, *start: str) -> str:
        definitions = [f"{name}{options}: {body}" for (options, body), name in self._names.items()]
        definitions += [f"{name}: {rule}" for name, rule in self._declared.items()]
        outer = "\n".join(["%llguidance {}", f"start: {' '.join(start)}", *definitions])
        if not self._inner:
            return outer
        inner = [{"name": f"inner_{index}", "lark_grammar": text} for index, text in enumerate(self._inner)]
        return to_json({"grammars": [{"lark_grammar": outer}, *inner]})

    def _define(self, prefix: str, body: str, options: str = "") -> str:
        self._written += len(body)
        if self._written > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"it needs a grammar of over {MAX_GRAMMAR_CHARACTERS >> 20} MiB")
        return self._names.setdefault((options, body), f"{prefix}_{len(self._names)}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def regex_literal(regex: str) -> str:
    if regex.replace("\\\\", "").endswith("\\"):  # the conversion would drop it
        raise ValueError("it ends in half an escape")
    return f"/{regex_to_lark(regex, 'dw')}/"


def spelling(text: str, controls: Mapping[str, int]) -> str:
    """In ordinary tokens, or as the control token if there is one."""
    return one_of([control(controls[text]), literal(text)]) if text in controls else literal(text)


def control(token: int) -> str:
    return f"<[{token}]>"


def one_of(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"
