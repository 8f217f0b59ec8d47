"""Where a tensor's bytes lie, and reading them."""

import mmap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ktlite.checkpoint.files import Stamp, damaged, unchanged

_LARGE_BYTES = 1 << 20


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


def read_bytes(name: str, stored: Stored, index: int | None) -> np.ndarray:
    """Reading, where mapping would do, keeps the files out of the process's memory and gives aligned data."""
    shape = stored.shape
    offset = stored.offset
    size = stored.size
    if index is not None:
        size //= shape[0]
        shape = shape[1:]
        offset += index * size
    # An expert's buffer is soon freed, and malloc hands it out again without a page fault.
    data = np.empty(size, np.uint8) if is_expert(name, stored) else _without_huge_pages(size)
    with unchanged(stored.file, stored.stamp) as stream:
        stream.seek(offset)
        length = stream.readinto(data.data)
    if length != size:
        raise damaged(stored.file, f"is cut short, inside {name}")
    return data.reshape(*shape[:-1], -1)


def _without_huge_pages(size: int) -> np.ndarray:
    """numpy asks for them, and once the experts have filled RAM the kernel spends minutes on compacting it."""
    if size < _LARGE_BYTES:
        return np.empty(size, np.uint8)
    # Faulting small pages in one by one would take longer than the read.
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE), np.uint8)
