"""How the front end's time and memory grow with a request's size, and how soon it refuses one past the limits.

    python benchmarks/request_size.py FOLDER

FOLDER needs a checkpoint's config and tokenizer files, and no weights. Each request is parsed, rendered and tokenized
with nothing cached, and a reply of 200 tokens is scanned for its stop strings. Memory is Python's peak.
"""

import argparse
import itertools
import json
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ktlite.checkpoint import open_checkpoint
from ktlite.frontend.assembler import Assembler
from ktlite.frontend.prompter import Prompter
from ktlite.messages import Output, Ready
from ktlite.server.backend import InvalidRequest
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


def _milliseconds(prompter: Prompter, api: str, kind: str, count: int) -> float:
    best = float("inf")
    for attempt in range(5):
        body, started = request(api, kind, count, f"{api}{count}-{attempt}"), time.perf_counter()
        with suppress(*[InvalidRequest] * (count > LIMITS[kind])):
            handle(prompter, api, body)
        best = min(best, time.perf_counter() - started)
    return 1000 * best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    prompter = Prompter(open_checkpoint(parser.parse_args().folder))
    for api, kind in CASES:
        figures = []
        for count in (USUAL[kind], 10 * USUAL[kind]):
            peak = peak_bytes(partial(handle, prompter, api, request(api, kind, count, f"{api}{count}")))
            figures.append(f"{count}: {_milliseconds(prompter, api, kind, count):.1f} ms, {peak / 1e3:.0f} kB")
        refusal = _milliseconds(prompter, api, kind, LIMITS[kind] + 1)
        print(f"{api}, {kind}", *figures, f"{LIMITS[kind] + 1}: refused in {refusal:.1f} ms", sep=" | ")


if __name__ == "__main__":
    main()
