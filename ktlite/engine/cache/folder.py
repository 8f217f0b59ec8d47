"""The disk tier's storage."""

import contextlib
import logging
import os
import secrets
import threading
import time
from pathlib import Path

from ktlite.engine.cache import entry_file
from ktlite.engine.cache.entry_file import HEADER, TAG_BYTES, Address, BadEntryError, Label
from ktlite.engine.cache.folder_policy import StoredFile, surplus

log = logging.getLogger(__name__)

SUBFOLDER = "ktlite-prefixes"  # ours to make private, whatever else the user's folder is for
PARTIAL = ".partial-"
QUEUE_BYTES = 1 << 28
SCANS_PER_FILL = 16
STALL_SECONDS = 15
RETRY_SECONDS = 60
ABANDONED_SECONDS = 600


class Folder:
    """Entries in files, which a thread of its own writes and trims.

    Servers that share the folder need no lock: a file appears whole by a rename, and one that vanished is a miss.
    """

    def __init__(self, path: Path, limit_bytes: int, identity: bytes) -> None:
        self._path = path / SUBFOLDER
        self._limit_bytes = limit_bytes
        self._identity = identity
        self.identity_tag = identity[:TAG_BYTES]
        self._changed = threading.Condition()  # guards the next four, though a lookup may go without it
        self._stored: dict[Address, Label] = {}
        self._queue: dict[Address, tuple[Label, memoryview]] = {}
        self._queued_bytes = 0
        self._closed = False
        self._bytes_before_scan = 0  # that may be written before the folder is listed again
        self._progress_at = 0.0
        self._failed_at: float | None = None
        try:
            self._make_private()
            self._announce(self._scan(0))
        except OSError as error:
            self._fail(str(error))
        self._writer = threading.Thread(target=self._write_queue, name="ktlite-cache-writer", daemon=True)
        self._writer.start()

    @property
    def writable(self) -> bool:
        return not self._closed and (self._failed_at is None or time.monotonic() > self._failed_at + RETRY_SECONDS)

    def __contains__(self, address: object) -> bool:
        return address in self._queue or address in self._stored

    def read(self, address: Address, size: int) -> tuple[Label, memoryview] | None:
        if queued := self._queue.get(address):
            return queued
        label = self._stored.get(address)
        if label is None:
            return None
        path = self._path / label.file_name
        content = memoryview(bytearray(HEADER.size + size + 1))  # the spare byte shows a file that is too long
        try:
            with path.open("rb") as file:
                length = file.readinto(content)
            return label, entry_file.unpack(self._identity, label, size, content[:length])
        except FileNotFoundError:
            log.info("The cached prefix %s is gone, and will be computed again", path)
        except (OSError, BadEntryError) as error:
            log.warning("The cached prefix %s is unusable, and will be computed again: %s", path, error)
        self.delete(address)
        return None

    def write(self, label: Label, payload: memoryview) -> None:
        """Takes the payload over. Waits while the queue is full."""
        while not self.wait_for_room(STALL_SECONDS):
            pass
        with self._changed:
            if not self.writable or label.address in self:
                return
            if not self._queue:
                self._progress_at = time.monotonic()
            self._queue[label.address] = label, payload
            self._queued_bytes += len(payload)
            self._changed.notify_all()

    def touch(self, address: Address) -> None:
        if label := self._stored.get(address):
            with contextlib.suppress(OSError):
                os.utime(self._path / label.file_name)

    def delete(self, address: Address) -> None:
        with self._changed:
            self._dequeue(address)
            label = self._stored.pop(address, None)
        if label:
            self._unlink(label.file_name)

    def wait_for_room(self, seconds: float) -> bool:
        return self._wait_until_queued(QUEUE_BYTES, seconds)

    def wait_until_written(self, seconds: float) -> bool:
        return self._wait_until_queued(0, seconds)

    def close(self) -> None:
        while not self.wait_until_written(STALL_SECONDS):
            pass
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._writer.join(timeout=1)

    def _wait_until_queued(self, size: int, seconds: float) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queued_bytes <= size, seconds)
            if self._queue and time.monotonic() > self._progress_at + STALL_SECONDS:
                self._fail(f"the disk has not answered for {STALL_SECONDS} s")
            return self._queued_bytes <= size

    def _dequeue(self, address: Address) -> None:
        if queued := self._queue.pop(address, None):
            _, payload = queued
            self._queued_bytes -= len(payload)
            self._changed.notify_all()

    def _fail(self, cause: str) -> None:
        with self._changed:
            if self._failed_at is None:
                message = "Cannot write to %s, so prefixes that leave memory will be computed again: %s"
                log.warning(message, self._path, cause)
            self._failed_at = time.monotonic()
            for address in list(self._queue):
                self._dequeue(address)

    def _write_queue(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if self._closed:
                    return
                address, queued = next(iter(self._queue.items()))
            label, payload = queued
            try:
                written = self._write_file(label, payload)
            except OSError as error:
                self._fail(str(error))
                continue
            with self._changed:
                self._progress_at = time.monotonic()
                wanted = self._queue.get(address) is queued  # unless it was deleted meanwhile
                if wanted and written:
                    self._stored[address] = label
                if wanted:
                    self._dequeue(address)
            if not wanted:
                self._unlink(label.file_name)

    def _write_file(self, label: Label, payload: memoryview) -> bool:
        size = HEADER.size + len(payload)
        if size > self._limit_bytes:
            return False
        if size > self._bytes_before_scan or not self._path.is_dir():
            self._make_private()
            self._scan(size)
        self._bytes_before_scan -= size
        partial = self._path / f"{label.file_name}{PARTIAL}{secrets.token_hex(4)}"
        try:
            # No fsync: a file that a power cut left unfinished fails its checksum.
            with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(entry_file.pack_header(self._identity, label, payload))
                file.write(payload)
            partial.replace(self._path / label.file_name)
        except OSError:
            self._unlink(partial.name)
            raise
        return True

    def _scan(self, next_size: int) -> list[StoredFile]:
        """Learns what the folder holds, and makes room for this server's next writes and for another's."""
        share = self._limit_bytes // SCANS_PER_FILL
        self._bytes_before_scan = max(share, next_size)
        files = self._list_files()
        victims = set(surplus(files, self._limit_bytes - self._bytes_before_scan - share))
        for file in victims:
            self._unlink(file.label.file_name)
        kept = [file for file in files if file not in victims]
        labels = (file.label for file in kept if file.label.identity_tag == self.identity_tag)
        stored = {label.address: label for label in labels}
        with self._changed:
            self._stored = stored
        return kept

    def _list_files(self) -> list[StoredFile]:
        files = []
        with os.scandir(self._path) as listing:
            for item in listing:
                self._progress_at = time.monotonic()
                name, partial, _ = item.name.partition(PARTIAL)
                label = entry_file.parse_name(name)
                if label is None or not item.is_file(follow_symlinks=False):
                    continue
                with contextlib.suppress(FileNotFoundError):
                    status = item.stat()
                    if not partial:
                        files.append(StoredFile(label, status.st_size, status.st_mtime))
                    elif time.time() > status.st_mtime + ABANDONED_SECONDS:
                        self._unlink(item.name)
        return files

    def _unlink(self, name: str) -> None:
        with contextlib.suppress(OSError):  # another server was first, or the disk is read-only
            (self._path / name).unlink()

    def _make_private(self) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path.mkdir(mode=0o700, exist_ok=True)
        status = self._path.lstat()
        if status.st_uid != os.geteuid():
            raise PermissionError(f"{self._path} belongs to another user")
        if status.st_mode & 0o077:
            self._path.chmod(0o700)

    def _announce(self, files: list[StoredFile]) -> None:
        size = sum(file.size for file in files) / 2**30
        foreign = sum(file.label.identity_tag != self.identity_tag for file in files)
        message = "%s holds %d cache entries (%.1f GB), of which %d are for another model, precision or format"
        log.info(message, self._path, len(files), size, foreign)
