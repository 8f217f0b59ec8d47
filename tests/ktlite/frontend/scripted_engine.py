"""A scheduler that plays scripted replies over the real sockets, and the real server in front of it."""

import asyncio
import socket
import tempfile
import threading
from collections import deque
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import uvicorn
import zmq

from ktlite.checkpoint import open_checkpoint
from ktlite.frontend.engine_client import EngineClient
from ktlite.messages import Abort, Addresses, Generate, Logprob, Output, Outputs, Ready, from_frames
from ktlite.server import ServerSettings, create_app


@dataclass
class Unfinished:
    """A reply that gets no stop token."""

    tokens: list[int]
    finish: str | None  # "length" or "error"; None leaves the request open


class ScriptedEngine(threading.Thread):
    """`script(generate)` gives a reply's token ids, an `Unfinished`, or None to leave the request open.

    Each token goes out on its own, and the request's first stop token is added to a reply.
    `cached_tokens` is what a perfect prefix cache would report.
    """

    def __init__(self, addresses, script, vocab_size, max_model_len=1 << 17, ready=True, can_see=False):
        super().__init__(daemon=True)
        self.script = script
        self.requests = []
        self.replies = {}  # by request id: the tokens that were played, with the stop token
        self.aborted = []
        self.shut_down = False
        self._addresses = addresses
        self._outbox = deque(
            [Ready(max_model_len=max_model_len, vocab_size=vocab_size, can_see=can_see)] if ready else []
        )
        self._stopping = threading.Event()

    def send(self, message):
        self._outbox.append(message)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self.join()

    def run(self):
        with zmq.Context() as context, context.socket(zmq.PULL) as inward, context.socket(zmq.PUSH) as outward:
            outward.linger = outward.hwm = 0
            inward.connect(self._addresses.requests)
            outward.connect(self._addresses.replies)
            while not self._stopping.is_set():
                while self._outbox:
                    outward.send(msgspec.msgpack.encode(self._outbox.popleft()))
                if inward.poll(5):
                    self._handle(from_frames([frame.buffer for frame in inward.recv_multipart(copy=False)]))

    def _handle(self, message):
        if isinstance(message, Abort):
            self.aborted.append(message.id)
        elif not isinstance(message, Generate):
            self.shut_down = True
        else:
            self.requests.append(message)
            if (reply := self.script(message)) is not None:
                self._play(message, reply)

    def _play(self, request, reply):
        is_unfinished = isinstance(reply, Unfinished)
        tokens = reply.tokens if is_unfinished else [*reply, *request.stop_tokens[:1]][: request.max_tokens]
        histories = [[*old.prompt, *self.replies.get(old.id, [])] for old in self.requests[:-1]]
        cached = max((_shared_length(request.prompt[:-1], history) for history in histories), default=0)
        self.replies[request.id] = tokens
        outputs = [Output(id=request.id, tokens=[token]) for token in tokens] or [Output(id=request.id)]
        for output in outputs:
            output.cached_tokens = cached
            output.logprobs = [] if request.logprobs is None else _scores(output.tokens, request.logprobs)
        if request.prompt_logprobs:
            outputs[0].prompt_logprobs = _scores(request.prompt[1:], request.logprobs)
        outputs[-1].finish = "stop" if tokens and tokens[-1] in request.stop_tokens else "length"
        if is_unfinished:
            outputs[-1].finish = reply.finish
        self._outbox.extend(Outputs([output]) for output in outputs)


def _scores(tokens, alternatives):
    """Token t scores -t / 1000, and its alternatives are the tokens from t upwards."""
    return [Logprob(-t / 1000, [(t + n, -(t + n) / 1000) for n in range(alternatives)]) for t in tokens]


def _shared_length(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


@asynccontextmanager
async def connected(folder, script, vocab_size, **options):
    """Yields an `EngineClient` on this event loop and its `ScriptedEngine`, which takes the options."""
    with tempfile.TemporaryDirectory() as sockets:
        addresses = Addresses.inside(Path(sockets))
        client = EngineClient(open_checkpoint(folder), "scripted", addresses)
        receiving = asyncio.create_task(client.run())
        try:
            with ScriptedEngine(addresses, script, vocab_size, **options) as engine:
                if options.get("ready", True):
                    await client.wait_ready()
                yield client, engine
        finally:
            receiving.cancel()
            await asyncio.gather(receiving, return_exceptions=True)
            client.close()


@contextmanager
def scripted_server(folder, script, vocab_size, settings=None, **options):
    """Yields the base URL of the real HTTP server on a free loopback port, and its `ScriptedEngine`."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    started, running = threading.Event(), []

    async def serve():
        try:
            async with connected(folder, script, vocab_size, **options) as (client, engine):
                app = create_app(client, settings or ServerSettings())
                http = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
                running.extend([http, engine])
                started.set()
                await http.serve([listener])
        finally:
            started.set()

    thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
    thread.start()
    started.wait()
    http, engine = running
    try:
        yield url, engine
    finally:
        http.should_exit = True
        thread.join()
        listener.close()
