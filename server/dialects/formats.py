"""The fields that constrain an answer, under the names that the APIs and other open servers give them."""

from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from ktlite.server.backend import InvalidRequest, Pattern, ResponseFormat
from ktlite.server.dialects.fields import Schema, check_size, first_given, required
from ktlite.server.wire import parse

Asked = tuple[str, ResponseFormat | Pattern]  # a field's name, and what it asks for


class NamedSchema(Struct):
    schema: Schema | None = None
    strict: bool | None = None


class Format(NamedSchema, kw_only=True):
    """Chat Completions has the schema inside `json_schema`, and the others beside `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def asked(self, param: str) -> Iterator[Asked]:
        inner = self.json_schema or NamedSchema()
        schema = first_given(inner.schema, self.schema)
        if self.type == "json_schema":
            required(schema, f"{param}.json_schema.schema" if param == "response_format" else f"{param}.schema")
        if self.type == "json_object" and not schema:
            yield param, ResponseFormat()
        elif self.type != "text":
            yield param, ResponseFormat(schema, strict=first_given(inner.strict, self.strict, True))


class StructuredOutputs(Struct):
    json: Schema | str | None = None
    json_object: bool | None = None
    choice: list[str] | None = None
    regex: str | None = None
    grammar: str | None = None


class FormatOptions(Struct, kw_only=True):
    response_format: Format | None = None
    structured_outputs: StructuredOutputs | None = None  # vLLM
    guided_json: Schema | str | None = None
    guided_choice: list[str] | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    json_schema: Schema | str | None = None  # llama.cpp and SGLang
    grammar: str | None = None
    regex: str | None = None
    ebnf: str | None = None
    format: Schema | str | None = None  # Ollama: a schema, or "json"

    def json_format(self) -> ResponseFormat | None:
        constraint = self._constraint()
        return constraint if isinstance(constraint, ResponseFormat) else None

    def pattern(self) -> Pattern | None:
        constraint = self._constraint()
        return constraint if isinstance(constraint, Pattern) else None

    def own_format(self) -> Iterator[Asked]:
        """For a dialect that has a field of its own."""
        return iter(())

    def _constraint(self) -> ResponseFormat | Pattern | None:
        asked = [*self.own_format(), *self._schemas(), *self._patterns()]
        for param, constraint in asked:
            check_size(constraint, param)
        if any(isinstance(each, ResponseFormat) and each.schema for _, each in asked):
            asked = [(param, each) for param, each in asked if each != ResponseFormat()]  # a schema says more
        for param, constraint in asked[1:]:
            if constraint != asked[0][1]:
                raise InvalidRequest(f"`{param}` cannot go with `{asked[0][0]}`: send one constraint", param)
        return asked[0][1] if asked else None

    def _schemas(self) -> Iterator[Asked]:
        outputs = self.structured_outputs or StructuredOutputs()
        if self.response_format:
            yield from self.response_format.asked("response_format")
        if outputs.json_object:
            yield "structured_outputs.json_object", ResponseFormat()
        if self.format == "json":
            yield "format", ResponseFormat()
        schemas = {
            "structured_outputs.json": outputs.json,
            "guided_json": self.guided_json,
            "json_schema": self.json_schema,
            "format": None if self.format in ("json", "text") else self.format,
        }
        for param, schema in schemas.items():
            if schema not in (None, ""):
                yield param, ResponseFormat(_as_schema(schema, param))

    def _patterns(self) -> Iterator[Asked]:
        outputs = self.structured_outputs or StructuredOutputs()
        lists = {"structured_outputs.choice": outputs.choice, "guided_choice": self.guided_choice}
        for param, choices in lists.items():
            if choices:
                yield param, Pattern(param, choices=tuple(choices))
        regexes = {"structured_outputs.regex": outputs.regex, "guided_regex": self.guided_regex, "regex": self.regex}
        for param, regex in regexes.items():
            if regex:
                yield param, Pattern(param, regex=regex)
        grammars = {
            "structured_outputs.grammar": outputs.grammar,
            "guided_grammar": self.guided_grammar,
            "grammar": self.grammar,
            "ebnf": self.ebnf,
        }
        for param, grammar in grammars.items():
            if grammar:
                yield param, Pattern(param, grammar=grammar)


def _as_schema(given: Schema | str | None, param: str) -> Schema:
    """Some clients send a schema's text."""
    try:
        return msgspec.convert(parse(given.encode()) if isinstance(given, str) else given, Schema)
    except (InvalidRequest, msgspec.ValidationError):
        raise InvalidRequest(f"`{param}` is neither a JSON schema nor the text of one", param) from None
