"""Where a tensor's bytes lie, and reading them."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from cpu_experts.linux import round_up
from ktlite.checkpoint.buffers import Buffers
from ktlite.checkpoint.files import Stamp, damaged, unchanged
from ktlite.checkpoint.served import ServedFiles

_LARGE_BYTES = 1 << 20
_SECTOR = 4096  # a direct read's offset, length and buffer are multiples of it

_direct_buffers: ContextVar[Buffers | None] = ContextVar("direct_buffers", default=None)
_served: ContextVar[ServedFiles | None] = ContextVar("served", default=None)
_buffers: ContextVar[Buffers | None] = ContextVar("buffers", default=None)

Value = TypeVar("Value")


class Stored(NamedTuple):
    file: Path
    dtype: str  # such as "BF16", under the name that its kind of file gives it
    shape: tuple[int, ...]
    offset: int
    size: int
    stamp: Stamp  # of the file, from before its header was read


def is_expert(name: str, stored: Stored) -> bool:
    """Whether it is a routed expert's tensor, or a stack of them."""
    return ".experts." in name or len(stored.shape) == 3


def uncached_reads(buffers: Buffers) -> AbstractContextManager[None]:
    """The calling thread's reads bypass the page cache, which would only copy what the caller keeps itself."""
    return _setting(_direct_buffers, buffers)


def reads_through(files: ServedFiles) -> AbstractContextManager[None]:
    """The calling thread's reads leave it to `files` to open a file, and to judge whether it has changed."""
    return _setting(_served, files)


def reads_reusing_memory() -> AbstractContextManager[None]:
    """For a thread that drops each large tensor before it reads the next. New memory takes longer than the read."""
    return _setting(_buffers, Buffers())


def read_bytes(name: str, stored: Stored, index: int | None) -> np.ndarray:
    """Reading, where mapping would do, keeps the files out of the process's memory and gives aligned data.

    Under `uncached_reads` the data is only as aligned as it is in the file.
    """
    shape = stored.shape
    offset = stored.offset
    size = stored.size
    if index is not None:
        size //= shape[0]
        shape = shape[1:]
        offset += index * size
    served = _served.get()
    open_file = served.open if served else unchanged
    buffers = _direct_buffers.get()
    with open_file(stored.file, stored.stamp) as stream:
        data = _read_directly(stream.fileno(), offset, size, buffers) if buffers else None
        if data is None:
            data = _buffer_for(name, stored, size)
            stream.seek(offset)
            data = data[: stream.readinto(data.data)]
    if len(data) != size:
        raise damaged(stored.file, f"is cut short, inside {name}")
    return data.reshape(*shape[:-1], -1)


@contextmanager
def _setting(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _read_directly(descriptor: int, offset: int, size: int, buffers: Buffers) -> np.ndarray | None:
    """Fewer bytes if the file ends, and None if its file system has no O_DIRECT."""
    lead = offset % _SECTOR
    room_size = round_up(size, _SECTOR) + 2 * _SECTOR  # enough for any lead and alignment
    room = np.empty(room_size, np.uint8) if size < _LARGE_BYTES else buffers.take(room_size)
    sectors = room[-room.ctypes.data % _SECTOR :][: round_up(lead + size, _SECTOR)]
    length = 0
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        while length < lead + size:
            if not (count := os.preadv(descriptor, [sectors[length:].data], offset - lead + length)):
                break
            length += count
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
        return None
    return sectors[:length][lead : lead + size]


def _buffer_for(name: str, stored: Stored, size: int) -> np.ndarray:
    # An expert's is soon freed, and malloc hands it out again without a page fault.
    if size < _LARGE_BYTES or is_expert(name, stored):
        return np.empty(size, np.uint8)
    return (_buffers.get() or Buffers()).take(size)
