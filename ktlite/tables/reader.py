"""Where each table's rows are read from, and what to say when that fails."""

import ctypes
import errno
import mmap
import os
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from cpu_experts.linux import round_up
from gpu_attention.tables.rows import record_bytes
from ktlite.checkpoint.files import damaged, unchanged, unreadable
from ktlite.checkpoint.holes import hole_refusal
from ktlite.checkpoint.progress import progress
from ktlite.checkpoint.stored import Stored
from ktlite.errors import ConfigError
from ktlite.family.tables import Table
from ktlite.tables import native

_DEPTH = 256  # reads in flight, for each thread
_LOADED_AT_ONCE = 64 << 20
_LOADING_THREADS = 8


class TableReader:
    """Any thread may call it. It keeps its files open, and its RAM, for as long as one has it."""

    def __init__(self, tables: Sequence[Table], in_ram: Collection[str], checked: Collection[Path]) -> None:
        """`in_ram` names the tensors to load now. The `checked` files have matched their checksums."""
        self.tables = tables
        self.record_bytes = record_bytes(tables[0].width)
        tensors = {name: stored for table in tables for name, stored in table.tensors.items()}
        self._memory = _load({name: tensors[name] for name in in_ram})
        self._stamps = {stored.file: stored.stamp for name, stored in tensors.items() if name not in in_ram}
        self._descriptors = {file: self._open(file) for file in self._stamps}
        self._idle_queues: list[native.Queue] = []
        self.planes = np.zeros((len(tables), 2), native.PLANE)
        for planes, table in zip(self.planes, tables, strict=True):
            for number, (name, stored) in enumerate(table.tensors.items()):
                if name in in_ram:
                    source = -1, self._memory[name].ctypes.data
                else:
                    source = self._descriptors[stored.file], stored.offset
                place = 0 if number == native.CODES else table.width
                planes[number] = (*source, *stored.shape, place, stored.file not in checked)

    def read(self, table: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The record and the fault of each of these int64 rows. In rising order, neighbours share a read."""
        records = small_pages(len(rows), self.record_bytes)
        faults = np.empty(len(rows), np.int32)
        with self._borrowed_queue() as queue:
            native.read_rows(queue, self.planes[table], rows, records, faults)
        return records, faults

    def failures(self, faults: np.ndarray) -> dict[int, str]:
        """What to tell each token's request, if anything. `faults` [tables, tokens] are of rows read by now."""
        if changed := self._changed_file():
            return dict.fromkeys(range(faults.shape[1]), changed)
        if not faults.any():
            return {}
        kinds = {(table, int(fault)) for table, row in enumerate(faults) for fault in np.unique(row[row > 0])}
        messages = {kind: self._explain(*kind) for kind in kinds}
        return {token: messages[table, faults[table, token]] for table, token in np.argwhere(faults).tolist()}

    def new_queue(self) -> native.Queue:
        context = ctypes.c_long()
        if self._descriptors:
            syscall = ctypes.CDLL(None, use_errno=True).syscall
            if syscall(native.IO_SETUP, _DEPTH, ctypes.byref(context)):
                raise ConfigError(
                    f"Cannot read look-up tables from disk, since io_setup fails: {os.strerror(ctypes.get_errno())}. "
                    "Allow that system call, raise the sysctl fs.aio-max-nr, or use --lookup-tables ram."
                )
            weakref.finalize(self, syscall, native.IO_DESTROY, context).atexit = False
        return native.Queue(
            context=context.value,
            requests=np.zeros((_DEPTH, 8), np.int64),
            events=np.zeros((_DEPTH, 4), np.int64),
            to_submit=np.zeros(_DEPTH, np.int64),
            free=np.zeros(_DEPTH, np.int64),
            serves=np.zeros((_DEPTH, 3), np.int64),
            buffers=small_pages(_DEPTH, round_up(self.tables[0].width, native.PAGE) + native.PAGE),
        )

    @contextmanager
    def _borrowed_queue(self) -> Iterator[native.Queue]:
        try:
            queue = self._idle_queues.pop()
        except IndexError:
            queue = self.new_queue()
        yield queue
        self._idle_queues.append(queue)

    def _open(self, file: Path) -> int:
        """Direct reads overlap, and keep rows from crowding the page cache. A file system in RAM may have none."""
        try:
            try:
                descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                descriptor = os.open(file, os.O_RDONLY)
        except OSError as error:
            raise unreadable(file, error) from error
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor

    def _changed_file(self) -> str | None:
        """Not by its ctime, which a backup's hard link or a `chmod` would change while the model is served."""
        for file, descriptor in self._descriptors.items():
            try:
                status = os.fstat(descriptor)
            except OSError as error:
                return str(unreadable(file, error))
            if (status.st_size, status.st_mtime_ns) != (self._stamps[file].size, self._stamps[file].mtime_ns):
                return f"{file} has changed since the start, and rows are still read from it. Start ktlite again."
        return None

    def _explain(self, table: int, fault: int) -> str:
        cause, plane = divmod(fault, 2)
        name, stored = list(self.tables[table].tensors.items())[plane]
        match cause:
            case native.CUT_SHORT:
                error = damaged(stored.file, f"is cut short, inside {name}")
            case native.NOT_FINITE:
                error = damaged(stored.file, f"holds NaN or infinity in {name}")
            case native.HOLE:
                error = hole_refusal(stored.file, name)
            case native.REFUSED:
                error = unreadable(stored.file, OSError(0, f"the system refused a read of {name}"))
            case _:
                error = unreadable(stored.file, OSError(0, f"{os.strerror(cause - native.ERRNO)}, inside {name}"))
        return str(error)


def small_pages(*shape: int) -> np.ndarray:
    """Zeroed bytes that start on a page. numpy would ask for huge pages, and with RAM full that means compacting it."""
    return np.frombuffer(mmap.mmap(-1, int(np.prod(shape)), mmap.MAP_PRIVATE), np.uint8).reshape(shape)


def _load(tensors: dict[str, Stored]) -> dict[str, np.ndarray]:
    """Their rows are checked when they are used, as those in files are."""
    memory = {name: small_pages(stored.size) for name, stored in tensors.items()}
    if not tensors:
        return memory

    def load_piece(name: str, start: int, advance: Callable[[int], None]) -> None:
        stored = tensors[name]
        piece = memory[name][start : start + _LOADED_AT_ONCE]
        with unchanged(stored.file, stored.stamp) as stream:
            stream.seek(stored.offset + start)
            length = stream.readinto(piece.data)
        if length != len(piece):
            raise damaged(stored.file, f"is cut short, inside {name}")
        advance(length)

    pieces = [(name, start) for name, stored in tensors.items() for start in range(0, stored.size, _LOADED_AT_ONCE)]
    total = sum(stored.size for stored in tensors.values())
    with progress("Loading look-up tables", total) as advance, ThreadPoolExecutor(_LOADING_THREADS) as loaders:
        list(loaders.map(lambda piece: load_piece(piece[0], piece[1], advance), pieces))
    return memory
