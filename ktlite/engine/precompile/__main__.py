"""A process that compiles the variants on its standard input into Triton's cache. It never touches the card."""

import multiprocessing
import os
import pickle
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from cpu_experts.linux import die_with_parent


def _compile_all(variants: list[bytes], workers: int, marks: int) -> None:
    # Only now, so that the process is tied to its parent while it imports torch. The forks share all of this.
    from triton.runtime.cache import triton_key

    from gpu_attention.kernels import Kernels

    Kernels.triton()  # which gives the functions the same cache keys as in the scheduler
    triton_key()  # a digest of Triton's whole library
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), die_with_parent, (os.getpid(),)) as pool:
        for variant in variants:
            pool.submit(_compile, variant, marks)


def _compile(variant: bytes, marks: int) -> None:
    import triton
    from triton.backends.nvidia import driver as nvidia

    source, target, options = pickle.loads(variant)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))  # kernels ask for it
    kernel = triton.compile(source, target, options)
    os.write(marks, b".")
    if hasattr(nvidia, "make_launcher"):  # before Triton 3.7, each signature also needs a launcher, compiled from C
        nvidia.CudaLauncher(source, kernel.metadata)


if __name__ == "__main__":
    parent, workers, marks = map(int, sys.argv[1:])
    die_with_parent(parent)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})  # with which a broken pool ends its workers
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if RAM runs out, these processes are the ones to go
    _compile_all(pickle.load(sys.stdin.buffer), workers, marks)
