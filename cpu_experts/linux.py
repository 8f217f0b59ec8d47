"""The system calls that Python does not wrap."""

import ctypes
import mmap
import os
import platform
import signal
from contextlib import suppress

import numpy as np

HUGE_PAGE = 2 << 20

_GENERIC_NUMBERS = {"futex": 98, "mbind": 235, "get_mempolicy": 236}  # arm64 and every newer port
_X86_NUMBERS = {"futex": 202, "mbind": 237, "get_mempolicy": 239}
IS_X86 = platform.machine() == "x86_64"
SYSCALLS = _X86_NUMBERS if IS_X86 else _GENERIC_NUMBERS

_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MPOL_BIND = 2
_NODE_OF_ADDRESS = 3  # MPOL_F_NODE | MPOL_F_ADDR
_PR_SET_PDEATHSIG = 1
_ARCH_PRCTL = 158
_ARCH_REQ_XCOMP_PERM = 0x1023
_XFEATURE_XTILEDATA = 18
_FUTEX_WAIT = 0
FUTEX_WAKE = 1
MADV_HUGEPAGE = 14
MADV_POPULATE_WRITE = 23
MADV_COLLAPSE = 25

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *args: int) -> None:
    """Releases the GIL."""
    if getattr(_libc, name)(*map(ctypes.c_long, args)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def create_shared(name: str, size: int) -> int:
    """A descriptor for zeroed memory. It has no path, so nothing outlives its users, and /dev/shm sets no limit."""
    descriptor = os.memfd_create(name)
    os.ftruncate(descriptor, size)
    return descriptor


def map_private(size: int) -> np.ndarray:
    """Zeroed bytes that start on a huge page, and take RAM only once they are touched."""
    room = np.frombuffer(mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint8)
    return room[-room.ctypes.data % HUGE_PAGE :][:size]


def map_shared(descriptor: int) -> np.ndarray:
    """All of the descriptor's bytes, starting on a huge page. They stay mapped until the last view is dropped."""
    size = os.fstat(descriptor).st_size
    memory = map_private(size)
    access = mmap.PROT_READ | mmap.PROT_WRITE
    _call("mmap", memory.ctypes.data, size, access, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0)
    return memory


def advise(memory: np.ndarray, advice: int) -> bool:
    """Whether the kernel took the advice."""
    try:
        _call("madvise", memory.ctypes.data, memory.nbytes, advice)
    except OSError:
        return False
    return True


def bind_to_node(memory: np.ndarray, node: int) -> None:
    """Pages first touched from now on come from this node, whichever process touches them."""
    mask = np.zeros(node // 64 + 2, np.uint64)
    mask[node // 64] = 1 << node % 64
    start, size = memory.ctypes.data, memory.nbytes
    _call("syscall", SYSCALLS["mbind"], start, size, _MPOL_BIND, mask.ctypes.data, 64 * len(mask), 0)


def nodes_of(addresses: np.ndarray) -> np.ndarray:
    """The node of the page at each address, which is allocated if it was not.

    `move_pages` would ask for all at once, but Docker's default profile never allows it, whatever the capabilities.
    """
    nodes = np.empty(len(addresses), np.int32)
    for index, address in enumerate(addresses.tolist()):
        _call("syscall", SYSCALLS["get_mempolicy"], nodes[index:].ctypes.data, 0, 0, address, _NODE_OF_ADDRESS)
    return nodes


def sleep_while(word: np.ndarray, value: int) -> None:
    """While the int32 `word`, which other processes may share, has this value. May return early."""
    with suppress(BlockingIOError, InterruptedError):
        _call("syscall", SYSCALLS["futex"], word.ctypes.data, _FUTEX_WAIT, value, 0)


def wake_all(word: np.ndarray) -> None:
    _call("syscall", SYSCALLS["futex"], word.ctypes.data, FUTEX_WAKE, 2**31 - 1)


def permit_amx() -> bool:
    """Ask that this process's threads may use AMX's tiles. Without permission, the first use is a SIGILL."""
    try:
        _call("syscall", _ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA)
    except OSError:
        return False
    return True


def die_with_parent(parent: int) -> None:
    """SIGKILL, which also ends a stopped process, arrives when the thread that started this process ends."""
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        raise SystemExit(1)
