"""The compiling processes, as the scheduler sees them.

Threads would not do: a fifth of a compilation is Python, and the loaders need the interpreter's lock too.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ktlite.engine.precompile.variants import Variant
from ktlite.waiting import waiting

log = logging.getLogger(__name__)

_MOST_WORKERS = 16
_WORKER_BYTES = 300 << 20
_PATIENCE_S = 300  # well within the watchdog's


class Compilers:
    def __init__(self, folder: Path, spare_ram: int) -> None:
        """`folder` is private. The `spare_ram` stays free until `wait` has returned."""
        self._orders = folder / "variants"
        self._marks = folder / "compiled"  # gains a byte for each variant that is done
        self._workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS, max(spare_ram // _WORKER_BYTES, 2))
        self._process: subprocess.Popen | None = None
        self._count = 0

    def start(self, variants: Sequence[Variant]) -> None:
        """At most once. The processes end with the calling thread."""
        self._count = len(variants)
        workers = min(self._workers, self._count)
        self._orders.write_bytes(pickle.dumps([variant.pickled() for variant in variants]))
        with self._orders.open("rb") as orders, self._marks.open("wb") as marks:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, str(os.getpid()), str(workers), str(marks.fileno())],
                stdin=orders,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # the launch of a variant that fails will give the same error
                pass_fds=[marks.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,
            )
        log.info("Compiling %d kernels in %d processes. Later starts find them in Triton's cache", self._count, workers)

    def wait(self) -> None:
        """Until they have ended, or have been given up."""
        if self._process is None:
            return
        with waiting("Compiling kernels", self._describe), suppress(subprocess.TimeoutExpired):
            self._process.wait(_PATIENCE_S)
        self.close()
        log.info("Compiled ahead: %s", self._describe())

    def close(self) -> None:
        process, self._process = self._process, None
        if process and process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _describe(self) -> str:
        return f"{self._marks.stat().st_size} of {self._count} kernels"
