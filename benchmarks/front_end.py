"""How long the front end holds up an agent's turn: from its HTTP request to the `Generate` that the scheduler receives.

    python benchmarks/front_end.py FOLDER [--tokens 100000] [--turns 20]

FOLDER needs a checkpoint's config and tokenizer files, and no weights. The conversation is made of tool results that
hold Python's own library, and each timed turn adds one of them. The server, the client and a scheduler that answers at
once share this process, so the CPU time includes all three.
"""

import argparse
import asyncio
import http.client
import itertools
import json
import socket
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import uvicorn
import zmq

from ktlite.checkpoint import open_checkpoint
from ktlite.frontend.engine_client import EngineClient
from ktlite.messages import Addresses, Generate, Output, Outputs, Ready
from ktlite.server import ServerSettings, create_app

RESULT_CHARACTERS = 2000
SYSTEM = "You are a coding agent. " * 400
SCHEMA = {"type": "object", "properties": {name: {"type": "string", "description": name * 40} for name in "abcdef"}}
TOOLS = [{"name": f"tool_{index}", "description": "Does one thing well. " * 30} for index in range(20)]
ARGUMENTS = {"a": "src/main.py"}

Body = dict[str, Any]


def chat_body(results: list[str]) -> Body:
    messages: list[Body] = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Go"}]
    for index, result in enumerate(results):
        function = {"name": "tool_0", "arguments": json.dumps(ARGUMENTS)}
        call = {"id": f"c{index}", "type": "function", "function": function}
        messages.append({"role": "assistant", "reasoning_content": f"Step {index}.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"c{index}", "content": result})
    tools = [{"type": "function", "function": tool | {"parameters": SCHEMA}} for tool in TOOLS]
    return {"messages": messages, "tools": tools}


def messages_body(results: list[str]) -> Body:
    messages: list[Body] = [{"role": "user", "content": "Go"}]
    for index, result in enumerate(results):
        call = {"type": "tool_use", "id": f"c{index}", "name": "tool_0", "input": ARGUMENTS}
        answer = {"type": "tool_result", "tool_use_id": f"c{index}", "content": result}
        messages.append({"role": "assistant", "content": [{"type": "thinking", "thinking": f"Step {index}."}, call]})
        messages.append({"role": "user", "content": [answer]})
    tools = [tool | {"input_schema": SCHEMA} for tool in TOOLS]
    return {"system": SYSTEM, "messages": messages, "tools": tools, "max_tokens": 32000}


def responses_body(results: list[str]) -> Body:
    items: list[Body] = [{"role": "developer", "content": SYSTEM}, {"role": "user", "content": "Go"}]
    for index, result in enumerate(results):
        call = {"call_id": f"c{index}", "name": "tool_0", "arguments": json.dumps(ARGUMENTS)}
        items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": f"Step {index}."}]})
        items.append({"type": "function_call", **call})
        items.append({"type": "function_call_output", "call_id": f"c{index}", "output": result})
    return {"input": items, "tools": [tool | {"type": "function", "parameters": SCHEMA} for tool in TOOLS]}


ROUTES = {"/v1/chat/completions": chat_body, "/v1/messages": messages_body, "/v1/responses": responses_body}


def tool_results() -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        text = path.read_text("utf-8", "replace")
        yield from (text[start : start + RESULT_CHARACTERS] for start in range(0, len(text), RESULT_CHARACTERS))


class Stopwatch:
    """Plays both the agent and the scheduler."""

    def __init__(self, port: int, addresses: Addresses) -> None:
        self._http = http.client.HTTPConnection("127.0.0.1", port)
        self._requests: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL)
        self._replies: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
        self._requests.connect(addresses.requests)
        self._replies.connect(addresses.replies)
        self._replies.send(msgspec.msgpack.encode(Ready(max_model_len=1 << 20, vocab_size=1 << 20)))

    def turn(self, route: str, results: list[str]) -> tuple[float, float, int]:
        """Milliseconds on the clock and on the CPU, and the prompt's tokens."""
        body = json.dumps(ROUTES[route](results) | {"model": "any", "stream": True}).encode()
        wall, cpu = time.perf_counter(), time.process_time()
        self._http.request("POST", route, body, {"Content-Type": "application/json"})
        if not self._requests.poll(30_000):
            raise SystemExit(f"The server refused the request: {self._http.getresponse().read().decode()}")
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        request = msgspec.msgpack.decode(self._requests.recv(), type=Generate)
        ending = Output(id=request.id, tokens=request.stop_tokens[:1], finish="stop")
        self._replies.send(msgspec.msgpack.encode(Outputs([ending])))
        self._http.getresponse().read()
        return 1000 * wall, 1000 * cpu, len(request.prompt)

    def report(self, tokens: int, turns: int) -> None:
        print(f"{'route':22}{'tokens':>8}{'first turn':>12}{'median':>10}{'slowest':>10}{'median CPU':>12}")
        supply = tool_results()  # never repeats, so each route's first turn is tokenized from scratch
        for route in ROUTES:
            head = self.turn(route, [])[2]
            each = (self.turn(route, list(itertools.islice(supply, 20)))[2] - head) / 20
            results = list(itertools.islice(supply, round((tokens - head) / each)))
            first = self.turn(route, results)[0]
            while self.turn(route, results)[2] < tokens:
                results += itertools.islice(supply, 5)
            timed = []
            for _ in range(turns):
                results.append(next(supply))
                timed.append(self.turn(route, results))
            wall, cpu, lengths = zip(*timed, strict=True)
            figures = f"{first:9.0f} ms{statistics.median(wall):7.1f} ms{max(wall):7.1f} ms"
            print(f"{route:22}{lengths[-1]:8}{figures}{statistics.median(cpu):9.1f} ms")


async def main(folder: Path, tokens: int, turns: int) -> None:
    with tempfile.TemporaryDirectory() as sockets, socket.create_server(("127.0.0.1", 0)) as listener:
        addresses = Addresses.inside(Path(sockets))
        client = EngineClient(open_checkpoint(folder), "benchmark", addresses)
        server = uvicorn.Server(uvicorn.Config(create_app(client, ServerSettings()), log_config=None))
        receiving, serving = asyncio.create_task(client.run()), asyncio.create_task(server.serve([listener]))
        stopwatch = Stopwatch(listener.getsockname()[1], addresses)
        await client.wait_ready()
        await asyncio.to_thread(stopwatch.report, tokens, turns)
        server.should_exit = True
        receiving.cancel()
        await serving
        client.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--turns", type=int, default=20)
    asyncio.run(main(**vars(parser.parse_args())))
