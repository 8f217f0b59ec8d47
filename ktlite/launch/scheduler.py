"""The scheduler's process, or its thread. Run as a module, this is the process."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import msgspec

from ktlite.config import Config
from ktlite.logs import start_logging

_PR_SET_PDEATHSIG = 1


class _Setup(msgspec.Struct):
    config: Config
    folder: str
    sockets: str
    parent: int


class SchedulerProcess:
    def __init__(self, config: Config, folder: Path, sockets: Path) -> None:
        setup = msgspec.json.encode(_Setup(config, str(folder), str(sockets), os.getpid()))
        # Spinning OpenMP threads would take the cores from the pools, which work while torch waits.
        environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
        self._process = subprocess.Popen([sys.executable, "-P", "-m", __name__, setup.decode()], env=environment)

    def ending(self) -> str | None:
        code = self._process.poll()
        if code is None:
            return None
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"

    def stop(self, patience_s: float) -> None:
        """Its pools die with it."""
        try:
            self._process.wait(patience_s)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class SchedulerThread:
    def __init__(self, config: Config, folder: Path, sockets: Path) -> None:
        self._thread = threading.Thread(target=_run, args=(config, folder, sockets), name="scheduler", daemon=True)
        self._thread.start()

    def ending(self) -> str | None:
        return None if self._thread.is_alive() else "ended"

    def stop(self, patience_s: float) -> None:
        self._thread.join(patience_s)


def _run(config: Config, folder: Path, sockets: Path) -> None:
    from ktlite.engine.service import run_engine  # the server's process does without torch

    run_engine(config, folder, sockets)


def _main(setup: _Setup) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the server ends us in order
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == setup.parent:
        start_logging("scheduler")
        _run(setup.config, Path(setup.folder), Path(setup.sockets))


if __name__ == "__main__":
    _main(msgspec.json.decode(sys.argv[1], type=_Setup))
