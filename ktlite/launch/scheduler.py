"""The scheduler's process, or its thread. Run as a module, this is the process."""

import faulthandler
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from cpu_experts.linux import die_with_parent
from ktlite.config import Config
from ktlite.launch.watchdog import Heartbeat, Watchdog, start_heartbeat
from ktlite.logs import start_logging
from ktlite.waiting import log_wait, waiting

log = logging.getLogger(__name__)

_DUMP_S = 0.3  # for the scheduler to write its stacks
_REAP_S = 10  # a process that is stuck in the GPU's driver outlives even SIGKILL
_PIPE_BYTES = 1 << 20  # more than a pipe holds, so a read ends with a whole line


class _Setup(msgspec.Struct):
    config: Config
    path: str
    sockets: str
    parent: int  # its pid
    heartbeat: int  # the writing end of a pipe
    log_level: int


class SchedulerProcess:
    def __init__(self, config: Config, path: Path, sockets: Path) -> None:
        self._watchdog = Watchdog()
        self._heartbeats, heartbeat = os.pipe()
        os.set_blocking(self._heartbeats, False)
        setup = _Setup(config, str(path), str(sockets), os.getpid(), heartbeat, log.getEffectiveLevel())
        # Ctrl-C and `kill %1` reach the whole group, but the server ends the rest in order. The child inherits the
        # mask, and hands it on to its pools.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            self._process = psutil.Popen(
                [sys.executable, "-P", "-m", __name__, msgspec.json.encode(setup).decode()],
                stdin=subprocess.DEVNULL,
                pass_fds=[heartbeat],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(heartbeat)
        log.info("Starting the scheduler, with pid %d", self._process.pid)

    def fault(self, stepping: bool | None) -> str | None:
        """Call it once a tick. Says why the scheduler is gone; one that is stuck is ended here."""
        if (code := self._process.poll()) is not None:
            if code == -signal.SIGKILL:
                return "was killed by SIGKILL. If nobody sent that, the machine ran out of RAM: see `dmesg`"
            return f"died ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        stopped = self._process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        if verdict := self._watchdog.tick(self._latest_heartbeat(), stopped=stopped, stepping=stepping):
            log.error("The scheduler %s. Its stacks follow.", verdict)
            self._process.send_signal(signal.SIGUSR1)
            self._process.resume()
            time.sleep(_DUMP_S)
            self._process.kill()
        elif delay := self._watchdog.delay():
            log_wait(delay)
        return verdict

    def close(self) -> None:
        """Returns when its pools, too, have given their memory back."""
        processes = []
        if self._process.poll() is None:
            processes = [self._process, *self._process.children(recursive=True)]
        for process in processes:  # a pool that has only just started is not yet tied to its parent
            with suppress(psutil.NoSuchProcess):
                process.kill()
        deadline = time.monotonic() + _REAP_S
        while any(map(_is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.01)
        with suppress(psutil.TimeoutExpired):
            self._process.wait(1)
        os.close(self._heartbeats)

    def _latest_heartbeat(self) -> Heartbeat | None:
        with suppress(BlockingIOError):
            if lines := os.read(self._heartbeats, _PIPE_BYTES).splitlines():
                return msgspec.json.decode(lines[-1], type=Heartbeat)
        return None


class SchedulerThread:
    """It has no watchdog, because a debugger may hold it for any time."""

    def __init__(self, config: Config, path: Path, sockets: Path) -> None:
        self._thread = threading.Thread(target=_run, args=(config, path, sockets), name="scheduler", daemon=True)
        self._thread.start()
        log.info("Starting the scheduler, as a thread")

    def fault(self, stepping: bool | None) -> str | None:
        return None if self._thread.is_alive() else "ended"

    def close(self) -> None:
        """A thread that is still busy, as in loading, can only be ended with the whole process."""
        if self._thread.is_alive():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _run(config: Config, path: Path, sockets: Path) -> None:
    # Spinning OpenMP threads would take the cores from the pools, which work while torch waits.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    with waiting("Importing torch"):
        from ktlite.engine.service import run_engine  # the server's process does without torch

    run_engine(config, path, sockets)


def _main(setup: _Setup) -> None:
    die_with_parent(setup.parent)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    start_logging("scheduler", setup.config.log_level)
    logging.getLogger().setLevel(setup.log_level)
    start_heartbeat(setup.heartbeat)
    _run(setup.config, Path(setup.path), Path(setup.sockets))


if __name__ == "__main__":
    _main(msgspec.json.decode(sys.argv[1], type=_Setup))
