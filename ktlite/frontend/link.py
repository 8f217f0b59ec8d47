"""The two pipes to the scheduler, and what is known of it. Used from one event loop."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import zmq
import zmq.asyncio

from ktlite.messages import (
    Abort,
    Addresses,
    Failed,
    FirstProfile,
    FromEngine,
    Output,
    Outputs,
    Ready,
    Status,
    Steps,
    ToEngine,
    to_frames,
)
from ktlite.profile.keeper import Keeper
from ktlite.server.backend import BackendError, InvalidRequest, Unavailable

logger = logging.getLogger(__name__)

MAX_UNREAD = 1 << 16  # tokens and their alternatives, for each request: about 15 MB

_CONNECT_SECONDS = 5.0
_LINGER_MS = 500  # lets a `Shutdown` leave


class Inbox:
    """One request's outputs, until its client reads them."""

    def __init__(self) -> None:
        self._items: deque[Output | BackendError] = deque()
        self._arrived = asyncio.Event()
        self.unread = 0

    def put(self, item: Output | BackendError) -> None:
        self._items.append(item)
        self.unread += _size(item)
        self._arrived.set()

    async def get(self) -> Output:
        while not self._items:
            self._arrived.clear()
            await self._arrived.wait()
        item = self._items.popleft()
        self.unread -= _size(item)
        if isinstance(item, BackendError):
            raise item
        return item


class Link:
    def __init__(self, addresses: Addresses) -> None:
        self._context = zmq.Context()
        self._requests = self._context.socket(zmq.PUSH)
        self._replies = zmq.asyncio.Socket(self._context, zmq.PULL)
        for socket, address in ((self._requests, addresses.requests), (self._replies, addresses.replies)):
            socket.set_hwm(0)
            socket.bind(address)
        self._inboxes: dict[str, Inbox] = {}  # of the requests that the scheduler still owes an ending
        self.last_heard = time.monotonic()
        self.status = Status()
        self.ready: Ready | None = None
        self.keeper: Keeper | None = None
        self.down: str | None = None  # why no request is taken any more
        self.settled = asyncio.Event()  # ready or down
        self.failed = asyncio.Event()

    async def receive(self) -> None:
        decoder = msgspec.msgpack.Decoder(FromEngine)
        while True:
            frame = await self._replies.recv()
            self.last_heard = time.monotonic()
            try:
                self._handle(decoder.decode(frame))
            except msgspec.DecodeError as error:
                self.fail(f"The scheduler sent a message that cannot be read: {error}")
            await asyncio.sleep(0)  # `recv` does not yield while messages are waiting

    @contextmanager
    def inbox(self, request_id: str) -> Iterator[Inbox]:
        """Leaving aborts the request, unless it has ended."""
        inbox = Inbox()
        self._inboxes[request_id] = inbox
        try:
            yield inbox
        finally:
            self._abort(request_id)

    async def submit(self, request: ToEngine) -> None:
        """The scheduler may report ready just before its other pipe has connected."""
        deadline = time.monotonic() + _CONNECT_SECONDS
        while self.down or not self.send(request):
            if self.down or time.monotonic() > deadline:
                raise Unavailable(self.down or "The scheduler is not taking requests.")
            await asyncio.sleep(0.005)

    def send(self, message: ToEngine) -> bool:
        """False if no scheduler is connected."""
        if self._requests.closed:
            return False
        try:
            self._requests.send_multipart(to_frames(message), zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return False
        return True

    def fail(self, message: str) -> None:
        if self.down is None:
            self.go_down(message)
            self.failed.set()

    def go_down(self, reason: str) -> None:
        self.down = self.down or reason
        self.settled.set()
        while self._inboxes:
            self._inboxes.popitem()[1].put(Unavailable(self.down))

    def close(self) -> None:
        self._requests.close(_LINGER_MS)
        self._replies.close(0)
        self._context.term()
        if self.keeper:
            self.keeper.close()

    def _handle(self, message: FromEngine) -> None:
        match message:
            case Outputs():
                for output in message.outputs:
                    self._deliver(output)
            case Status():
                self.status = message
                if self.keeper:
                    self.keeper.save_if_due()
            case Steps() if self.keeper:
                self.keeper.add(message)
            case FirstProfile():
                self.keeper = Keeper(message)
            case Ready():
                self.ready = message
                self.settled.set()
            case Failed():
                self.fail(message.message)

    def _deliver(self, output: Output) -> None:
        inbox = self._inboxes.pop(output.id, None) if output.finish else self._inboxes.get(output.id)
        if inbox is None:
            return
        if output.unavailable:
            inbox.put(Unavailable(output.error))
        elif output.finish == "error":
            inbox.put((InvalidRequest if output.refused else BackendError)(output.error))
        elif inbox.unread > MAX_UNREAD:
            logger.warning("%s is dropped: its client has stopped reading", output.id)
            self._abort(output.id)
            inbox.put(BackendError("The reply was dropped because the client did not read it."))
        else:
            inbox.put(output)

    def _abort(self, request_id: str) -> None:
        if self._inboxes.pop(request_id, None):
            self.send(Abort(request_id))


def _size(item: Output | BackendError) -> int:
    return len(item.tokens) + sum(len(scores.top) for scores in item.logprobs) if isinstance(item, Output) else 0
