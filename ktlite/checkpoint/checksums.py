"""Holding weight files against the publisher's SHA-256, where the download left it."""

import hashlib
import logging
import os
import re
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ktlite.checkpoint.files import Stamp, damaged, unchanged
from ktlite.checkpoint.progress import progress
from ktlite.checkpoint.record import Record
from ktlite.errors import CheckpointError

log = logging.getLogger(__name__)

_SHA256 = re.compile(r"[0-9a-f]{64}")
_MOST_THREADS = 8
_PIECE_BYTES = 1 << 20


class _Published(NamedTuple):
    sha256: str
    metadata: Path | None = None  # the file that gave it, unless a blob's name did


def check_downloads(files: Mapping[Path, Stamp], unread: Collection[Path] = ()) -> dict[Path, str]:
    """The SHA-256 of each file that proves to be the publisher's. One that has passed before is not read again."""
    for file in files:
        if os.path.lexists(mark := f"{file}.aria2"):
            raise CheckpointError(f"{file} is not fully downloaded, as {mark} shows. Let aria2 finish it.")
    published = {file: found for file in files if (found := _from_blob_name(file) or _from_metadata(file))}
    if not published:
        return {}
    record = Record()
    pending = {file: files[file] for file in published if not record.has(published[file].sha256, files[file])}
    for file in sorted(pending.keys() & unread):
        log.info("%s is not held against its SHA-256, since little of it is ever read", file)
        del pending[file], published[file]
    if pending:
        with progress("Checking the publisher's SHA-256", sum(stamp.size for stamp in pending.values())) as advance:
            _check_all(pending, published, record, advance)
    return {file: found.sha256 for file, found in published.items()}


def _from_blob_name(file: Path) -> _Published | None:
    """Hugging Face's cache links to blobs/<SHA-256>. That may link on to a store with names of another hash."""
    with suppress(OSError):
        while file.is_symlink():
            file = file.parent / file.readlink()
            if file.parent.name == "blobs" and _SHA256.fullmatch(file.name):
                return _Published(file.name)
    return None


def _from_metadata(file: Path) -> _Published | None:
    """`hf download --local-dir` notes the commit and the file's hash, each on a line."""
    file = file.absolute()
    for root in file.parents:
        metadata = root / ".cache/huggingface/download" / f"{file.relative_to(root)}.metadata"
        with suppress(OSError, ValueError):
            _, etag, *_ = metadata.read_text().split()
            return _Published(etag, metadata) if _SHA256.fullmatch(etag) else None
    return None


def _check_all(
    files: Mapping[Path, Stamp], published: Mapping[Path, _Published], record: Record, advance: Callable[[int], None]
) -> None:
    stop = threading.Event()

    def check(share: list[Path]) -> None:
        try:
            for file in share:
                digest = _digest(file, files[file], advance, stop)
                if digest is None:
                    return
                if digest != published[file].sha256:
                    raise _mismatch(file, published[file])
                record.add(digest, files[file])
        except BaseException:
            stop.set()
            raise

    largest_first = sorted(files, key=lambda file: -files[file].size)
    threads = min(len(files), len(os.sched_getaffinity(0)), _MOST_THREADS)
    with ThreadPoolExecutor(threads, "checksum") as pool:
        others = [pool.submit(check, largest_first[first::threads]) for first in range(1, threads)]
        # This thread takes the largest share. If it only waited, the watchdog would take a slow disk for a hang.
        check(largest_first[::threads])
        for other in others:
            other.result()


def _digest(file: Path, stamp: Stamp, advance: Callable[[int], None], stop: threading.Event) -> str | None:
    """None if it was stopped."""
    digest = hashlib.sha256()
    piece = memoryview(bytearray(_PIECE_BYTES))
    with unchanged(file, stamp) as stream:
        while size := stream.readinto(piece):
            if stop.is_set():
                return None
            digest.update(piece[:size])
            advance(size)
    return digest.hexdigest()


def _mismatch(file: Path, published: _Published) -> CheckpointError:
    fault = "does not match the publisher's SHA-256, so it is damaged or not fully downloaded"
    if published.metadata is None:
        return damaged(file, fault)
    return CheckpointError(
        f"{file} {fault}. Delete it and download it again. If you changed it on purpose, delete {published.metadata}."
    )
