"""Threads that join their caller in any compiled function: the scheduler's cores when there is no GPU.

A step is a hundred short tasks with a little Python between them. So a helper spins for a moment after each task,
and only then sleeps. As in a pool's team, nobody waits for a helper that has not joined.
"""

import weakref
from threading import Thread
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cpu_experts.compiling.intrinsics import await_value, call, fetch_add, load, sleep_while, spin, store, wake_all
from cpu_experts.compiling.native import entry, inner
from cpu_experts.compiling.simd import I64, Emitter
from cpu_experts.kernels.job import WORD_PITCH, aligned_zeros

# _ROUND is odd while a task is open. _TASK holds two addresses: a routine, and its arguments.
_ROUND, _INSIDE, _ASLEEP, _DISMISSED, _CLAIMED, _TASK = np.arange(6) * WORD_PITCH
_LINGER_SPINS = 8192  # a few hundred microseconds


class Crew:
    """The calling thread and `size - 1` helpers, who end when this object is dropped. For one caller at a time."""

    def __init__(self, size: int) -> None:
        self.size, self.board = size, aligned_zeros(6 * WORD_PITCH, np.int32)
        if size > 1:
            # Compiled here, because a helper that compiled would hold up the caller, and so would a finalizer.
            dismissed = np.zeros_like(self.board)
            _dismiss(dismissed)
            _assist(dismissed, 0)
            weakref.finalize(self, _dismiss, self.board)
        for thread in range(1, size):
            Thread(target=_assist, args=(self.board, thread), name=f"crew{thread}", daemon=True).start()


def together(work: Any) -> Any:
    """From compiled `work(thread, *arguments)`, compiled `run(board, arguments)`, which has the whole crew call it.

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

    def run(board: np.ndarray, arguments: tuple) -> None:
        _lead(board, *bind(arguments))

    run.__qualname__ = f"together.{work.__module__}.{work.__name__}"  # numba names the symbol after it
    return inner(run)


@inner
def claim(board: np.ndarray) -> int:
    """0, 1, 2 and so on within a task, each to one thread."""
    return fetch_add(board, _CLAIMED, 1)


@inner
def _lead(board: np.ndarray, routine: int, frame: int) -> None:
    task, nothing = board[_TASK:].view(np.int64), np.int64(0)
    task[0], task[1], board[_CLAIMED] = routine, frame, 0
    fetch_add(board, _ROUND, 1)
    if load(board, _ASLEEP):
        wake_all(board, _ROUND)
    call(routine, (nothing, frame))
    fetch_add(board, _ROUND, 1)
    await_value(board, _INSIDE, nothing, nothing, nothing)


@entry
def _assist(board: np.ndarray, thread: int) -> None:
    task, seen, idle, spins = board[_TASK:].view(np.int64), np.int32(0), np.int64(0), np.int64(0)
    while True:
        current = load(board, _ROUND)
        if load(board, _DISMISSED):
            return
        if current != seen and current & 1:
            fetch_add(board, _INSIDE, 1)
            if load(board, _ROUND) == current:  # still open, so its frame lasts until we leave
                call(task[0], (thread, task[1]))
            fetch_add(board, _INSIDE, -1)
            seen, idle, spins = current, np.int64(0), np.int64(0)
        elif idle < _LINGER_SPINS:
            idle, spins = idle + 1, spin(spins)
        else:
            fetch_add(board, _ASLEEP, 1)
            sleep_while(board, _ROUND, current)
            fetch_add(board, _ASLEEP, -1)
            idle = np.int64(0)


@entry
def _dismiss(board: np.ndarray) -> None:
    store(board, _DISMISSED, 1)
    fetch_add(board, _ROUND, 2)
    wake_all(board, _ROUND)
