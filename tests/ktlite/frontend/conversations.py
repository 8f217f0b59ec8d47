"""Short ways to build requests, and to read a reply with no sockets in between."""

import json
from collections import Counter
from dataclasses import dataclass

from ktlite.checkpoint import open_checkpoint
from ktlite.frontend.assembler import Assembler
from ktlite.frontend.prompter import Prompter
from ktlite.messages import Output, Ready
from ktlite.server.backend import (
    Conversation,
    Delta,
    GenerationRequest,
    Message,
    ResponseFormat,
    Tool,
    ToolCall,
)
from tests.ktlite.family.chat.checkpoints import spelt_out, vocab_size
from tests.ktlite.family.chat.streams import gather


def schema(required, **properties):
    return {"type": "object", "properties": properties, "required": required}


READ = Tool(
    name="read_file",
    description="Read a file",
    parameters=schema(["path"], path={"type": "string"}, limit={"type": "integer"}),
)
GREP = Tool(
    name="grep",
    parameters=schema([], pattern={"type": "string"}, globs={"type": "array"}, ignore_case={"type": "boolean"}),
)
TOOLS = (READ, GREP)


def user(text):
    return Message(role="user", content=text)


def chat(*messages, **options):
    return Conversation(messages=messages or (user("Hi"),), **options)


def to_message(message):
    return Message(
        role=message["role"],
        content=message.get("content") or "",
        reasoning=message.get("reasoning_content"),
        tool_calls=tuple(ToolCall(id=call["id"], **call["function"]) for call in message.get("tool_calls", [])),
        tool_call_id=message.get("tool_call_id", ""),
    )


def from_case(case):
    """One of DeepSeek's prompt cases."""
    return chat(
        *map(to_message, case["messages"]),
        tools=tuple(Tool(**tool["function"]) for tool in case.get("tools", [])),
        thinking=case["thinking"],
        effort=case["effort"],
        response_format=ResponseFormat(case["response_schema"]) if "response_schema" in case else None,
    )


@dataclass
class Reply:
    events: list
    repairs: Counter

    @property
    def text(self):
        return "".join(event.text for event in self.events if isinstance(event, Delta))

    @property
    def reasoning(self):
        return "".join(event.reasoning for event in self.events if isinstance(event, Delta))

    @property
    def calls(self):
        return [(call.name, json.loads(call.arguments)) for call in self.message.tool_calls]

    @property
    def finish(self):
        return self.events[-1]

    @property
    def message(self):
        whole = (call for call in gather(self.events) if not call.abandoned)
        calls = (ToolCall(id=call.id, name=call.name, arguments=call.arguments) for call in whole)
        return Message(role="assistant", content=self.text, reasoning=self.reasoning, tool_calls=tuple(calls))


class FrontEnd:
    def __init__(self, folder, max_model_len=1 << 16):
        self.prompter = Prompter(open_checkpoint(folder))
        self.tokenizer = self.prompter.tokenizer
        self.engine = Ready(max_model_len=max_model_len, vocab_size=vocab_size(folder) if self.tokenizer else 100)

    def prepare(self, prompt, **options):
        return self.prompter.prepare(GenerationRequest(prompt=prompt, **options), self.engine)

    def prompt_text(self, conversation):
        return self.tokenizer.decode(self.prompter.tokenize(conversation))

    def reply(self, prompt, sampled, cut_off=False, **options):
        """`sampled` is token ids, or text with its control tokens spelt out."""
        job, repairs = self.prepare(prompt, **options), Counter()
        tokens = self.tokenizer.encode_raw(sampled) if isinstance(sampled, str) else sampled
        ending = [] if cut_off else job.generate.stop_tokens[:1]
        output = Output(id="", tokens=tokens + ending, finish="length" if cut_off else "stop")
        return Reply(list(Assembler(self.prompter, job, repairs).events(output)), repairs)

    def stream(self, prompt, text, cut_off=False, **options):
        """With a token for each character, and the calls streamed."""
        return self.reply(prompt, spelt_out(self.tokenizer, text), cut_off, stream_calls=True, **options)
