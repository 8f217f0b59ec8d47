"""Threads that join their caller in any compiled function: the scheduler's cores when there is no GPU.

A step is a hundred short tasks with a little Python between them. So a helper spins for a moment after each task,
and only then sleeps. As in a pool's team, nobody waits for a helper that has not joined.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cpu_experts.compiling.intrinsics import await_zero, call, fetch_add, load, sleep_while, spin, store, wake_all
from cpu_experts.compiling.native import entry, inner
from cpu_experts.compiling.simd import I64, Emitter
from cpu_experts.kernels.job import WORD_PITCH, aligned_zeros

# _ROUND is odd while a task is open. _TASK holds two addresses: a routine, and its arguments.
_ROUND, _INSIDE, _ASLEEP, _DISBANDED, _CLAIMED, _TASK = np.arange(6) * WORD_PITCH
_LINGER_SPINS = 8192  # a few hundred microseconds

Call: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]  # a function and its arguments


class Crew:
    """The calling thread and `size - 1` helpers, who end when this object is dropped. For one caller at a time."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._calls: list[Call] | None = None
        self.signals = aligned_zeros(6 * WORD_PITCH, np.int32)
        if size > 1:
            # Compiled here, because a helper that compiled would hold up the caller, and so would a finalizer.
            disbanded = np.zeros_like(self.signals)
            _disband(disbanded)
            _assist(disbanded, 0)
            weakref.finalize(self, _disband, self.signals)
        for thread in range(1, size):
            Thread(target=_assist, args=(self.signals, thread), name=f"crew{thread}", daemon=True).start()

    def run(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Whatever reads or writes a kernel's arrays goes through here, so that a recording holds all of its work."""
        if self._calls is not None:
            self._calls.append((function, arguments))
        function(*arguments)

    def plain(self, array: np.ndarray, dtype: type) -> np.ndarray:
        """The array or a copy: contiguous, writable and of this type. Any other kind would make numba compile again."""
        if array.dtype == dtype and array.flags.carray:
            return array
        copy: np.ndarray = np.empty(array.shape, dtype)
        self.run(np.copyto, copy, array)
        return copy

    @contextmanager
    def recording(self) -> Iterator[list[Call]]:
        """Gives the calls that are run meanwhile. Made again, they do the same work on what their arrays then hold."""
        self._calls = []
        try:
            yield self._calls
        finally:
            self._calls = None


def together(work: Any) -> Any:
    """From compiled `work(thread, *arguments)`, compiled `run(signals, arguments)`, which has the whole crew call it.

    Any of the helpers may stay away, so `work` must claim its share, and go on until nothing is left.
    """

    @intrinsic
    def bind(typing: Any, arguments: Any) -> Any:
        signature = types.Dispatcher(work).get_call_type(typing, (types.int64, *arguments), {})
        compiled = work.overloads[signature.args]

        def emit(context: Any, builder: ir.IRBuilder, outer: Any, args: Any) -> ir.Value:
            frame = cgutils.alloca_once_value(builder, args[0])  # lasts until `run` returns
            e = Emitter.define(builder.module, f"task.{compiled.fndesc.mangled_name}", 2)
            e.function.linkage = "internal"
            values = cgutils.unpack_tuple(e, e.load(e.inttoptr(e.function.args[1], frame.type)))
            context.add_linking_libs([compiled.library])
            context.call_internal_no_propagate(e, compiled.fndesc, signature, [e.function.args[0], *values])
            e.ret_void()
            return cgutils.pack_array(builder, [builder.ptrtoint(each, I64) for each in (e.function, frame)])

        return types.UniTuple(types.int64, 2)(arguments), emit

    def run(signals: np.ndarray, arguments: tuple) -> None:
        _lead(signals, *bind(arguments))

    run.__qualname__ = f"together.{work.__module__}.{work.__name__}"  # numba names the symbol after it
    return inner(run)


@inner
def claim(signals: np.ndarray) -> int:
    """0, 1, 2 and so on within a task, each to one thread."""
    return fetch_add(signals, _CLAIMED, 1)


@inner
def _lead(signals: np.ndarray, routine: int, frame: int) -> None:
    task = signals[_TASK:].view(np.int64)
    task[0], task[1] = routine, frame
    signals[_CLAIMED] = 0
    fetch_add(signals, _ROUND, 1)
    if load(signals, _ASLEEP):
        wake_all(signals, _ROUND)
    call(routine, (0, frame))
    fetch_add(signals, _ROUND, 1)
    await_zero(signals, _INSIDE)


@entry
def _assist(signals: np.ndarray, thread: int) -> None:
    task = signals[_TASK:].view(np.int64)
    seen = np.int32(0)
    idle = spins = np.int64(0)
    while True:
        current = load(signals, _ROUND)
        if load(signals, _DISBANDED):
            return
        if current != seen and current & 1:
            fetch_add(signals, _INSIDE, 1)
            if load(signals, _ROUND) == current:  # still open, so its frame lasts until we leave
                call(task[0], (thread, task[1]))
            fetch_add(signals, _INSIDE, -1)
            seen = current
            idle = spins = np.int64(0)
        elif idle < _LINGER_SPINS:
            idle += 1
            spins = spin(spins)
        else:
            fetch_add(signals, _ASLEEP, 1)
            sleep_while(signals, _ROUND, current)
            fetch_add(signals, _ASLEEP, -1)
            idle = np.int64(0)


@entry
def _disband(signals: np.ndarray) -> None:
    store(signals, _DISBANDED, 1)
    fetch_add(signals, _ROUND, 2)
    wake_all(signals, _ROUND)
