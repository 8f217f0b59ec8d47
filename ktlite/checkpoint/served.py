"""Weight files that are read again while the model is served: for experts that RAM lacks, and after a sleep."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from ktlite.checkpoint.files import Stamp, unchanged, unreadable
from ktlite.errors import CheckpointError


class ServedFiles:
    """Any thread may open them. Until `is_serving` is set, the check is that of `unchanged`.

    From then on a file's ctime may differ, since a backup's `chmod`, hard link or rename must not stop a server.
    """

    def __init__(self, stamps: Mapping[Path, Stamp]) -> None:
        self.is_serving = False
        self._stamps = stamps
        self._inodes: dict[Path, int] = {}
        self._kept_open: dict[Path, int] = {}  # descriptors
        self._being_read: dict[int, Path] = {}  # by thread, the oldest read first
        for file, stamp in stamps.items():
            with unchanged(file, stamp) as stream:
                self._inodes[file] = os.fstat(stream.fileno()).st_ino

    def keep_open(self) -> None:
        """So that they are found even after they have lost their names."""
        for file, stamp in self._stamps.items():
            with unchanged(file, stamp) as stream:
                self._kept_open[file] = os.dup(stream.fileno())

    def oldest_read(self) -> Path | None:
        """The file of the read that has been under way for longest."""
        return next(iter(self._being_read.copy().values()), None)

    @contextmanager
    def open(self, file: Path, stamp: Stamp) -> Iterator[BufferedReader]:
        """If the block ends without an error, the file has not been replaced, and has its size and its mtime."""
        thread = threading.get_ident()
        self._being_read[thread] = file
        try:
            with self._unwritten(file, stamp) if self.is_serving else unchanged(file, stamp) as stream:
                yield stream
        finally:
            del self._being_read[thread]

    def close(self) -> None:
        while self._kept_open:
            os.close(self._kept_open.popitem()[1])

    @contextmanager
    def _unwritten(self, file: Path, stamp: Stamp) -> Iterator[BufferedReader]:
        try:
            with self._find(file) as stream:
                yield stream
                now = Stamp.of(stream)
                is_same_inode = os.fstat(stream.fileno()).st_ino == self._inodes.get(file)
        except OSError as error:
            raise unreadable(file, error) from error
        if is_same_inode:
            now = now._replace(ctime_ns=stamp.ctime_ns)
        if now != stamp:
            raise CheckpointError(f"{file} changed while it was being served. Start again once nothing writes it.")

    def _find(self, file: Path) -> BufferedReader:
        """By its name first, which still works after its drive has been mounted again."""
        try:
            return file.open("rb")
        except FileNotFoundError:
            if file not in self._kept_open:
                raise
        # Not a duplicate, which would share its position and O_DIRECT with other threads' reads.
        return Path(f"/proc/self/fd/{self._kept_open[file]}").open("rb")
