"""Starts an engine on the CPU as if Triton had a card. Its kernels are asked for, and their twins do the work."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from gpu_attention.checks.comparison import tensors_in
from gpu_attention.kernels import Kernels, declared_kernels
from ktlite.engine import assembly, loading
from ktlite.engine.precompile.compilers import Compilers
from tests.ktlite.engine.harness import running

_IMPORTS = "tests.gpu_attention.compiler_imports"


def in_compiling_process(function, *arguments):
    """In this one, kernels may have been defined for the interpreter."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([_IMPORTS])
    with ProcessPoolExecutor(1, context, importlib.import_module, [_IMPORTS]) as process:
        return process.submit(function, *arguments).result()


def insert_card(arch=120):
    card = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(card)


@contextmanager
def started(folder, **settings):
    """Gives the harness, the variants for the compilers, and those that the true start asked Triton for."""
    ahead, asked = [], []
    run = triton.JITFunction.run

    def ask(source, target, options):
        asked.append((source, target, options))
        return source

    def never_launch(function, *arguments, **options):
        return run(function, *arguments, **options | {"warmup": True})

    def choose_kernels(host, slots, crew):
        return Kernels(**{name: partial(_with_twin, each) for name, each in declared_kernels().items()})

    with (
        patch.object(assembly, "_runs_triton", lambda device: True),
        patch.object(loading, "Crew", lambda threads: None),
        patch.object(loading, "_choose_kernels", choose_kernels),
        patch.object(Compilers, "start", lambda self, variants: ahead.extend(variants)),
        patch.object(triton.compiler, "compile", ask),
        patch.object(triton.JITFunction, "run", never_launch),
        running(folder, **{"precision": "fast", "dispatch": "doorbell", "pcie_share": 0.5, **settings}) as harness,
    ):
        yield harness, ahead, asked


def _with_twin(declared, *arguments, **options):
    """The results keep the launcher's strides, which later launches are specialised on."""
    result = declared.launcher(*arguments, **options)
    true = declared.twin(*arguments, **options)
    for target, values in zip(tensors_in(result), tensors_in(true), strict=True):
        target.copy_(values)
    return result
