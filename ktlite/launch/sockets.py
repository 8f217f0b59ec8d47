"""The private folder for the sockets between the processes."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ktlite.errors import ConfigError

_LONGEST_PARENT = 64  # a socket's whole path must fit 107 bytes

# Its second read returns when the server's end of the pipe closes, which even SIGKILL brings about.
_SWEEPER = 'trap "" TERM; IFS= read -r folder; read -r _; rm -rf -- "$folder"'


@contextmanager
def socket_folder() -> Iterator[Path]:
    """It is removed however this process ends, by a shell that does nothing but wait for that."""
    with subprocess.Popen(["/bin/sh", "-c", _SWEEPER], stdin=subprocess.PIPE, start_new_session=True) as sweeper:
        try:
            parent = tempfile.gettempdir()
            folder = tempfile.mkdtemp(prefix="ktlite-", dir=parent if _is_short(parent) else "/tmp")
        except OSError as error:
            raise ConfigError(f"Cannot make a folder for sockets: {error}. Set TMPDIR to a writable one.") from error
        assert sweeper.stdin
        os.write(sweeper.stdin.fileno(), os.fsencode(folder) + b"\n")
        try:
            yield Path(folder)
        finally:
            with suppress(BrokenPipeError):
                os.write(sweeper.stdin.fileno(), b"\n")  # a child that was forked meanwhile keeps the pipe open
            sweeper.wait()
            shutil.rmtree(folder, ignore_errors=True)  # in case someone ended the shell


def _is_short(path: str) -> bool:
    return len(os.fsencode(path)) <= _LONGEST_PARENT
