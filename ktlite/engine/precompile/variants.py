"""The variants of Triton's kernels: noting launches without making them, in a form that another process can compile."""

import copy
import hashlib
import io
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple

import triton.language as tl
from triton import JITFunction
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, compiler, make_backend
from triton.runtime import driver

from gpu_attention.formats import GPU_FORMATS
from gpu_attention.formats.format import GpuFormat


class Variant(NamedTuple):
    """The arguments of `triton.compile`."""

    source: ASTSource
    target: GPUTarget
    options: dict[str, Any]

    def is_cached(self) -> bool:
        backend = make_backend(self.target)
        environment = compiler.get_cache_invalidating_env_vars()
        key = compiler.get_cache_key(self.source, backend, backend.parse_options(self.options), environment)
        folder = compiler.get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
        return folder.get_group(f"{self.source.name}.json") is not None

    def pickled(self) -> bytes:
        stream = io.BytesIO()
        _Pickler(stream).dump(self)
        return stream.getvalue()


@contextmanager
def noting_launches(note: Callable[[Variant], None]) -> Iterator[None]:
    """This thread launches no kernel. `note` is told once of each variant that it would have launched.

    Triton's `jit_cache_hook` would not do: it cannot describe a weight format, and lets compiled kernels run.
    """
    run = JITFunction.run
    thread = threading.get_ident()
    stand_ins: dict[JITFunction, JITFunction] = {}

    def in_place_of_compiling(source: ASTSource, target: GPUTarget, options: dict[str, Any]) -> ASTSource:
        note(Variant(source, target, options))
        return source

    def run_or_note(function: JITFunction, *arguments: Any, **options: Any) -> Any:
        if threading.get_ident() != thread:
            return run(function, *arguments, **options)
        if function not in stand_ins:
            # With its own table of compiled variants, so that the function's stays as it is.
            stand_in = stand_ins[function] = copy.copy(function)
            stand_in.device_caches = {driver.active.get_current_device(): stand_in.create_binder()}
            stand_in.compile = in_place_of_compiling
        return run(stand_ins[function], *arguments, **options | {"warmup": True})

    JITFunction.run = run_or_note
    try:
        yield
    finally:
        JITFunction.run = run


class _Pickler(pickle.Pickler):
    """Functions, formats and types go by name, since each exists once in a process."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, JITFunction):
            return _member, (value.__module__, value.__name__)
        if isinstance(value, tl.dtype):
            return _member, (tl.__name__, value.codegen_name())
        if isinstance(value, GpuFormat):
            return _format, (value.name,)
        return NotImplemented


def _member(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def _format(name: str) -> GpuFormat:
    return GPU_FORMATS[name]
