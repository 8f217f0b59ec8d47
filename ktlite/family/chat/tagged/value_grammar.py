"""The grammar of a value whose format does not say what type it has: a string stands raw, and the rest is JSON.

The reader goes by the schema (`values.read_value`), so whatever is allowed here must be read as something that fits.
"""

import re
from collections.abc import Sequence

from ktlite.family.chat.json_text import to_json
from ktlite.family.chat.lark import ANY_TEXT, Lark, literal, one_of, regex_literal
from ktlite.family.chat.schema import Node
from ktlite.family.chat.tagged.parameters import detached

_INTEGER = r"-?(0|[1-9][0-9]*)"
_WORDS = {  # the types that have no limits but an `enum`, or that need no more than a regex without limits
    "null": "null",
    "boolean": "true|false",
    "integer": _INTEGER,
    "number": rf"{_INTEGER}(\.[0-9]+)?",
}
_PYTHONS_WORDS = {"null": (None,), "boolean": (True, False)}  # Qwen3.5 was trained on these, outside lists and objects
_NUMBER_LIMITS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_FIRST_CHARACTERS = {"integer": r"\-0-9", "number": r"\-0-9", "array": r"\[", "object": r"\{"}

# llguidance knows these only inside JSON's quotes.
_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_HOUR_AND_MINUTE = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR_AND_MINUTE})"
_CLOCK_SPAN = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = r"[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = _HEX + "{1,4}"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_CLOCK_SPAN})?|{_CLOCK_SPAN}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": rf"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?",
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:/?#@!$&'()*+,;=-]|%{_HEX}{{2}})*",
}

# llguidance sees at once that nothing lies outside this. With any text in its place, it would first try every length
# that `maxLength` allows, and run out of fuel in the middle of a reply.
_ANY_BYTES = '(~("a" & "b"))'

_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(\\.|[^\]\\])*\]", re.DOTALL)


class ValueGrammar:
    """Each rule takes in `ending`, at whose first occurrence the value ends. Without one, a control token follows."""

    def __init__(self, lark: Lark, ending: str) -> None:
        self._lark = lark
        self._ending = ending

    def any_text(self) -> str:
        return self._lark.text_until(self._ending) if self._ending else self._lark.any_text()

    def json(self, schema: Node, root: Node) -> str:
        return f"{self._lark.json(detached(schema, root))} {literal(self._ending)}"

    def pythons_words(self, alternatives: Sequence[Node]) -> list[str]:
        """A terminal for each of True, False and None that fits."""
        words = (word for node in alternatives for word in _in_python(node))
        return [self._lark.terminal(f"{word} {literal(self._ending)}") for word in words]

    def with_strings(self, alternatives: Sequence[Node], root: Node, other_types: Sequence[str] = ()) -> str:
        """For alternatives of which one at least is a string. The value's `other_types` are written elsewhere."""
        strings = [_string(node) for node in alternatives if node.get("type") == "string"]
        others = [node for node in alternatives if node.get("type") != "string"]
        words = [word for node in others if (word := _word(node))]
        words += [word for node in others for word in _in_python(node)]
        as_json = [node for node in others if not _word(node)]
        if ANY_TEXT in strings and not as_json and not other_types:
            return self.any_text()
        text = one_of(strings)
        # A string must not begin like a value that has limits of its own, since it might be read as one.
        types = [*(str(node.get("type")) for node in as_json), *other_types]
        if first := "".join(_FIRST_CHARACTERS.get(name, "") for name in types):
            text = rf"({text} & ~(/\s*[{first}]/ {_ANY_BYTES}))"
        # The lexer never steps back, so all that may begin alike is one terminal.
        terminal = one_of([text, *words])
        if self._ending:
            terminal = f"({terminal} & ~{self._ending_early()}) {literal(self._ending)}"
        return one_of([self._lark.terminal(terminal), *(self.json(node, root) for node in as_json)])

    def _ending_early(self) -> str:
        """The texts that would end too soon. The ending ends as it begins, so the part before that is enough."""
        ending = self._ending
        cut = next(cut for cut in range(1, len(ending) + 1) if ending.startswith(ending[cut:]))
        return f"({ANY_TEXT} {literal(ending[:cut])} {_ANY_BYTES})"


def _word(node: Node) -> str:
    """A terminal for a plain value that is no string, or nothing if it takes a grammar."""
    name = str(node.get("type"))
    if name not in _WORDS or ({"not", "if"} | (_NUMBER_LIMITS if name in ("integer", "number") else set())) & {*node}:
        return ""
    return one_of(literal(to_json(value)) for value in node["enum"]) if "enum" in node else regex_literal(_WORDS[name])


def _in_python(node: Node) -> list[str]:
    values = _PYTHONS_WORDS.get(str(node.get("type")), ()) if _word(node) else ()
    return [literal(str(value)) for value in values if value in node.get("enum", values)]


def _string(node: Node) -> str:
    for keyword in ("not", "if"):
        if keyword in node:
            raise ValueError(f"`{keyword}` is not supported")
    limits = []
    if "enum" in node:
        limits.append(one_of(literal(text) or '""' for text in node["enum"]))
    if node.keys() & {"minLength", "maxLength"}:
        limits.append(f"/(?s:.{{{_length(node, 'minLength') or 0},{_length(node, 'maxLength')}}})/")
    if pattern := node.get("pattern"):
        limits.append(_containing(str(pattern)))
    if "format" in node:
        if str(node["format"]) not in _FORMATS:
            raise ValueError(f"the `format` {str(node['format'])[:40]!r} is not supported")
        limits.append(regex_literal(_FORMATS[node["format"]]))
    return f"({' & '.join(limits)})" if limits else ANY_TEXT


def _length(node: Node, keyword: str) -> str:
    if keyword not in node:
        return ""
    if not isinstance(node[keyword], int | float) or node[keyword] < 0:
        raise ValueError(f"`{keyword}` is not a length")
    return str(int(node[keyword]))


def _containing(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it has an anchor."""
    operators = _ESCAPE_OR_CLASS.sub("", pattern)
    before = "" if "^" in operators else ANY_TEXT
    after = "" if "$" in operators else ANY_TEXT
    return f"({before} {regex_literal(pattern)} {after})"
