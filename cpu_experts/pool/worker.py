"""The inside of a pool: a team of pinned threads that serves the scheduler's commands."""

import logging
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from threading import Thread
from typing import Any

import numpy as np
import zmq

from cpu_experts import linux
from cpu_experts.kernels.job import Slices, create_job
from cpu_experts.pool import team
from cpu_experts.pool.mailbox import Mailbox
from cpu_experts.pool.protocol import (
    CloseBurst,
    Compute,
    Done,
    Failed,
    MapStore,
    OpenBurst,
    Setup,
    decode_command,
    encode,
)

logger = logging.getLogger(__name__)


def serve(setup: Setup) -> None:
    """Runs until told to stop. The calling thread leads the team, which saves a wake-up for each batch."""
    done = encode(Done())
    context = zmq.Context()
    context.linger = 0
    _start(_answer_pings, context.socket(zmq.PAIR), setup.heartbeat_address)
    with context.socket(zmq.PAIR) as work:
        work.connect(setup.work_address)
        try:
            with closing(_Worker(setup)) as worker:
                worker.start()
                work.send(done)
                while worker.obey(decode_command(work.recv())):
                    work.send(done)
        except Exception as error:
            logger.debug("the pool failed", exc_info=True)
            work.send(encode(Failed(f"{type(error).__name__}: {error}")))
            work.recv()  # exiting now could be noticed before the reason is
    context.term()


def _start(function: Callable[..., None], *args: Any) -> Thread:
    thread = Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def _answer_pings(heartbeat: zmq.Socket, address: str) -> None:
    with suppress(zmq.ContextTerminated), heartbeat:
        heartbeat.connect(address)
        while True:
            heartbeat.send(encode(Done()))
            heartbeat.recv()


def _pin(thread: int, cpu: int) -> None:
    try:
        os.sched_setaffinity(thread, {cpu})
    except OSError as error:
        raise ValueError(f"core {cpu} does not exist, or this process may not use it ({error.strerror})") from None


class _Worker:
    def __init__(self, setup: Setup) -> None:
        part = setup.part
        layout = setup.classes[0].layout
        self._cpus = setup.cpus
        memory = linux.map_shared(setup.store)
        classes = []
        for each in setup.classes:
            size = each.layout.slice_bytes[part]
            end = each.start + each.count * size
            classes.append(Slices(each.layout, memory[each.start : end].reshape(each.count, size)))
        self._region = memory[setup.classes[0].start : end]
        places = sum(each.count for each in setup.classes)
        mailbox = Mailbox(layout.hidden, setup.top_k, len(layout.widths), setup.capacity, places, setup.mailbox)
        threads = len(setup.cpus)
        self._job = create_job(classes, mailbox.occupants, part, setup.tier, threads, setup.capacity, setup.top_k)
        self._out = mailbox.out[part]
        self._payload = mailbox.x, mailbox.experts, mailbox.weights
        self._guesses = mailbox.guesses
        self._doorbell = mailbox.request, mailbox.tokens, mailbox.stalled, mailbox.done[part], mailbox.guesses
        self._signals = team.create_signals()
        self._helpers: list[Thread] = []
        self._burst_leader: Thread | None = None  # answers the doorbell

    def start(self) -> None:
        # Each compiled function is called once with nothing to do, so that none is compiled or loaded later.
        disbanded = team.create_signals()
        team.set_mode(disbanded, team.DISBANDED)
        self._compute(0)
        team.assist(disbanded, self._job, 0, self._guesses, self._out)
        team.answer_doorbell(disbanded, self._job, self._doorbell, self._payload, self._out)
        for number, cpu in enumerate(self._cpus[1:], 1):
            self._helpers.append(_start(team.assist, self._signals, self._job, number, self._guesses, self._out))
            _pin(self._helpers[-1].native_id or 0, cpu)
        _pin(0, self._cpus[0])

    def obey(self, command: object) -> bool:
        """False when told to stop."""
        match command:
            case Compute(tokens):
                was_open = self._close_burst()
                self._compute(tokens)
                if was_open:
                    self._open_burst()
            case OpenBurst():
                self._open_burst()
            case CloseBurst():
                self._close_burst()
            case MapStore():
                self._map_store()
            case _:
                return False
        return True

    def close(self) -> None:
        self._close_burst()
        team.set_mode(self._signals, team.DISBANDED)
        for helper in self._helpers:
            helper.join()

    def _compute(self, tokens: int) -> None:
        x, experts, weights = self._payload
        if not team.lead(self._signals, self._job, x, experts[:tokens], weights[:tokens], self._out):
            self._out[:tokens] = np.nan

    def _open_burst(self) -> None:
        if self._burst_leader is None:
            team.set_mode(self._signals, team.BURSTING)
            # It inherits this thread's core.
            arguments = self._signals, self._job, self._doorbell, self._payload, self._out
            self._burst_leader = _start(team.answer_doorbell, *arguments)

    def _close_burst(self) -> bool:
        if self._burst_leader is None:
            return False
        team.set_mode(self._signals, team.RESTING)
        self._burst_leader.join()
        self._burst_leader = None
        return True

    def _map_store(self) -> None:
        def touch(cpu: int, pages: np.ndarray) -> None:
            _pin(0, cpu)
            pages.max(initial=0)

        with ThreadPoolExecutor(len(self._cpus)) as threads:
            list(threads.map(touch, self._cpus, np.array_split(self._region[:: mmap.PAGESIZE], len(self._cpus))))
