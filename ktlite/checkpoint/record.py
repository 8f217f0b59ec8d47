"""Which weight files have matched their SHA-256, so that each is hashed only once.

The record is a JSON file in the user's cache folder, because a model's own folder may be shared or read-only.
"""

import logging
import os
import secrets
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from ktlite.checkpoint.files import Stamp

log = logging.getLogger(__name__)

_VERSION = 1
_MOST_FILES = 2000  # the latest are kept


class _Versioned(msgspec.Struct):
    version: int


class _Content(_Versioned):
    files: list[tuple[str, Stamp]]


class Record:
    """Servers share it without a lock. A lost entry only means that a file is hashed again."""

    def __init__(self) -> None:
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
        self._path = Path(cache, "ktlite", "checksums.json")
        self._lock = threading.Lock()
        self._writable = True
        self._files = set(self._read())

    def has(self, sha256: str, stamp: Stamp) -> bool:
        return (sha256, stamp) in self._files

    def add(self, sha256: str, stamp: Stamp) -> None:
        """Saves at once, so that an interrupted check goes on where it was."""
        with self._lock:
            files = [*self._read(), (sha256, stamp)]
            if self._writable:
                self._write(_Content(_VERSION, files[-_MOST_FILES:]))

    def _read(self) -> list[tuple[str, Stamp]]:
        with suppress(OSError, ValueError, msgspec.MsgspecError):
            text = self._path.read_bytes()
            if msgspec.json.decode(text, type=_Versioned).version <= _VERSION:
                return msgspec.json.decode(text, type=_Content).files
            self._give_up("a newer ktlite wrote it")
        return []

    def _write(self, content: _Content) -> None:
        partial = self._path.with_suffix(f".partial-{secrets.token_hex(4)}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(msgspec.json.encode(content))
            partial.replace(self._path)
        except OSError as error:
            self._give_up(str(error))
            with suppress(OSError):
                partial.unlink()

    def _give_up(self, cause: str) -> None:
        if self._writable:
            log.warning("Cannot keep %s, so the weights will be hashed at each start: %s", self._path, cause)
        self._writable = False
