"""Pinning host memory, so that the GPU can read it by itself."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

# Drivers from 580 refuse 512 GiB at once, and WSL2 pins only about half of RAM, so memory is pinned in pieces.
PIECE_BYTES = 4 << 30

_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags


class PinnedMemory:
    """As much of `memory` as the system allows, from its start. No single copy may cross from one piece to the next."""

    def __init__(self, memory: np.ndarray, headroom: int = 0) -> None:
        """If the system's limit is reached, `headroom` bytes of it are left for what will be pinned later."""
        self.memory = memory
        self._device = torch.cuda.current_device()
        self._pieces: list[np.ndarray] = []
        # CUDA keeps a refusal as its thread's last error, for which torch would blame the next kernel.
        with ThreadPoolExecutor(1) as thread:
            self.refusal = thread.submit(self._pin).result()  # CUDA's reason, or empty
        if self.refusal:
            self._keep(self.size - headroom)

    @property
    def size(self) -> int:
        return sum(piece.nbytes for piece in self._pieces)

    @property
    def readable_by_kernels(self) -> bool:
        """Whether the GPU sees all of the memory, as one range."""
        if self.refusal:
            return False
        return len(self._pieces) == 1 or len({_device_address(each) - each.ctypes.data for each in self._pieces}) == 1

    def close(self) -> None:
        torch.cuda.synchronize(self._device)
        self._keep(0)

    def _pin(self) -> str:
        torch.cuda.set_device(self._device)
        runtime = torch.cuda.cudart()
        for start in range(0, self.memory.nbytes, PIECE_BYTES):
            piece = self.memory[start : start + PIECE_BYTES]
            if int(error := runtime.cudaHostRegister(piece.ctypes.data, piece.nbytes, _PORTABLE_AND_MAPPED)):
                return str(runtime.cudaGetErrorString(error))
            self._pieces.append(piece)
        return ""

    def _keep(self, size: int) -> None:
        while self._pieces and self.size > size:
            torch.cuda.cudart().cudaHostUnregister(self._pieces.pop().ctypes.data)


def allocate_pinned(size: int) -> PinnedMemory:
    """Exactly so many bytes, where torch would round up to a power of two. The system may still refuse to pin them."""
    return PinnedMemory(np.frombuffer(mmap.mmap(-1, size), np.uint8))


def _device_address(piece: np.ndarray) -> int:
    """On Linux it is the host's address. Other systems may put each piece anywhere."""
    address = ctypes.c_uint64()
    ctypes.CDLL("libcuda.so.1").cuMemHostGetDevicePointer_v2(
        ctypes.byref(address), ctypes.c_void_p(piece.ctypes.data), 0
    )
    return address.value
