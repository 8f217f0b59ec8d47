"""Bodies of OpenAI's Chat Completions API."""

import re
from itertools import pairwise
from typing import Annotated, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from ktlite.server.backend import Conversation, ImagePart, InvalidRequest, Message, Namespace, Tool, ToolCall
from ktlite.server.dialects import fields
from ktlite.server.dialects.choices import ChoiceOptions
from ktlite.server.dialects.content import (
    Content,
    Part,
    image_data,
    input_message,
    join_texts,
    omission,
    parts_of,
    text_of,
)
from ktlite.server.dialects.fields import Name, Schema, ToolChoice, ToolMode, first_given, flat_name
from ktlite.server.generation import GenerationJob

_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_THINK_START = re.compile(r"\s*<(?P<name>(?:\w+:)?think)>\n?")


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None

    def to_call(self, call_id: str, namespace: str | None = None) -> ToolCall:
        return ToolCall(
            id=call_id,
            name=flat_name(namespace, self.name),
            arguments=fields.arguments_text(self.arguments),
            namespace=Namespace(namespace, self.name) if namespace else None,
        )


class ChatToolCall(Struct):
    function: CalledFunction
    id: str | None = None
    namespace: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    refusal: str | None = None
    images: list[Any] | None = None  # Ollama
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None  # Ollama
    reasoning_details: list[Part] | None = None  # OpenRouter
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None  # the form before `tool_calls`
    prefix: bool | None = None  # DeepSeek: continue this message, if it is the last
    partial: bool | None = None  # Moonshot's name for it

    def to_message(self, place: str) -> Message:
        if self.role == "assistant":
            return self._assistant_message()
        parts = list(parts_of(self.content, f"{place}.content"))
        for index, image in enumerate(self.images or ()):
            note = omission("image") if index == 0 else ""  # one for them all
            parts.append(ImagePart(image_data(image), f"{place}.images[{index}]", note))
        if self.role in ("tool", "function"):
            return input_message("tool", parts, self.tool_call_id or "")
        return input_message("user" if self.role == "user" else "system", parts)

    def unfinished_reasoning(self) -> str | None:
        """The reasoning of a message that stops before its answer."""
        reasoning, text = self._reasoning_and_text()
        if not text:
            return reasoning or None
        opening = _THINK_START.match(text)
        return text[opening.end() :] if opening and not reasoning and _think_end(opening) not in text else None

    def _assistant_message(self) -> Message:
        reasoning, text = self._reasoning_and_text()
        # Some clients send reasoning back inside the text, in tags.
        if not reasoning and (opening := _THINK_START.match(text)) and _think_end(opening) in text:
            reasoning, _, text = text[opening.end() :].partition(_think_end(opening))
            if opening[0].endswith("\n"):  # the tags stand on lines of their own
                reasoning = reasoning.removesuffix("\n")
            text = text.lstrip("\n")
        calls = [call.function.to_call(call.id or "", call.namespace) for call in self.tool_calls or ()]
        if self.function_call and not calls:
            calls = [self.function_call.to_call("")]
        return Message(role="assistant", content=text, reasoning=reasoning, tool_calls=tuple(calls))

    def _reasoning_and_text(self) -> tuple[str | None, str]:
        thoughts = []
        texts = []
        for part in self.content if isinstance(self.content, list) else [self.content]:
            if isinstance(part, dict) and part.get("type") in _REASONING_PARTS:
                thoughts.append(_thought(part))
            else:
                texts.append(text_of(part))
        thoughts = thoughts or [_thought(part) for part in self.reasoning_details or ()]
        from_parts = join_texts(thoughts) if thoughts else None
        given = (self.reasoning_content, self.reasoning, self.thinking, from_parts)
        return next(filter(None, given), first_given(*given)), join_texts([*texts, self.refusal or ""])


class ChatFunction(Struct):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    def to_tool(self) -> Tool:
        return Tool(name=self.name, description=self.description, parameters=self.parameters, strict=bool(self.strict))


class ChatNamespace(Struct):
    name: Name
    description: str | None = None


class ChatTool(Struct):
    function: ChatFunction
    type: Literal["function"] | None = None
    strict: bool | None = None  # where some clients put it
    namespace: Name | ChatNamespace | None = None

    def to_tool(self) -> Tool:
        tool = replace(self.function.to_tool(), strict=bool(first_given(self.function.strict, self.strict)))
        if self.namespace is None:
            return tool
        group = ChatNamespace(self.namespace) if isinstance(self.namespace, str) else self.namespace
        namespace = Namespace(group.name, tool.name, group.description)
        return replace(tool, name=flat_name(group.name, tool.name), namespace=namespace)


class AllowedTools(Struct):
    tools: Annotated[list[ChatTool], fields.FEW_TOOLS]
    mode: Literal["auto", "required"] = "auto"


class ChatToolChoice(Struct):
    type: Literal["function", "allowed_tools"] | None = None
    function: ChatFunction | None = None
    namespace: str | None = None
    allowed_tools: AllowedTools | None = None

    def to_choice(self) -> ToolChoice:
        if self.type != "allowed_tools":
            name = fields.required(self.function, "tool_choice.function").name
            return ToolChoice("required", flat_name(self.namespace, name))
        allowed: AllowedTools = fields.required(self.allowed_tools, "tool_choice.allowed_tools")
        return ToolChoice.among((tool.to_tool().name for tool in allowed.tools), allowed.mode)


class ChatOptions(ChoiceOptions, kw_only=True):
    """All of a chat but its messages."""

    tools: Annotated[list[ChatTool], fields.FEW_TOOLS] | None = None
    tool_choice: ToolMode | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def conversation(self, sent: list[ChatMessage]) -> Conversation:
        messages = [message.to_message(f"messages[{index}]") for index, message in enumerate(sent)]
        for index, (previous, message) in enumerate(pairwise(messages), 1):
            # OpenAI takes no image in a tool's message, so agents send a tool's images in a user's.
            if previous.role == "tool" and message.role == "user" and message.parts:
                messages[index] = replace(message, is_aside=True)
        continues = self._continues(sent[-1], messages[-1])
        unfinished = sent[-1].unfinished_reasoning() if continues else None
        if unfinished is not None:
            messages[-1] = Message(role="assistant", reasoning=unfinished)
        choice = self._tool_choice()
        thinking = self.thinking_choice()
        return Conversation(
            messages=tuple(messages),
            tools=fields.checked_tools((tool.to_tool() for tool in self.tools or ()), choice),
            tool_choice=choice.mode,
            forced_tool=choice.forced,
            allowed_tools=choice.allowed,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            response_format=self.json_format(),
            thinking=thinking.enabled,
            effort=thinking.effort,
            adaptive_thinking=thinking.adaptive,
            preserve_thinking=thinking.preserve,
            reasoning_budget=thinking.budget,
            continue_final_message=continues,
            continue_reasoning=unfinished is not None,
        )

    def _continues(self, sent: ChatMessage, last: Message) -> bool:
        continues = fields.asks_to_continue(
            last, continue_final_message=self.continue_final_message, prefix=sent.prefix, partial=sent.partial
        )
        if self.add_generation_prompt is False and not continues:
            raise InvalidRequest(
                "`add_generation_prompt: false` needs `continue_final_message`", "add_generation_prompt"
            )
        return continues

    def _tool_choice(self) -> ToolChoice:
        if isinstance(self.tool_choice, ChatToolChoice):
            return self.tool_choice.to_choice()
        return ToolChoice(self.tool_choice or "auto")


class ChatBody(ChatOptions, kw_only=True):
    messages: Annotated[list[ChatMessage], fields.SOME_MESSAGES]
    max_tokens: fields.Limit | None = None
    max_completion_tokens: fields.Limit | None = None
    logprobs: bool | None = None
    top_logprobs: fields.TopCount | None = None
    functions: list[Any] | None = None
    audio: dict[str, Any] | None = None

    def job(self) -> GenerationJob:
        fields.refuse(self, functions="send them as `tools`", audio="the model writes only text")
        logprobs = (self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None
        max_tokens = self.max_completion_tokens or self.max_tokens
        return self.to_job("chat", [self.conversation(self.messages)], max_tokens, n=self.n, logprobs=logprobs)


def _think_end(opening: re.Match[str]) -> str:
    return f"</{opening['name']}>"


def _thought(part: Part) -> str:
    return text_of(first_given(*map(part.get, ("thinking", "reasoning", "text", "summary"))))
