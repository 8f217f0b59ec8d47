"""Bodies of OpenAI's Chat Completions API."""

from typing import Annotated, Any, Literal

from msgspec import Struct

from ktlite.server.backend import Conversation, InvalidRequest, Message, ResponseFormat, Tool, ToolCall
from ktlite.server.dialects import fields
from ktlite.server.dialects.choices import ChoiceOptions
from ktlite.server.dialects.fields import EffortName, Name, Schema, ToolMode, first_given
from ktlite.server.generation import Job


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ChatToolCall(Struct):
    function: CalledFunction
    id: str | None = None

    def to_call(self) -> ToolCall:
        arguments = fields.arguments_text(self.function.arguments)
        return ToolCall(id=self.id or "", name=self.function.name, arguments=arguments)


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[fields.Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None

    def to_message(self) -> Message:
        content = fields.text_of(self.content)
        if self.role == "assistant":
            calls = tuple(call.to_call() for call in self.tool_calls or ())
            reasoning = first_given(self.reasoning_content, self.reasoning)
            return Message(role="assistant", content=content, reasoning=reasoning, tool_calls=calls)
        if self.role in ("tool", "function"):
            return Message(role="tool", content=content, tool_call_id=self.tool_call_id or "")
        return Message(role="user" if self.role == "user" else "system", content=content)


class ChatFunction(Struct):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    def to_tool(self) -> Tool:
        return Tool(name=self.name, description=self.description, parameters=self.parameters, strict=bool(self.strict))


class ChatTool(Struct):
    """A tool's definition, or a `tool_choice` that names one."""

    function: ChatFunction
    type: Literal["function"] | None = None


class NamedSchema(Struct):
    schema: Schema | None = None


class ChatFormat(fields.Format):
    json_schema: NamedSchema | None = None


class TemplateOptions(Struct):
    thinking: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: EffortName | None = None


class ChatOptions(ChoiceOptions, kw_only=True):
    """All of a chat but its messages."""

    tools: Annotated[list[ChatTool], fields.FEW_TOOLS] | None = None
    tool_choice: ToolMode | ChatTool | None = None
    parallel_tool_calls: bool | None = None
    response_format: ChatFormat | None = None
    reasoning_effort: EffortName | None = None
    thinking: fields.Thinking | None = None
    chat_template_kwargs: TemplateOptions | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def conversation(self, messages: list[ChatMessage]) -> Conversation:
        if self.continue_final_message and (messages[-1].role != "assistant" or messages[-1].tool_calls):
            raise InvalidRequest(
                "`continue_final_message` needs a last message from the assistant, without calls",
                "continue_final_message",
            )
        if self.add_generation_prompt is False and not self.continue_final_message:
            raise InvalidRequest(
                "`add_generation_prompt: false` needs `continue_final_message`", "add_generation_prompt"
            )
        mode, forced = self._tool_choice()
        template = self.chat_template_kwargs or TemplateOptions()
        effort = self.reasoning_effort or template.reasoning_effort
        switches = (template.thinking, template.enable_thinking, self.thinking and self.thinking.enabled)
        return Conversation(
            messages=tuple(message.to_message() for message in messages),
            tools=fields.checked_tools((tool.function.to_tool() for tool in self.tools or ()), mode, forced),
            tool_choice=mode,
            forced_tool=forced,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            response_format=self._response_format(),
            thinking=first_given(*switches, fields.thinks_at(effort)),
            effort=fields.EFFORTS.get(effort),
            continue_final_message=bool(self.continue_final_message),
        )

    def _tool_choice(self) -> tuple[ToolMode, str | None]:
        if isinstance(self.tool_choice, ChatTool):
            return "required", self.tool_choice.function.name
        return self.tool_choice or "auto", None

    def _response_format(self) -> ResponseFormat | None:
        if (given := self.response_format) is None:
            return None
        schema = given.json_schema.schema if given.json_schema else given.schema
        return fields.Format(given.type, schema).to_response_format("response_format.json_schema")


class ChatBody(ChatOptions, kw_only=True):
    messages: Annotated[list[ChatMessage], fields.SOME_MESSAGES]
    max_tokens: fields.Limit | None = None
    max_completion_tokens: fields.Limit | None = None
    logprobs: bool | None = None
    top_logprobs: fields.TopCount | None = None
    functions: list[Any] | None = None
    audio: dict[str, Any] | None = None

    def job(self) -> Job:
        fields.refuse(self, functions="send them as `tools`", audio="the model writes only text")
        logprobs = (self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None
        max_tokens = self.max_completion_tokens or self.max_tokens
        prompts = [self.conversation(self.messages)]
        return self.to_job("chat", prompts, max_tokens, stop=self.stop, n=self.n, logprobs=logprobs)
