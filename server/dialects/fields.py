"""Fields that the dialects share. Every optional one admits null, which means absent."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ktlite.server import limits
from ktlite.server.backend import (
    MAX_TOP_LOGPROBS,
    Effort,
    GenerationRequest,
    InvalidRequest,
    Prompt,
    ResponseFormat,
    Sampling,
    Tool,
)
from ktlite.server.generation import Job

Schema = dict[str, Any]
Count = Annotated[int, Meta(ge=0)]
Limit = Annotated[int, Meta(ge=1)]
TokenId = Annotated[int, Meta(ge=0, le=limits.MAX_INTEGER)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Name = Annotated[str, Meta(pattern=r'^[^\s"<>]+$(?!\n)', max_length=limits.MAX_NAME_LENGTH)]
StopString = Annotated[str, Meta(max_length=limits.MAX_STOP_LENGTH)]
StopStrings = Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)]
LogitBias = Annotated[dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=limits.MAX_LOGIT_BIASES)]
EffortName = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolMode = Literal["auto", "none", "required"]

SOME_MESSAGES = Meta(min_length=1, max_length=limits.MAX_MESSAGES)
FEW_TOOLS = Meta(max_length=limits.MAX_TOOLS)
EFFORTS: dict[str | None, Effort] = {
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "high",
    "max": "max",
}


class Options(Struct, kw_only=True):
    """What every generating route takes, including the extensions that other open servers made usual."""

    model: str | None = None  # any name will do
    stream: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1, le=limits.MAX_INTEGER)] | None = None  # -1 and 0 keep every token
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: LogitBias | None = None
    seed: int | None = None  # -1 is random
    min_tokens: Count | None = None
    ignore_eos: bool | None = None
    cache_prompt: bool | None = None
    cache_salt: Annotated[str, Meta(max_length=limits.MAX_SALT_LENGTH)] | None = None
    stop_token_ids: list[Any] | None = None
    structured_outputs: Any = None
    guided_json: Any = None

    def to_job(
        self,
        api: str,
        prompts: Iterable[Prompt],
        max_tokens: int | None,
        *,
        stop: str | list[str] | None = None,
        n: int | None = None,
        logprobs: int | None = None,
        echo: bool = False,
    ) -> Job:
        use_format = "ask for a JSON schema in the API's own field"
        refuse(self, stop_token_ids="use stop strings", structured_outputs=use_format, guided_json=use_format)
        stops = [stop] if isinstance(stop, str) else stop or []
        requests = tuple(
            GenerationRequest(
                prompt=prompt,
                sampling=self._sampling(),
                max_tokens=max_tokens and min(max_tokens, limits.MAX_INTEGER),
                min_tokens=min(self.min_tokens or 0, limits.MAX_INTEGER),
                stop=tuple(dict.fromkeys(filter(None, stops))),
                ignore_eos=bool(self.ignore_eos),
                logprobs=logprobs,
                echo=echo,
                cache_prompt=self.cache_prompt is not False,
                cache_salt=self.cache_salt or "",
            )
            for prompt in prompts
        )
        seed = None if self.seed == -1 else self.seed
        return Job(api=api, requests=requests, n=n or 1, seed=seed, stream=bool(self.stream))

    def _sampling(self) -> Sampling:
        only_the_best = self.top_p == 0
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p or None,
            top_k=1 if only_the_best else self.top_k and max(self.top_k, 0),
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias or {},
        )


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"] | None = None

    @property
    def enabled(self) -> bool | None:
        return None if self.type is None else self.type != "disabled"


class Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Schema | None = None

    def to_response_format(self, param: str) -> ResponseFormat | None:
        if self.type != "json_schema":
            return ResponseFormat() if self.type == "json_object" else None
        return ResponseFormat(checked_schema(required(self.schema, f"{param}.schema"), param))


class Part(Struct):
    """A piece of a message in either of OpenAI's APIs."""

    type: str | None = None
    text: str | None = None
    refusal: str | None = None

    def to_text(self) -> str:
        return first_given(self.text, self.refusal, omission(self.type))


def text_of(content: str | list[Part] | None) -> str:
    return join_texts(part.to_text() for part in content) if isinstance(content, list) else content or ""


def join_texts(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def omission(kind: str | None) -> str:
    """Stands for content that the model cannot read. A refusal would recur on every later turn."""
    return f"[{(kind or 'unknown')[:40]} content omitted: this model reads only text]"


def thinks_at(effort: EffortName | None) -> bool | None:
    return None if effort is None else effort != "none"


def first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def required(value: Any, param: str) -> Any:
    if value is None:
        raise InvalidRequest(f"`{param}` is required", param)
    return value


def refuse(body: Struct, **remedies: str) -> None:
    """For fields that would change the result, were they ignored."""
    for name, remedy in remedies.items():
        if getattr(body, name):
            raise InvalidRequest(f"`{name}` is not supported: {remedy}", name)


def checked_schema(schema: Schema | None, param: str) -> Schema | None:
    if len(msgspec.json.encode(schema)) > limits.MAX_SCHEMA_BYTES:
        raise InvalidRequest(f"a schema in `{param}` is larger than {limits.MAX_SCHEMA_BYTES >> 10} KiB", param)
    return schema


def checked_tools(tools: Iterable[Tool], mode: ToolMode, forced: str | None) -> tuple[Tool, ...]:
    """The first definition of each name."""
    by_name: dict[str, Tool] = {}
    for tool in tools:
        checked_schema(tool.parameters, "tools")
        by_name.setdefault(tool.name, tool)
        if len(by_name) > limits.MAX_TOOLS:
            raise InvalidRequest(f"the request defines more than {limits.MAX_TOOLS} tools", "tools")
    if forced is not None and forced not in by_name:
        raise InvalidRequest(f"`tool_choice` names {forced!r}, which is not among `tools`", "tool_choice")
    if mode == "required" and not by_name:
        raise InvalidRequest("`tool_choice` demands a call, but there are no `tools`", "tool_choice")
    return tuple(by_name.values())


def arguments_text(arguments: Any) -> str:
    return (arguments if isinstance(arguments, str) else msgspec.json.encode(arguments or {}).decode()) or "{}"
