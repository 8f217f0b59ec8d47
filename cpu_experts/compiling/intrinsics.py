"""What compiled code needs beyond numba: atomic words, waiting, and calls to the vector routines.

A word is an element of an int32 array. Every access is sequentially consistent.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cpu_experts.compiling.native import inner
from cpu_experts.compiling.simd import CACHE_LINE, I32, I64, Emitter, Value
from cpu_experts.linux import FUTEX_WAKE, IS_X86, SYSCALLS

_FUTEX = SYSCALLS["futex"]
_FUTEX_WAIT_PRIVATE = 128
_FUTEX_WAKE_PRIVATE = 129
_SPINS_BEFORE_YIELD = 1024  # some tens of microseconds

_syscall = types.ExternalFunction("syscall", types.int64(*[types.int64] * 5))
_sched_yield = types.ExternalFunction("sched_yield", types.int32())


def _word(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return builder.gep(context.make_array(signature.args[0])(context, builder, args[0]).data, [args[1]])


@intrinsic
def load(typing: Any, words: Any, index: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.load_atomic(_word(context, builder, signature, args), "seq_cst", 4)

    return types.int32(words, types.int64), emit


def _read_modify_write(operation: str) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.atomic_rmw(operation, _word(context, builder, signature, args), args[2], "seq_cst")

    return intrinsic(lambda typing, words, index, value: (types.int32(words, types.int64, types.int32), emit))


fetch_add = _read_modify_write("add")
store = _read_modify_write("xchg")


def emitted(body: Callable[..., Value | None], result: Any = types.void) -> Any:
    """An intrinsic that takes one tuple, and runs `body` on an emitter and the tuple's values."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Value | None:
        e = Emitter(builder.block)
        value = body(e, *cgutils.unpack_tuple(e, args[0]))
        builder.position_at_end(e.block)
        return value

    return intrinsic(lambda typing, arguments: (result(arguments), emit))


@intrinsic
def call(typing: Any, routine: Any, arguments: Any) -> Any:
    """Call the routine at an address with a tuple of integers."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        values = zip(cgutils.unpack_tuple(builder, args[1]), signature.args[1], strict=True)
        integers = [context.cast(builder, value, kind, types.int64) for value, kind in values]
        builder.call(
            builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [I64] * len(integers)).as_pointer()), integers
        )

    return types.void(types.int64, arguments), emit


@intrinsic
def address_of(typing: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.ptrtoint(_word(context, builder, signature, args), I64)

    return types.int64(array, types.int64), emit


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        Emitter(builder.block).prefetch(args[0])
        builder.position_at_end(builder.block)

    return types.void(types.int64), emit


@intrinsic
def _pause(typing: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        name, operands = ("x86.sse2.pause", ()) if IS_X86 else ("aarch64.hint", (I32(1),))
        Emitter(builder.block).intrinsic(name, ir.VoidType(), *operands)
        builder.position_at_end(builder.block)

    return types.void(), emit


@inner
def spin(spins: int) -> int:
    """One turn of a busy wait. The thread that is awaited may need this very core, so offer it now and then."""
    _pause()
    if spins < _SPINS_BEFORE_YIELD:
        return spins + 1
    _sched_yield()
    return 0


@inner
def await_value(words: np.ndarray, index: int, value: int, upcoming: int, size: int) -> None:
    """Wait for a word to have the value, and meanwhile prefetch the `size` bytes at `upcoming`."""
    spins = np.int64(0)
    end = upcoming + size
    while load(words, index) != value:
        if upcoming < end:
            prefetch(upcoming)
            upcoming += CACHE_LINE
        else:
            spins = spin(spins)


@inner
def await_zero(words: np.ndarray, index: int) -> None:
    spins = np.int64(0)
    while load(words, index) != 0:
        spins = spin(spins)


@inner
def sleep_while(words: np.ndarray, index: int, value: int) -> None:
    """May return early."""
    _syscall(_FUTEX, address_of(words, index), _FUTEX_WAIT_PRIVATE, value, 0)


@inner
def wake_all(words: np.ndarray, index: int) -> None:
    _syscall(_FUTEX, address_of(words, index), _FUTEX_WAKE_PRIVATE, 2**31 - 1, 0)


@inner
def wake_other_processes(words: np.ndarray, index: int) -> None:
    """Those in `linux.sleep_while`, on a word of shared memory."""
    _syscall(_FUTEX, address_of(words, index), FUTEX_WAKE, 2**31 - 1, 0)
