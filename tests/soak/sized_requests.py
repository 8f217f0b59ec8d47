"""Requests with a chosen count of messages, tools or stop strings, and the front end's whole work on one."""

import itertools
import json
import tracemalloc
from collections import Counter
from collections.abc import Callable
from typing import Any

from ktlite.frontend.assembler import Assembler
from ktlite.frontend.prompter import Prompter
from ktlite.messages import Output, Ready
from ktlite.server.dialects.chat_request import ChatBody
from ktlite.server.dialects.messages_request import MessagesBody
from ktlite.server.dialects.responses_request import ResponsesBody
from ktlite.server.limits import MAX_MESSAGES, MAX_STOP_STRINGS, MAX_TOOLS
from ktlite.server.wire import decode

BODIES: dict[str, Any] = {"chat": ChatBody, "messages": MessagesBody, "responses": ResponsesBody}
USUAL = {"messages": 100, "tools": 20, "stop strings": 4}
LIMITS = {"messages": MAX_MESSAGES, "tools": MAX_TOOLS, "stop strings": MAX_STOP_STRINGS}
CASES = [case for case in itertools.product(BODIES, USUAL) if case != ("responses", "stop strings")]  # it has none

_ENGINE = Ready(max_model_len=1 << 20, vocab_size=1 << 20)


def request(api: str, kind: str, count: int, tag: str) -> bytes:
    """Requests with different tags share no text, so none finds another's tokens in a cache."""
    texts = [f"The fox reads file {tag}-{number}, and then it answers." for number in range(count)]
    roles = itertools.cycle(["user", "assistant"])
    turns = [{"role": next(roles), "content": text} for text in (texts if kind == "messages" else [])]
    body: dict[str, Any] = {"input" if api == "responses" else "messages": [*turns, {"role": "user", "content": tag}]}
    if kind == "tools":
        body["tools"] = [_tool(api, f"tool_{number}", text) for number, text in enumerate(texts)]
    if kind == "stop strings":
        body["stop" if api == "chat" else "stop_sequences"] = texts
    return json.dumps(body).encode()


def _tool(api: str, name: str, text: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {key: {"type": "string", "description": text} for key in "abc"}}
    if api == "messages":
        return {"name": name, "description": text, "input_schema": schema}
    function = {"name": name, "description": text, "parameters": schema}
    return {"type": "function"} | ({"function": function} if api == "chat" else function)


def handle(prompter: Prompter, api: str, body: bytes) -> None:
    job = prompter.prepare(decode(body, BODIES[api]).job().requests[0], _ENGINE)
    assert prompter.tokenizer
    tokens = prompter.tokenizer.encode_raw("</think>" + "The fox reads on. " * 200)[:200]
    list(Assembler(prompter, job, Counter()).events(Output(id="", tokens=tokens, finish="length")))


def peak_bytes(work: Callable[[], None]) -> int:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
