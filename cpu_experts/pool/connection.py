"""One start of one pool, as the scheduler sees it: its process, its sockets and its heartbeat."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path
from threading import Thread

import psutil
import zmq

from cpu_experts.pool.protocol import Command, Failed, Ping, Setup, Stop, decode_answer, encode

POLL_MS = 50
PING_EVERY_S = 0.5

_FROZEN_AFTER_S = 2.5
_START_WITHIN_S = 300.0  # the first start compiles, perhaps on a busy machine


class PoolError(RuntimeError):
    """A pool cannot be kept running."""


class Connection:
    def __init__(self, setup: Setup, context: zmq.Context, spawner: Executor | None) -> None:
        """The pool is a process started by `spawner`, or without one a thread."""
        self._setup = setup
        self._work = _listen(context, setup.work_address)
        self._heartbeat = _listen(context, setup.heartbeat_address)
        self._pool = spawner.submit(_spawn, setup).result() if spawner else _start_thread(setup)
        self._started = False
        self._owed = 1  # answers on the work socket
        self._deadline = time.monotonic() + _START_WITHIN_S  # for the last of them
        self._pinged: float | None = time.monotonic()  # while an answer is owed on the heartbeat socket
        self.alive_at = 0.0  # when the last answered ping was sent

    @property
    def pid(self) -> int:
        return os.getpid() if isinstance(self._pool, Thread) else self._pool.pid

    def send(self, command: Command, within_s: float = 60.0) -> None:
        deadline = time.monotonic() + within_s
        # An earlier command that is still unanswered keeps the time that it was given.
        self._deadline = max(self._deadline, deadline) if self._owed else deadline
        self._owed += 1
        _send(self._work, command)

    def settled(self, flags: int = 0) -> bool:
        """Whether every command has been answered. Waits POLL_MS at most for each answer."""
        with suppress(zmq.Again):
            while self._owed:
                answer = decode_answer(self._work.recv(flags))
                if isinstance(answer, Failed):
                    raise PoolError(f"pool {self._setup.part} failed: {answer.reason}")
                self._owed -= 1
                self._started = True
        return not self._owed

    def fault(self, ping_every_s: float = PING_EVERY_S, patience_ms: int = 0) -> str | None:
        """Take one step of the heartbeat, and say what is wrong, if anything."""
        settled = self.settled(zmq.DONTWAIT)
        if isinstance(self._pool, Thread):  # a debugger may hold it for any time
            self.alive_at = time.monotonic()
            return None if self._pool.is_alive() else "ended"
        if (status := self._pool.poll()) is not None:
            return f"died ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"
        if not settled and time.monotonic() > self._deadline:
            return "is stuck"
        if not self._started:  # it has no heartbeat while it compiles
            return "was frozen as it started" if psutil.Process(self.pid).status() == psutil.STATUS_STOPPED else None
        if not self._has_heartbeat(ping_every_s, patience_ms):
            return f"has not answered for {_FROZEN_AFTER_S} s"
        return None

    def close(self) -> None:
        if isinstance(self._pool, Thread):
            self._work.sndtimeo = 10_000  # it may not have connected yet
            with suppress(zmq.Again):
                self._work.send(encode(Stop()))
                self._pool.join(60)
        else:
            self._pool.kill()
            self._pool.wait()
        self._work.close()
        self._heartbeat.close()
        self._unlink()

    def _has_heartbeat(self, ping_every_s: float, patience_ms: int) -> bool:
        now = time.monotonic()
        if self._pinged is not None:
            late = now - self._pinged > _FROZEN_AFTER_S
            # A late pool gets a moment more, in case this process was stopped together with it.
            if not self._heartbeat.poll(4 * POLL_MS if late else patience_ms):
                return not late
            self._heartbeat.recv()
            if not self.alive_at:
                self._unlink()  # both sockets are connected, and now even SIGKILL leaves no file behind
            self.alive_at = self._pinged
            self._pinged = None
        if now - self.alive_at >= ping_every_s:
            self._pinged = now
            _send(self._heartbeat, Ping())
        return True

    def _unlink(self) -> None:
        for address in (self._setup.work_address, self._setup.heartbeat_address):
            Path(address.removeprefix("ipc://")).unlink(missing_ok=True)


def _listen(context: zmq.Context, address: str) -> zmq.Socket:
    socket = context.socket(zmq.PAIR)
    socket.linger = 0
    socket.rcvtimeo = POLL_MS
    try:
        socket.bind(address)
    except zmq.ZMQError as error:
        socket.close()
        raise PoolError(f"cannot open a pool's socket: {error}") from None
    return socket


def _send(socket: zmq.Socket, message: Command | Ping) -> None:
    with suppress(zmq.Again):  # the pool has died, which `fault` reports
        socket.send(encode(message), zmq.DONTWAIT)


def _spawn(setup: Setup) -> subprocess.Popen:
    # The child inherits the mask, so Ctrl-C cannot reach it before it has chosen to ignore it.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __package__, str(os.getpid()), encode(setup).hex()],
        stdin=subprocess.DEVNULL,
        pass_fds=(setup.store, setup.mailbox),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
    )


def _start_thread(setup: Setup) -> Thread:
    from cpu_experts.pool.worker import serve  # a scheduler whose pools are processes need not load numba

    thread = Thread(target=serve, args=(setup,), name=f"pool{setup.part}", daemon=True)
    thread.start()
    return thread
