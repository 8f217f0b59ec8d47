"""Opening a checkpoint's files, of whatever kind, and saying what is wrong with one that cannot be read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ktlite.errors import CheckpointError

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"

_LFS_POINTER = b"version https://git-lfs"


class Stamp(NamedTuple):
    """Differs once a file has been written or replaced. Programs can set the first time back, but not the second."""

    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, stream: BufferedReader) -> "Stamp":
        status = os.fstat(stream.fileno())
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def damaged(file: Path, fault: str) -> CheckpointError:
    """Hugging Face's client trusts what is in its cache, so the file behind a link has to go first."""
    remedy = f"Delete {file.resolve()} and download it again." if file.is_symlink() else "Download it again."
    return CheckpointError(f"{file} {fault}. {remedy}")


def unreadable(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(f"Cannot read {path}: {error.strerror}. Check its permissions and its disk.")


@contextmanager
def opened(file: Path) -> Iterator[BufferedReader]:
    """Refuses whatever only stands in for the real file."""
    try:
        if file.is_symlink() and not file.exists():
            raise CheckpointError(
                f"{file} is a link to {file.readlink()}, which does not exist. Download it again. "
                "To copy or mount a Hugging Face snapshot, take the `blobs` folder along, or use `cp -rL`."
            )
        if not file.is_file():
            raise CheckpointError(f"{file} is missing. Download it.")
        with file.open("rb") as stream:
            if stream.peek(len(_LFS_POINTER)).startswith(_LFS_POINTER):
                raise CheckpointError(f"{file} is only a Git LFS pointer. Run `git lfs pull` in {file.parent}.")
            yield stream
    except OSError as error:
        raise unreadable(file, error) from error


@contextmanager
def unchanged(file: Path, stamp: Stamp) -> Iterator[BufferedReader]:
    """Opens a file again. If the block ends without an error, what it read is of the file that was stamped."""
    try:
        with file.open("rb") as stream:
            yield stream
            if Stamp.of(stream) != stamp:
                raise CheckpointError(f"{file} changed while it was being loaded. Start again once nothing writes it.")
    except OSError as error:
        raise unreadable(file, error) from error


def read_json(file: Path) -> dict[str, Any]:
    with opened(file) as stream:
        try:
            return msgspec.json.decode(stream.read(), type=dict[str, Any])
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            raise damaged(file, f"is not a JSON object ({error})") from error


def read_optional_json(file: Path) -> dict[str, Any]:
    return read_json(file) if os.path.lexists(file) else {}


def names_in(folder: Path) -> list[str]:
    try:
        return [entry.name for entry in folder.iterdir()]
    except OSError as error:
        raise unreadable(folder, error) from error
