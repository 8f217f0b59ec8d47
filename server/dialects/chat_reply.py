"""Replies of OpenAI's Chat Completions API."""

from dataclasses import dataclass, field

from ktlite.server.backend import CallArguments, CallStart, Delta, Finish
from ktlite.server.dialects.chat_request import ChatBody
from ktlite.server.dialects.choices import ChoicesReply
from ktlite.server.dialects.reply import Json, logprobs_entry


@dataclass
class ChatChoice:
    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    calls: list[tuple[CallStart, list[str]]] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, body: ChatBody, model: str) -> None:
        super().__init__(body.job(), body, model)
        self._choices = [ChatChoice() for _ in range(self.job.choices)]
        self._started = False
        offered = (tool.to_tool() for tool in body.tools or ())
        self._namespaces = {tool.name: tool.namespace for tool in offered if tool.namespace}

    def on_delta(self, choice: int, delta: Delta) -> None:
        state = self._choices[choice]
        change = {}
        logprobs = None
        if delta.reasoning:
            state.reasoning.append(delta.reasoning)
            change["reasoning_content"] = delta.reasoning
        if delta.text:
            state.text.append(delta.text)
            change["content"] = delta.text
        if delta.logprobs is not None:
            state.logprobs.append(logprobs_entry(delta.logprobs))
            logprobs = {"content": state.logprobs[-1:]}
        self.send_choice(choice, {"delta": self._with_role(change), "logprobs": logprobs}, delta)

    def on_call(self, choice: int, call: CallStart) -> None:
        self._choices[choice].calls.append((call, []))
        self._send_call(choice, self._call_fields(call, ""))

    def on_arguments(self, choice: int, piece: CallArguments) -> None:
        self._choices[choice].calls[-1][1].append(piece.text)
        self._send_call(choice, {"function": {"arguments": piece.text}})

    def on_abandoned(self, choice: int) -> None:
        """This API has no word for it. Its clients parse the arguments, which are no JSON."""

    def on_finish(self, choice: int, finish: Finish) -> None:
        self.send_choice(choice, {"delta": self._with_role({}), "finish_reason": finish.reason}, finish)

    def whole_choice(self, index: int) -> Json:
        state = self._choices[index]
        message: Json = {"role": "assistant", "content": "".join(state.text)}
        if state.reasoning:
            message["reasoning_content"] = "".join(state.reasoning)
        if state.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [self._call_fields(call, "".join(pieces)) for call, pieces in state.calls]
        return {"message": message, "logprobs": {"content": state.logprobs} if state.logprobs else None}

    def _call_fields(self, call: CallStart, arguments: str) -> Json:
        namespace = self._namespaces.get(call.name)
        function = {"name": namespace.member if namespace else call.name, "arguments": arguments}
        fields: Json = {"id": call.id, "type": "function", "function": function}
        if namespace:
            fields["namespace"] = namespace.name
        return fields

    def _send_call(self, choice: int, fields: Json) -> None:
        call = {"index": len(self._choices[choice].calls) - 1, **fields}
        self.send_choice(choice, {"delta": self._with_role({"tool_calls": [call]})})

    def _with_role(self, change: Json) -> Json:
        """A lone choice's role rides on its first token. Several are opened just before the first token of any.

        OpenAI's SDK needs choices to appear in order, and counts the logprobs in a later choice's first chunk twice.
        """
        if self._started:
            return change
        self._started = True
        opening = {"role": "assistant", "content": ""}
        if self.job.choices == 1:
            return opening | change
        for index in range(self.job.choices):
            self.send_choice(index, {"delta": opening})
        return change
