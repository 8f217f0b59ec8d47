"""Types and checks of the fields that the dialects share. Every optional one admits null, which means absent."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ktlite.server import limits
from ktlite.server.backend import MAX_TOP_LOGPROBS, InvalidRequest, Message, Tool

Schema = dict[str, Any]
Count = Annotated[int, Meta(ge=0)]
Limit = Annotated[int, Meta(ge=1)]
TokenId = Annotated[int, Meta(ge=0, le=limits.MAX_INTEGER)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Name = Annotated[str, Meta(pattern=r'^[^\s"<>]+$(?!\n)', max_length=limits.MAX_NAME_LENGTH)]
StopString = Annotated[str, Meta(max_length=limits.MAX_STOP_LENGTH)]
StopStrings = Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)]
ToolMode = Literal["auto", "none", "required"]

SOME_MESSAGES = Meta(min_length=1, max_length=limits.MAX_MESSAGES)
FEW_TOOLS = Meta(max_length=limits.MAX_TOOLS)


class ToolChoice(Struct, frozen=True):
    """Any dialect's `tool_choice`, in the terms of `Conversation`."""

    mode: ToolMode = "auto"
    forced: str | None = None
    allowed: tuple[str, ...] | None = None

    @classmethod
    def among(cls, names: Iterable[str], mode: ToolMode) -> "ToolChoice":
        allowed = tuple(dict.fromkeys(names))
        if not allowed and mode == "required":
            raise InvalidRequest("`tool_choice` demands a call, but allows no tool that this server has", "tool_choice")
        return cls(mode, allowed=allowed) if allowed else cls("none")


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


def check_size(constraint: Any, param: str) -> None:
    if len(msgspec.json.encode(constraint)) > limits.MAX_SCHEMA_BYTES:
        raise InvalidRequest(f"what `{param}` asks to enforce is over {limits.MAX_SCHEMA_BYTES >> 10} KiB", param)


def checked_tools(tools: Iterable[Tool], choice: ToolChoice) -> tuple[Tool, ...]:
    """The first definition of each name."""
    by_name: dict[str, Tool] = {}
    for tool in tools:
        if tool.strict:
            check_size(tool.parameters, "tools")
        by_name.setdefault(tool.name, tool)
        if len(by_name) > limits.MAX_TOOLS:
            raise InvalidRequest(f"the request defines more than {limits.MAX_TOOLS} tools", "tools")
    for name in (choice.forced, *(choice.allowed or ())):
        if name is not None and name not in by_name:
            raise InvalidRequest(f"`tool_choice` names {name!r}, which is not among `tools`", "tool_choice")
    if choice.mode == "required" and not by_name:
        raise InvalidRequest("`tool_choice` demands a call, but there are no `tools`", "tool_choice")
    return tuple(by_name.values())


def refuse_hosted_only(hosted: Sequence[str], tools: Sequence[Tool]) -> None:
    """Beside functions a hosted tool is skipped. Alone it is the request's purpose, and an answer would fake it."""
    if hosted and not tools:
        raise InvalidRequest(
            f"this server has no {hosted[0][:40]!r}: it cannot search or run any other hosted tool, "
            "and the request offers no function",
            "tools",
        )


def asks_to_continue(last: Message, **switches: bool | None) -> bool:
    """Whether any of these fields asks to continue the last message."""
    param = next((name for name, value in switches.items() if value), None)
    if param and not can_continue(last):
        raise InvalidRequest(f"`{param}` needs a last message from the assistant, without calls", param)
    return param is not None


def can_continue(last: Message) -> bool:
    return last.role == "assistant" and not last.tool_calls


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def arguments_text(arguments: Any) -> str:
    return (arguments if isinstance(arguments, str) else msgspec.json.encode(arguments or {}).decode()) or "{}"
