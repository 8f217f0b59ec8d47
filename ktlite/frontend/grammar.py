"""The grammar of a whole reply, for a response format, a pattern, strict tools or a limited choice of calls."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from ktlite.family.chat.chat_format import ChatFormat, Rendered, Schemas
from ktlite.family.chat.lark import Lark, control, literal, one_of
from ktlite.frontend.grammar_trial import GrammarTrial
from ktlite.frontend.schemas import (
    MAX_SUBSCHEMAS,
    Schema,
    bound_exceeded,
    doubtful_keywords,
    subschemas,
    without_idle_keywords,
)
from ktlite.server.backend import Conversation, GenerationRequest, InvalidRequest, Pattern, Tool

logger = logging.getLogger(__name__)

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_SEARCH_SECONDS = 10  # for finding out which parts of a request's schemas cannot be enforced


def needs_grammar(request: GenerationRequest) -> bool:
    prompt = request.prompt
    if request.pattern or prompt.response_format:
        return True
    if not isinstance(prompt, Conversation) or prompt.tool_choice == "none":
        return False
    some_forbidden = len(callable_tools(prompt)) < len(prompt.tools)
    return prompt.tool_choice == "required" or some_forbidden or any(tool.strict for tool in prompt.tools)


def callable_tools(conversation: Conversation) -> tuple[Tool, ...]:
    if conversation.forced_tool is None and conversation.allowed_tools is None:
        return conversation.tools
    names = {conversation.forced_tool, *(conversation.allowed_tools or ())}
    return tuple(tool for tool in conversation.tools if tool.name in names)


@dataclass
class _Demand:
    """One schema of a request, as far as it is enforced."""

    schema: Schema | None  # None leaves a tool's arguments free
    strict: bool
    tool: str | None = None  # None for the response format
    loosened: bool = False

    @property
    def may_be_dropped(self) -> bool:
        return self.tool is not None and not self.strict

    def give_up(self, reason: str) -> None:
        if self.tool is None:
            raise InvalidRequest(f"The schema in response_format cannot be enforced: {reason}", "response_format")
        if self.strict:
            raise InvalidRequest(f"The schema of the strict tool {self.tool!r} cannot be enforced: {reason}", "tools")
        self.schema = None
        self.loosened = True


class ReplyGrammar:
    """Of one request. What is strict is enforced or refused, and the rest is enforced as far as it can be."""

    def __init__(
        self, trial: GrammarTrial, request: GenerationRequest, chat: ChatFormat | None, rendered: Rendered | None
    ) -> None:
        """`chat` and `rendered` are None for a raw prompt."""
        prompt = request.prompt
        self._trial = trial
        self._chat = chat
        self._pattern = request.pattern
        self._rendered = rendered
        self._forced = isinstance(prompt, Conversation) and prompt.tool_choice == "required"
        self._parallel = isinstance(prompt, Conversation) and prompt.parallel_tool_calls
        self._demands: list[_Demand] = []
        if chat and isinstance(prompt, Conversation):
            for tool in callable_tools(prompt):
                # A forced call follows its schema even if the tool is not strict.
                schema = (tool.parameters or _NO_ARGUMENTS) if tool.strict or self._forced else None
                self._demands.append(_Demand(schema, tool.strict, chat.syntax.shown_name(tool)))
        if (asked := prompt.response_format) and not self._forced:
            self._demands.append(_Demand({"type": "object"} if asked.schema is None else asked.schema, asked.strict))
        self._search_until = 0.0

    def write(self) -> str:
        """Raises `InvalidRequest` for what was promised and cannot be enforced."""
        self._apply_bounds()
        grammar, error = self._try(self._whole)
        if error:
            self._search_until = time.monotonic() + _SEARCH_SECONDS
            self._check_pattern()
            for demand in self._demands:
                self._fit(demand)
            grammar, error = self._try(self._whole)
        if error and self._drop_what_is_not_strict():
            grammar, error = self._try(self._whole)
        if error:
            param = "tools" if any(demand.tool for demand in self._demands) else "response_format"
            raise InvalidRequest(f"What {param} asks for cannot be enforced: {error}", param)
        if any(demand.loosened for demand in self._demands):
            logger.warning("A reply may miss its schema, which is not strict and cannot be enforced in full")
        return grammar

    def _apply_bounds(self) -> None:
        """Strict schemas come first, so that the others cannot use up their room."""
        room = MAX_SUBSCHEMAS
        for demand in sorted(self._demands, key=lambda demand: demand.may_be_dropped):
            if demand.schema is None:
                continue
            room -= sum(1 for _ in subschemas(demand.schema))
            too_many = f"the request's schemas have over {MAX_SUBSCHEMAS} parts in all"
            reason = too_many if room < 0 else bound_exceeded(demand.schema)
            if reason:
                demand.give_up(reason)
            else:
                demand.schema = without_idle_keywords(demand.schema)

    def _check_pattern(self) -> None:
        if self._pattern and (error := self._try(partial(_pattern_rule, self._pattern))[1]):
            raise InvalidRequest(f"`{self._pattern.param}` cannot be enforced: {error}", self._pattern.param)

    def _fit(self, demand: _Demand) -> None:
        """Takes from a schema that is not strict what cannot be enforced, and refuses a strict one for it."""
        if demand.schema is None or not (error := self._search(partial(self._alone, demand))):
            return
        if demand.strict:
            demand.give_up(next((fault for _, _, fault in self._faults(demand.schema)), error))
        demand.loosened = True
        for schema, keyword, _ in self._faults(demand.schema):
            del schema[keyword]
        for loosen in (_loosen_one_of, _drop_doubtful_keywords):
            if not self._search(partial(self._alone, demand)):
                return
            for _, schema in subschemas(demand.schema):
                loosen(schema)
        if error := self._search(partial(self._alone, demand)):
            demand.give_up(error)

    def _faults(self, root: Schema) -> Iterator[tuple[Schema, str, str]]:
        """Each keyword that cannot be enforced even alone: its schema, its name, and what to tell the client."""
        for path, schema in subschemas(root):
            for keyword in doubtful_keywords(schema):
                alone = {key: schema[key] for key in ("type", keyword) if key in schema}
                if error := self._search(partial(Lark.json, schema=alone)):
                    yield schema, keyword, f"`{'.'.join([*path, keyword])[-200:]}` is not supported ({error})"

    def _drop_what_is_not_strict(self) -> bool:
        dropped = [demand for demand in self._demands if demand.may_be_dropped and demand.schema is not None]
        for demand in dropped:
            demand.give_up("")
        return bool(dropped)

    def _search(self, write_rule: Callable[[Lark], str]) -> str:
        """Finds no fault once the time is up. The whole grammar is tried again in any case."""
        return self._try(write_rule)[1] if time.monotonic() < self._search_until else ""

    def _try(self, write_rule: Callable[[Lark], str]) -> tuple[str, str]:
        """The grammar, and what is wrong with it."""
        lark = Lark()
        try:
            grammar = lark.finish(write_rule(lark))
        except ValueError as error:
            return "", str(error)
        return grammar, self._trial.error(grammar)

    def _whole(self, lark: Lark) -> str:
        answers = [lark.json(demand.schema or {}) for demand in self._demands if demand.tool is None]
        if self._pattern and not self._forced:
            answers.append(_pattern_rule(self._pattern, lark))
        text_is_free = not answers and not self._forced
        schemas: Schemas = {demand.tool: demand.schema for demand in self._demands if demand.tool is not None}
        if self._chat and schemas:
            answers.append(self._chat.call_grammar(lark, schemas, parallel=self._parallel, after_text=text_is_free))
        if text_is_free:
            answers.append(lark.any_text())
        return f"{self._reasoning(lark)} {one_of(answers)}"

    def _reasoning(self, lark: Lark) -> str:
        """What precedes the answer."""
        reasoning = self._chat.syntax.reasoning if self._chat else None
        if reasoning is None or self._rendered is None:
            return ""
        end = control(reasoning.end) + (f" {literal(reasoning.marks.gap)}?" if reasoning.marks.gap else "")
        if self._rendered.ends_in_reasoning:
            return f"{lark.any_text()} {end}"
        if self._rendered.may_reason:
            return f"(({control(reasoning.start)} {lark.any_text()})? {end})?"
        return ""

    def _alone(self, demand: _Demand, lark: Lark) -> str:
        if self._chat and demand.tool is not None:
            return self._chat.call_grammar(lark, {demand.tool: demand.schema}, parallel=False, after_text=False)
        return lark.json(demand.schema or {})


def _pattern_rule(pattern: Pattern, lark: Lark) -> str:
    if pattern.choices:
        return lark.choice(pattern.choices)
    return lark.regex(pattern.regex) if pattern.regex else lark.grammar(pattern.grammar)


def _drop_doubtful_keywords(schema: Schema) -> None:
    for keyword in doubtful_keywords(schema):
        del schema[keyword]


def _loosen_one_of(schema: Schema) -> None:
    """llguidance takes `oneOf` only where it can prove that the alternatives exclude each other."""
    if "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")
