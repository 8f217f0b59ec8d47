"""The HTTP server's backend: text on one side, the scheduler's tokens on the other."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass

from msgspec.structs import asdict, replace

from ktlite.checkpoint import Checkpoint
from ktlite.errors import KtliteError
from ktlite.frontend.assembler import Assembler
from ktlite.frontend.grammar import needs_grammar
from ktlite.frontend.link import Inbox, Link
from ktlite.frontend.picture_budget import PictureBudget
from ktlite.frontend.prompter import PreparedRequest, Prompter
from ktlite.messages import Addresses, Generate, Ready, Shutdown, Sleep, WakeUp
from ktlite.server.backend import (
    BackendError,
    Conversation,
    Event,
    Finish,
    GenerationRequest,
    Health,
    ModelInfo,
    Prepared,
    Prompt,
    Stats,
    Unavailable,
)

_SHUTTING_DOWN = "The server is shutting down."


class EngineClient:
    """Implements `server.backend.Backend`. Its owner keeps `run` going on the server's event loop."""

    def __init__(self, checkpoint: Checkpoint, model_name: str, addresses: Addresses) -> None:
        self._root = str(checkpoint.path)
        self._name = model_name
        self._prompter = Prompter(checkpoint)
        self._link = Link(addresses)
        self._repairs: Counter[str] = Counter()
        # Grammars wait in line for their trial, and must not take up the threads that other requests need.
        self._grammar_threads = ThreadPoolExecutor(4, "grammars")
        # Nor must images. Decoding the largest takes most of a gigabyte, which is another reason for few threads.
        self._image_threads = ThreadPoolExecutor(3, "images")
        self._picture_budget = PictureBudget()

    async def run(self) -> None:
        await self._link.receive()

    async def wait_ready(self) -> Ready:
        await self._link.settled.wait()
        if self._link.down or self._link.ready is None:
            raise KtliteError(self._link.down)
        return self._link.ready

    async def wait_failed(self) -> str:
        """Does not return after `shutdown_engine`, which is no failure."""
        await self._link.failed.wait()
        return self._link.down or ""

    @property
    def silence(self) -> float:
        """Seconds since the scheduler's last message."""
        return time.monotonic() - self._link.last_heard

    def fail(self, message: str) -> None:
        """Ends every open request with this error, and takes no more."""
        self._link.fail(message)

    def shutdown_engine(self) -> None:
        self._link.go_down(_SHUTTING_DOWN)
        self._link.send(Shutdown())

    def close(self) -> None:
        self._link.close()
        self._grammar_threads.shutdown(wait=False)
        self._image_threads.shutdown(wait=False)
        self._prompter.close()

    def model(self) -> ModelInfo:
        ready = self._link.ready
        if ready is None:
            return ModelInfo(name=self._name, root=self._root)
        can_see = ready.can_see and self._prompter.pictures is not None
        return ModelInfo(name=self._name, root=self._root, max_model_len=ready.max_model_len, can_see=can_see)

    def health(self) -> Health:
        if self._link.down:
            return Health("dead", self._link.down)
        if self._link.status.asleep:
            return Health("ready", "asleep; the next request wakes it")
        return Health("ready" if self._link.ready else "loading")

    def stats(self) -> Stats:
        keeper = self._link.keeper
        tier_seconds = keeper.seconds.by_tier() if keeper else {}
        return Stats(**asdict(self._link.status), tier_seconds=tier_seconds, repairs=dict(self._repairs))

    async def profile(self) -> bytes:
        """As `--profile` would write it now."""
        if self._link.keeper is None:
            raise Unavailable(self._link.down or "The model is still loading.")
        return await asyncio.wrap_future(self._link.keeper.profile())

    async def prepare(self, request: GenerationRequest) -> Prepared:
        threads = self._grammar_threads if needs_grammar(request) else None
        if self._shows_images(request.prompt):
            threads = self._image_threads
        job = await asyncio.get_running_loop().run_in_executor(threads, self._prompter.prepare, request, self._engine())
        return _Prepared(job, self._prompter, self._link, self._repairs, self._image_threads, self._picture_budget)

    async def sleep(self) -> None:
        await self._order(Sleep(f"sleep-{uuid.uuid4().hex}"))

    async def wake_up(self) -> None:
        await self._order(WakeUp(f"wake-{uuid.uuid4().hex}"))

    async def tokenize(self, prompt: Prompt) -> list[int]:
        shows_images = self._shows_images(prompt)
        threads = self._image_threads if shows_images else None
        return await asyncio.get_running_loop().run_in_executor(threads, self._prompter.tokenize, prompt, shows_images)

    async def detokenize(self, tokens: list[int]) -> str:
        return await asyncio.to_thread(self._prompter.detokenize, tokens, self._engine().vocab_size)

    def _shows_images(self, prompt: Prompt) -> bool:
        return isinstance(prompt, Conversation) and bool(prompt.images) and self._engine().can_see

    async def _order(self, order: Sleep | WakeUp) -> None:
        with self._link.inbox(order.id) as inbox:
            await self._link.submit(order)
            await inbox.get()

    def _engine(self) -> Ready:
        if self._link.down or self._link.ready is None:
            raise Unavailable(self._link.down or "The model is still loading.")
        return self._link.ready


@dataclass(frozen=True)
class _Prepared:
    job: PreparedRequest
    prompter: Prompter
    link: Link
    repairs: Counter[str]
    image_threads: ThreadPoolExecutor
    picture_budget: PictureBudget

    @property
    def prompt_tokens(self) -> int:
        return len(self.job.generate.prompt)

    @property
    def starts_in_reasoning(self) -> bool:
        return self.job.starts_in_reasoning

    async def generate(self, request_id: str, seed: int | None) -> AsyncGenerator[Event, None]:
        request = replace(self.job.generate, id=request_id, sampling=replace(self.job.generate.sampling, seed=seed))
        assembler = Assembler(self.prompter, self.job, self.repairs)
        async with self._submitted(request) as inbox:
            output = await inbox.get()
            yield assembler.prefilled(output)
            if self.job.request.echo:
                yield await asyncio.to_thread(assembler.echo, output)
            try:
                while True:
                    events = list(assembler.events(output))
                    if events and isinstance(events[-1], Finish):
                        break
                    for event in events:
                        yield event
                    output = await inbox.get()
            except BackendError:
                for event in assembler.abandon():
                    yield event
                raise
        # Outside the block, so that a stop string aborts the request without waiting for the client to read.
        for event in events:
            yield event

    @asynccontextmanager
    async def _submitted(self, request: Generate) -> AsyncIterator[Inbox]:
        """Leaving aborts the request, unless it has ended."""
        images = self.job.images
        async with self.picture_budget.hold(sum(image.measure.picture_bytes for image in images)):
            if images and self.prompter.pictures:
                loop = asyncio.get_running_loop()
                request.spans = await loop.run_in_executor(self.image_threads, self.prompter.pictures.spans, images)
            with self.link.inbox(request.id) as inbox:
                await self.link.submit(request)
                yield inbox
