"""From `LLM`'s arguments to requests. They pass through the HTTP API's bodies, so both accept and refuse the same."""

import difflib
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import msgspec

from ktlite.errors import KtliteError
from ktlite.server.backend import Effort, InvalidRequest
from ktlite.server.dialects.chat_request import ChatBody
from ktlite.server.dialects.completions import CompletionBody
from ktlite.server.dialects.content import notes_for
from ktlite.server.foreign import respell
from ktlite.server.generation import GenerationJob

Prompt = str | list[int]
Messages = str | Sequence[Mapping[str, Any]]


class Options(TypedDict, total=False):
    max_tokens: int | None
    min_tokens: int
    stop: str | list[str]
    ignore_eos: bool
    seed: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: dict[int, float]
    logprobs: bool
    cache_prompt: bool


class ChatOptions(Options, total=False):
    thinking: bool
    reasoning_effort: Effort
    preserve_thinking: bool
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    response_format: dict[str, Any]
    continue_final_message: bool


def completion_job(prompt: Prompt, options: Options) -> GenerationJob:
    _check_names(options, Options)
    return _job(CompletionBody, {**options, "prompt": [prompt], "logprobs": 0 if options.get("logprobs") else None})


def chat_job(messages: Messages, options: ChatOptions, can_see: bool = False) -> GenerationJob:
    _check_names(options, ChatOptions)
    body: dict[str, Any] = {**options, "messages": messages}
    if isinstance(messages, str):
        body["messages"] = [{"role": "user", "content": messages}]
    body["chat_template_kwargs"] = {"thinking": body.pop("thinking", None)}
    with notes_for(can_see):
        return _job(ChatBody, body)


def _check_names(options: Mapping[str, Any], known: type) -> None:
    for name in options:
        if name not in known.__annotations__:
            nearest = difflib.get_close_matches(name, known.__annotations__, n=1, cutoff=0)[0]
            raise KtliteError(f"There is no option {name!r} here. The nearest is {nearest!r}.")


def _job(kind: type[ChatBody | CompletionBody], body: dict[str, Any]) -> GenerationJob:
    respell(body, kind.__struct_fields__)
    try:
        json.dumps([body.get("tools"), body.get("response_format")])  # their schemas would pass with any Python object
        return msgspec.convert(body, kind, str_keys=True).job()
    except (TypeError, msgspec.ValidationError, InvalidRequest) as error:
        raise KtliteError(f"The request is not valid: {error}") from None
