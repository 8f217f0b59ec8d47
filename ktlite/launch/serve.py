"""The server's process, which is also the parent of the rest."""

import asyncio
import logging
import signal
import socket
import time
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

from ktlite.checkpoint.locate import local_path
from ktlite.config import Config
from ktlite.errors import KtliteError
from ktlite.frontend.engine_client import EngineClient
from ktlite.launch import systemd
from ktlite.launch.about import describe_server
from ktlite.launch.http import Downloading, HttpServer, answering
from ktlite.launch.listener import listen, url_of
from ktlite.launch.preflight import obtain_model
from ktlite.launch.scheduler import SchedulerProcess, SchedulerThread
from ktlite.launch.sockets import socket_folder
from ktlite.launch.supervision import SHUTDOWN_S, until_scheduler_ends
from ktlite.messages import Addresses
from ktlite.models import open_model
from ktlite.profile.report.page import LiveReports
from ktlite.server import ServerSettings, create_app, dashboard
from ktlite.server.admission import Admission
from ktlite.waiting import waiting

log = logging.getLogger(__name__)

_FAILURE_NOTICE_S = 2  # how long /health gives the reason for a failure before the process exits


def serve(config: Config) -> None:
    """Until Ctrl-C or SIGTERM. If the scheduler cannot start or go on, raises KtliteError."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a KeyboardInterrupt would wait for the downloads under way
    listener, settings = listen(config)
    downloading = Downloading()
    with listener:
        with nullcontext() if local_path(config.model) else answering(listener, downloading):
            path = obtain_model(config)
        with socket_folder() as sockets:
            asyncio.run(_serve(config, path, sockets, listener, settings, downloading.refusals))


async def _serve(
    config: Config, path: Path, sockets: Path, listener: socket.socket, settings: ServerSettings, early_refusals: int
) -> None:
    name = config.served_model_name or config.model
    start_scheduler = SchedulerThread if config.in_process else SchedulerProcess
    with (
        closing(EngineClient(open_model(path, config.release), name, Addresses.inside(sockets))) as client,
        closing(start_scheduler(config, path, sockets)) as scheduler,
    ):
        app = create_app(client, settings, LiveReports(client.profile), partial(describe_server, config, client))
        if early_refusals:
            app.state.admission.metrics.count_refusal(503, early_refusals)
        await _Supervisor(client, scheduler, HttpServer(app), app.state.admission, listener).run(config.drain_seconds)


class _Supervisor:
    def __init__(
        self,
        client: EngineClient,
        scheduler: SchedulerProcess | SchedulerThread,
        http: HttpServer,
        admission: Admission,
        listener: socket.socket,
    ) -> None:
        self._client = client
        self._scheduler = scheduler
        self._http = http
        self._admission = admission
        self._listener = listener
        self._signals: list[int] = []
        self._interrupted = asyncio.Event()
        self._was_ready = False

    async def run(self, drain_seconds: float) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        serving = asyncio.create_task(self._http.serve([self._listener]))
        scheduler_ended = asyncio.create_task(until_scheduler_ends(self._scheduler, self._client))
        receiving = asyncio.create_task(self._client.run())
        failing = asyncio.create_task(self._until_failure())
        tasks = [serving, scheduler_ended, receiving, failing]
        await self._until_interrupted(*tasks)
        systemd.notify("STOPPING=1")
        if self._signals == [signal.SIGTERM]:
            await self._drain(drain_seconds, *tasks)
        health = self._client.health()
        failure = health.detail if health.state == "dead" else ""
        if failure and self._was_ready:
            log.error("%s", failure)
            await self._until_interrupted(serving, timeout=_FAILURE_NOTICE_S)
        self._client.shutdown_engine()
        self._http.should_exit = True
        if self._was_ready or failure:  # a scheduler that is loading has nothing to save, and would not hear us
            await self._let_scheduler_finish(scheduler_ended)
        await serving
        for task in tasks:
            if not task.cancel():
                task.result()  # it had ended, perhaps with an error to raise
        if failure:
            raise KtliteError(failure)

    def _on_signal(self, number: int) -> None:
        self._signals.append(number)
        self._interrupted.set()

    async def _drain(self, seconds: float, *tasks: asyncio.Task[None]) -> None:
        if running := self._admission.admitted:
            log.info(
                "Stopping when %d replies have ended, or in %g s. A second signal stops at once.", running, seconds
            )
        self._interrupted.clear()
        draining = asyncio.create_task(self._admission.drain())
        with waiting("Stopping", lambda: f"{self._admission.admitted} replies have yet to end"):
            await self._until_interrupted(draining, *tasks, timeout=seconds)
        draining.cancel()

    async def _until_interrupted(self, *tasks: asyncio.Task[None], timeout: float | None = None) -> None:
        """Or until one of the tasks ends."""
        interruption = asyncio.create_task(self._interrupted.wait())
        await asyncio.wait([interruption, *tasks], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        interruption.cancel()

    async def _until_failure(self) -> None:
        started = time.monotonic()
        try:
            await self._client.wait_ready()
        except KtliteError:
            return
        self._was_ready = True
        url = url_of(self._listener)
        took = time.monotonic() - started
        log.info("Ready to serve at %s after %.1f s. The dashboard is at %s", url, took, url + dashboard.PATH)
        systemd.notify("READY=1")
        await self._client.wait_failed()

    async def _let_scheduler_finish(self, scheduler_ended: asyncio.Task[None]) -> None:
        if len(self._signals) == 1:
            log.info("Shutting down. Press Ctrl-C again to stop at once.")
            self._interrupted.clear()
        with waiting("Waiting for the scheduler to finish"):
            await self._until_interrupted(scheduler_ended, timeout=SHUTDOWN_S)
        if not scheduler_ended.done():
            log.warning("Ending the scheduler before it has finished. --cache-dir may lack the latest prompts.")
