"""The server's process, which is also the parent of the rest."""

import asyncio
import contextlib
import logging
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import uvicorn

from ktlite.checkpoint.locate import locate
from ktlite.client import EngineClient
from ktlite.config import Config
from ktlite.errors import KtliteError
from ktlite.launch.listener import listen, url_of
from ktlite.launch.scheduler import SchedulerProcess, SchedulerThread
from ktlite.messages import Addresses
from server import ServerSettings, create_app

log = logging.getLogger(__name__)

_SHUTDOWN_PATIENCE_S = 20  # the scheduler may have a cache to write out


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are ours: open requests must get their endings before uvicorn waits for them."""
        yield


def serve(config: Config) -> None:
    """Until Ctrl-C or SIGTERM. If the scheduler cannot start or go on, raises KtliteError."""
    listener, settings = listen(config)
    with listener:
        folder = locate(config.model)
        with tempfile.TemporaryDirectory(prefix="ktlite-") as sockets:
            asyncio.run(_serve(config, folder, Path(sockets), listener, settings))


async def _serve(
    config: Config, folder: Path, sockets: Path, listener: socket.socket, settings: ServerSettings
) -> None:
    started, interrupted = time.monotonic(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, interrupted.set)
    scheduler = (SchedulerThread if config.in_process else SchedulerProcess)(config, folder, sockets)
    patience = 0
    try:
        with contextlib.closing(
            EngineClient(folder, config.served_model_name or config.model, Addresses.inside(sockets))
        ) as client:
            options = uvicorn.Config(
                create_app(client, settings), log_config=None, access_log=False, timeout_graceful_shutdown=3
            )
            http = _HttpServer(options)

            async def supervise() -> None:
                await client.wait_ready()
                log.info("Ready to serve at %s after %.1f s", url_of(listener), time.monotonic() - started)
                raise KtliteError(await client.wait_failed())

            serving = asyncio.create_task(http.serve([listener]))
            tasks = [
                asyncio.create_task(each)
                for each in (client.run(), supervise(), _watch(scheduler, client), interrupted.wait())
            ]
            done, _ = await asyncio.wait([serving, *tasks], return_when=asyncio.FIRST_COMPLETED)
            # A scheduler that is loading has nothing to save, and would not hear us.
            patience = _SHUTDOWN_PATIENCE_S if client.health().state == "ready" else 0
            client.shutdown_engine()
            http.should_exit = True
            await serving
            await asyncio.to_thread(scheduler.stop, patience)
            for task in tasks:
                task.cancel()
            for task in done:
                task.result()
    finally:
        scheduler.stop(0)


async def _watch(scheduler: SchedulerProcess | SchedulerThread, client: EngineClient) -> None:
    while (ending := scheduler.ending()) is None:
        await asyncio.sleep(0.2)
    await asyncio.sleep(0.2)  # its last words may say why
    client.fail(f"The scheduler {ending}.")
    await asyncio.Event().wait()
